"""What each kind of structural tag allows."""

import json
from typing import Any, NamedTuple

from relume.answers.bare_strings import regex
from relume.answers.formats.qwen_xml import QWEN_XML
from relume.answers.tags.lark import Free, LarkWriter, Piece, Rule, Terminal
from relume.answers.tags.notations import as_part
from relume.answers.tags.special_tokens import SpecialTokens
from relume.answers.tools import Tool
from relume.sampling.structure import limits
from relume.sampling.structure.gbnf import gbnf_rules
from relume.text.tokenizer import Tokenizer
from relume.types import structural_tags as tags
from relume.types.errors import ConfigError, InputError
from relume.types.settings import brief

_Ends = tuple[str, ...]  # the texts at which free text ends: a tag's end, or the fixed text that comes next


class TagGrammar(NamedTuple):
    lark: str
    tokens: set[int]  # the special ones that the tags spell, and that the answer's text must therefore show


def tag_grammar(given: tags.Part | tags.StructuralTagsConfig | str, tokenizer: Tokenizer) -> TagGrammar:
    writer, special = LarkWriter(), SpecialTokens(tokenizer)
    try:
        pieces = _Translator(writer, special).pieces(as_part(given), ())
        writer.add_rules(special.rules())
        return TagGrammar(writer.grammar(pieces), special.named)
    except (ValueError, ConfigError, InputError) as error:
        raise ConfigError(f"the structural tags cannot be used: {error}") from None
    except RecursionError:
        raise ConfigError("the structural tags cannot be used: they are nested too deeply") from None


class _Translator:
    def __init__(self, writer: LarkWriter, special: SpecialTokens) -> None:
        self._writer, self._special = writer, special
        self._parts = self._depth = 0

    def pieces(self, given: tags.Part | str, ends: _Ends) -> list[Piece]:
        self._parts, self._depth = self._parts + 1, self._depth + 1
        if self._parts > limits.TAG_PARTS:
            raise ValueError(f"they have more than {limits.TAG_PARTS:,} parts")
        if self._depth > limits.TAG_LEVELS:
            raise ValueError(f"they are nested more than {limits.TAG_LEVELS} levels deep")
        pieces = self._translate(as_part(given), ends)
        self._depth -= 1
        return pieces

    def _translate(self, part: tags.Part, ends: _Ends) -> list[Piece]:
        match part:
            case tags.ConstString():
                return self._fixed(part.value)
            case tags.AnyText():
                return self._free(ends)
            case tags.Regex():
                return [self._regex(part.value)]
            case tags.JSONSchema():
                return [self._writer.named(f"%json {part.value.strip()}", terminal=False)]
            case tags.EBNF():
                return [self._ebnf(part.value)]
            case tags.QwenXMLParametersFormat():
                return [self._qwen_parameters(part.json_schema)]
            case tags.Concat():
                return self._in_turn(_some(part, "elements"), ends)
            case tags.Union():
                return [self._writer.choice([self.pieces(each, ends) for each in _some(part, "elements")])]
            case tags.Tag():
                content = self.pieces(part.content, (part.end,) if part.end else ends)
                return [*self._fixed(part.begin), *content, *self._fixed(part.end)]
            case tags.TriggeredTags():
                return self._triggered(part, ends)
            case tags.TagsWithSeparator():
                return self._separated(part, ends)
        raise ValueError(f"{brief(part)} is not a structural tag")

    def _in_turn(self, elements: list[tags.Part | str], ends: _Ends) -> list[Piece]:
        """Free text ends at the fixed text after it. Otherwise no model could be held to what follows that."""
        parts, pieces = [as_part(each) for each in elements], []
        for part, following in zip(parts, [*parts[1:], None], strict=True):
            end = following.begin if isinstance(following, tags.Tag) else ""
            end = following.value if isinstance(following, tags.ConstString) else end
            pieces += self.pieces(part, (*ends, end) if end else ends)
        return pieces

    def _fixed(self, text: str) -> list[Piece]:
        self._writer.count(len(text))
        return [*self._special.split(text)]

    def _free(self, markers: tuple[str, ...]) -> list[Piece]:
        token = self._special.in_free_text(markers)
        return [self._writer.repeat([Free(markers), token], "*"), Free(markers)] if token else [Free(markers)]

    def _regex(self, pattern: str) -> Piece:
        self._writer.count(len(pattern))
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise ValueError(f"the Regex {brief(pattern)} ends in a backslash that escapes nothing")
        return Terminal(regex(pattern or "(?:)"))

    def _ebnf(self, grammar: str) -> Piece:
        self._writer.count(len(grammar))
        try:
            root, rules = gbnf_rules(grammar, f"e{self._parts}_")
        except ValueError as error:
            raise ValueError(f"an EBNF is not GBNF: {error}") from None
        self._writer.add_rules(rules)
        return Terminal(root) if root.isupper() else Rule(root)

    def _qwen_parameters(self, schema_text: str) -> Piece:
        if not isinstance(schema := json.loads(schema_text), dict):
            raise ValueError('a QwenXMLParametersFormat needs a schema of type "object"')
        tool = Tool("a QwenXMLParametersFormat", {"type": "object"} | schema, strict=True)
        rules = QWEN_XML.argument_rules(tool, f"q{self._parts}", self._special)
        arguments = rules.arguments()
        self._writer.add_rules(rules.rules)
        return Rule(arguments)

    def _triggered(self, part: tags.TriggeredTags, ends: _Ends) -> list[Piece]:
        writer, triggers = self._writer, tuple(dict.fromkeys(_some(part, "triggers")))
        if len(triggers) > limits.TRIGGERS:
            raise ValueError(f"they have {len(triggers):,} triggers, but the limit is {limits.TRIGGERS}")
        if "" in triggers:
            raise ValueError("a trigger is empty")
        for tag in _some(part, "tags"):
            if (count := sum(map(tag.begin.startswith, triggers))) != 1:
                raise ValueError(f"the tag {brief(tag.begin)} must begin with exactly one trigger, not with {count}")
        options = [self.pieces(tag, ends) for tag in part.tags]
        first = [writer.choice(options)] if part.at_least_one else []
        if first and part.stop_after_first:
            return [*first]
        *tokens, text = self._free(triggers + ends)
        tag_after_text = writer.choice([text, *option] for option in options)
        if part.stop_after_first:
            return [*tokens, writer.choice([[tag_after_text], [text]])]
        return [*first, writer.repeat([*tokens, tag_after_text], "*"), *tokens, text]

    def _separated(self, part: tags.TagsWithSeparator, ends: _Ends) -> list[Piece]:
        writer = self._writer
        pieces: list[Piece] = [writer.choice([self.pieces(tag, ends) for tag in _some(part, "tags")])]
        if not part.stop_after_first:
            pieces.append(writer.repeat([*self._fixed(part.separator), *pieces], "*"))
        return pieces if part.at_least_one else [writer.repeat(pieces, "?")]


def _some(part: tags.Part, field: str) -> list[Any]:
    """The list is checked again, since it can be changed in place."""
    if not (items := list(part._checked(field, getattr(part, field)))):
        raise ValueError(f"a {type(part).__name__} has no {field}")
    return items
