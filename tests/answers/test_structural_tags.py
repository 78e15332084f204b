import json
import re
from itertools import product

import pytest

import relume
from relume import StructuredOutputConfig as S
from relume.answers.tags.grammar import tag_grammar
from relume.sampling.grammar import GrammarCompiler
from relume.sampling.structure.source import translate
from tests.support.server import make_tokenizer
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

Text, ANY = S.ConstString, S.AnyText()
ONE = S.JSONSchema({"const": 1})  # unlike a text, it cannot be part of a terminal
FLAGS = list(product([False, True], repeat=2))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    added, control = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[plain]"], ["[CALL]", "<|tag|>"]
    return make_tokenizer(tmp_path_factory.mktemp("tags"), CHAT_TEMPLATE, added, control)


@pytest.fixture(scope="module")
def language(tokenizer):
    compiler = GrammarCompiler(tokenizer)

    def of(tags):
        grammar = compiler.build(translate("grammar", tag_grammar(tags, tokenizer).lark))

        def accepts(*texts):
            matcher, tokens = grammar.copy()._matcher, [token for text in texts for token in tokenizer.encode_ids(text)]
            return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

        return accepts

    return of


def triggered(content, pattern, at_least_one, stop_after_first):
    tags = [S.Tag("<a", content, ">"), S.Tag("<<", Text("a"), "")]
    free, tag = "[^<]*", f"(<a{pattern}>|<<a)"
    patterns = [f"({free}{tag})*{free}", f"{free}{tag}?", f"({tag}{free})+", tag]
    return S.TriggeredTags(["<"], tags, at_least_one, stop_after_first), patterns[2 * at_least_one + stop_after_first]


def separated(content, pattern, at_least_one, stop_after_first):
    tag = f"(<{pattern}|a)"
    whole = f"({tag}{'' if stop_after_first else f'(>{tag})*'}){'' if at_least_one else '?'}"
    tags = [S.Tag("<", content, ""), S.Tag("", Text("a"), "")]
    return S.TagsWithSeparator(tags, ">", at_least_one, stop_after_first), whole


@pytest.mark.parametrize(
    ("tags", "pattern"),
    [
        (Text(""), ""),
        (S.Regex("") | S.Regex("^a+$"), "a*"),
        (S.Regex("[a1]+") + Text("a>"), "[a1]+a>"),
        (Text("<") + S.Regex("^a|1$") + Text(">"), "<[a1]>"),
        ((Text("a") | Text("a1")) + Text("1>"), "a1?1>"),
        (S.Concat([ANY, Text("<"), ANY]), ".*<.*"),
        (ANY + Text("a>") + ONE, "((?!a>).)*a>1"),
        (ONE + Text("a") | S.JSONSchema({"enum": [1, 11]}) + Text(">"), "1a|11?>"),
        (S.Union(ONE, Text("a")) + ONE, "[1a]1"),
        (S.EBNF('root ::= "a"+') + S.EBNF('root ::= "a" | "<"'), "a+[a<]"),
        (S.EBNF('root ::= "<" root ">" | "a"') + Text("1"), "(a|<a>|<<a>>)1"),
        (S.Tag("<", ANY, ">>"), "<((?!>>).)*>>"),
        (S.Tag("<", ANY, ">") + ONE, "<[^>]*>1"),
        (S.Tag("", S.TriggeredTags(["<"], [S.Tag("<", ONE, "")]), ">"), "([^<>]|<1)*>"),
        (S.TriggeredTags(["aa"], [S.Tag("aa<", ONE, "")]), "((?!aa).|aa<1)*"),
        (S.TriggeredTags(["<", ">"], [S.Tag("<", ANY, "a")]), "([^<>]|<[^a]*a)*"),
        *(
            make(*content, *flags)
            for make in (triggered, separated)
            for content in ((ONE, "1"), (S.Regex("[1a]+"), "[1a]+"))
            for flags in FLAGS
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tags_allow_the_same_texts_as_a_pattern(language, tags, pattern):
    texts, accepts = ["".join(each) for length in range(7) for each in product("<>a1", repeat=length)], language(tags)
    texts = texts[:1365] + texts[1365::7]  # all of up to five characters
    assert [text for text in texts if accepts(text) != bool(re.fullmatch(pattern, text))] == []


def test_markers_that_are_special_tokens(language):
    call = S.Tag("<tool_call>\n", S.JSONSchema({"type": "array"}), "\n</tool_call>")
    accepts = language(S.TriggeredTags(["<tool_call>", "[CALL]"], [call, S.Tag("[CALL]f", ONE, "<|tag|>")]))
    assert accepts("<think>Hm [plain]</think>So <tool_call>\n[1]\n</tool_call> and [CALL]f1<|tag|><think>")
    for text in ("<tool_call>\nno", "<tool_call>", "[CALL]g", "[CALL]f1", "a control token: <|tag|>"):
        assert not accepts(text)
    assert not accepts("spelt out: <tool_", "call>")
    accepts = language(S.Tag("<think>", ANY, "</think>") + ONE)
    assert accepts("<think>a <tool_call> b</think>1") and not accepts("<think>a</think>b</think>1")
    accepts = language(ANY + Text("</think>") + ONE)
    assert accepts("<think>a</think>1") and not accepts("a</think>b")
    accepts = language(S.Tag("<think>", Text("<"), "") + ONE | S.TriggeredTags(["<a", "<1"], [S.Tag("<a", ONE, "")]))
    assert accepts("<think><1") and accepts("<think>b<a1") and not accepts("b<think><1")


def test_a_fixed_text_may_hold_any_character(language):
    text = "".join(map(chr, range(256))) + "\u2028😀"
    assert language(Text(text))(text)


def test_qwens_parameters(language):
    properties = {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}}
    parameters = S.QwenXMLParametersFormat({"properties": properties, "required": ["city"]})
    accepts = language(S.Tag("<tool_call>\n<function=f>\n", parameters, "</function>\n</tool_call>"))
    city, days = "<parameter=city>\nNew\nYork\n</parameter>\n", "<parameter=days>\n{}\n</parameter>\n".format
    for arguments, valid in ((city, True), (city + days(7), True), (city + days(8), False), (days(1), False)):
        assert accepts(f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>") == valid


def test_the_other_notations(tokenizer):
    expected = tag_grammar(S.TriggeredTags(["<"], [S.Tag("<a", ONE, ">")]), tokenizer)
    item = relume.StructuralTagItem(begin="<a", schema='{"const": 1}', end=">")
    assert tag_grammar(relume.StructuralTagsConfig(structural_tags=[item], triggers=["<"]), tokenizer) == expected
    tag = {"begin": "<a", "content": {"type": "json_schema", "json_schema": {"const": 1}}, "end": ">"}
    written = {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<"], "tags": [tag]}}
    assert tag_grammar(json.dumps(written), tokenizer) == expected


def test_operators_flatten():
    a, b, c = map(Text, "abc")
    assert (a + b + (c + a)).elements == [a, b, c, a]
    assert a | b + c | a == S.Union(elements=[a, S.Concat(b, c), a])


def nested(levels, width):
    tags = Text("a")
    for _ in range(levels):
        tags = S.Concat([tags] * width)
    return tags


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: S.Concat(ANY, 1), "each of elements must be a structural tag"),
        (lambda: S.TriggeredTags("<", []), "triggers must be a list"),
        (lambda: S.TagsWithSeparator([ANY], ","), "each of tags must be a Tag"),
        (lambda: S.JSONSchema("{"), "not valid JSON"),
        (lambda: S.Union(), "a Union has no elements"),
        (lambda: ANY + "yes", "for a fixed text, use ConstString"),
        (lambda: '{"type": "any_text", "excludes": ["a"]}', "'excludes' of any_text is not supported"),
        (lambda: '{"type": "regex"}', "regex needs the key 'pattern'"),
        (lambda: S.Regex("a\\"), "ends in a backslash"),
        (lambda: S.EBNF("a ::= b"), "no rule `root`"),
        (lambda: S.QwenXMLParametersFormat({"type": "string"}), 'type "object"'),
        (lambda: S.TriggeredTags(["<f"], [S.Tag("<g>", ANY, "")]), "'<g>' must begin with exactly one trigger"),
        (lambda: nested(101, 1), "more than 100 levels"),
        (lambda: nested(40, 2), "more than 100,000 parts"),
        (lambda: S.Concat([Text("a" * 2**20)] * 5000), "more than 4,194,304 characters"),
    ],
)
def test_refusals(tokenizer, make, message):
    with pytest.raises(relume.ConfigError, match=message):
        tag_grammar(make(), tokenizer)
