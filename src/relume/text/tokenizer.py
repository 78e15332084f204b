"""The public tokenizer."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, cast, overload

import numpy as np

from relume.sources.memory import is_in_memory, open_graph
from relume.sources.resolve import resolve
from relume.text.batches import OPTIONS, encode_batch, pair_up
from relume.text.incremental import IncrementalDecoder
from relume.text.settings import TokenizerSettings
from relume.text.spec import TokenizerSpec, read_tokenizer_spec
from relume.types.chat_history import ChatHistory
from relume.types.errors import ConfigError, ContextLengthError, InputError
from relume.types.hints import without_hints
from relume.types.settings import brief, require, unknown_name
from relume.types.tensor import Tensor, TokenizedInputs, as_array, token_rows

if TYPE_CHECKING:
    from relume.text.codec import Codec

Chat = ChatHistory | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


class Tokenizer:
    """The tokenizer and chat template of a GGUF file, a Hugging Face folder or a hub name."""

    def __init__(
        self, tokenizer_path: str | os.PathLike[str] | bytes, properties: Any = None, *detokenizer: Any, **props: Any
    ) -> None:
        """`Tokenizer(tokenizer_path, properties={})` or, for an exported one in memory,
        `Tokenizer(tokenizer_xml, tokenizer_weights, detokenizer_xml, detokenizer_weights)`
        """
        in_memory = bool(detokenizer) or is_in_memory(tokenizer_path, properties)
        if unknown := list(without_hints(props if in_memory else {**(properties or {}), **props})):
            raise ConfigError(f"unknown Tokenizer property {unknown[0]!r}; leave it out")
        if in_memory:
            from relume.text.from_export import rebuild_tokenizer

            require(len(detokenizer) == 2, "give the XML and weights of the tokenizer, then those of the detokenizer")
            encoder = open_graph("the tokenizer in memory", tokenizer_path, properties)
            source = rebuild_tokenizer(encoder, open_graph("the detokenizer in memory", *detokenizer))
        else:
            source = resolve(tokenizer_path, weights=False)
        self._adopt(read_tokenizer_spec(source))

    @classmethod
    def from_spec(cls, spec: TokenizerSpec) -> Self:
        tokenizer = cls.__new__(cls)
        tokenizer._adopt(spec)
        return tokenizer

    def _adopt(self, spec: TokenizerSpec) -> None:
        self._spec = spec
        self._settings = TokenizerSettings(**spec.settings)
        self._templates = self._settings.chat_templates

    @cached_property
    def _codec(self) -> "Codec":
        from relume.text.codec import Codec

        codec = Codec(self._spec.definition, self._spec.index, self._settings)
        # Threads that get here together must share one, since each codec has its own mark.
        return cast("Codec", vars(self).setdefault("_codec", codec))

    def warm_up(self) -> None:
        """Build all of the tokenizer now, so that no later call has to. That holds up every thread for a moment."""
        self._codec.build_whole()

    def encode(self, *args: Any, **options: Any) -> TokenizedInputs:
        """Encode a text, a list of texts, a list of pairs or two lists into padded `[batch, length]` tensors.

        The options, which follow the texts, are `add_special_tokens=True`, `pad_to_max_length=False`,
        `max_length=None`, `padding_side=None` and `truncation=False`.
        """
        args += tuple(options.pop(name) for name in ("prompt", "prompts", "prompts_1", "prompts_2") if name in options)
        if unknown := options.keys() - OPTIONS:
            raise unknown_name("option of encode", min(unknown), OPTIONS)
        if len(args) > 1 and isinstance(args[1], str | list | tuple):
            args = (pair_up(*args[:2]), *args[2:])
        return encode_batch(self._codec, self._settings, *args, **options)

    def encode_ids(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of one text. Control tokens written in it are read as such."""
        return self._codec.encode([text], add_special_tokens)

    def encode_with_types(
        self, texts: Sequence[str], most: int | None = None, allow_control_tokens: bool = False
    ) -> tuple[list[int], list[int]]:
        """The ids and token types of one text or a pair, as an encoder takes them.

        `most` cuts their ends, the longer one's first. They stay plain text, unless `allow_control_tokens`.
        """
        texts = texts if allow_control_tokens else [self.escape_control_tokens(text) for text in texts]
        return self._codec.encode_with_types(list(texts), True, most)

    def refuse_overflow(self, text: str, context_length: int | None) -> None:
        """Spares encoding all of a text that is far too long. One that passes may still be too long."""
        if context_length and (tokens := self._codec.overflowing_start(text, context_length)):
            raise ContextLengthError(
                f"the prompt's beginning alone has {tokens} tokens, but the maximum context length is "
                f"{context_length} tokens; shorten the prompt"
            )

    @overload
    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str: ...
    @overload
    def decode(self, tokens: Sequence[Sequence[int]] | Tensor, skip_special_tokens: bool = True) -> list[str]: ...
    def decode(self, tokens: Any, skip_special_tokens: bool = True) -> str | list[str]:
        """One text for a flat list or array of ids; a list of texts for a nested one."""
        rows, size = token_rows(tokens), self._settings.vocab_size
        if outside := [token for row in rows for token in row if not 0 <= token < size]:
            raise InputError(f"token id {outside[0]} is outside the vocabulary, whose ids run from 0 to {size - 1}")
        texts = [self.decode_ids(row, skip_special_tokens) for row in rows]
        if isinstance(tokens, list | tuple):
            return texts if tokens and isinstance(tokens[0], list | tuple | np.ndarray) else texts[0]
        return texts if isinstance(tokens, TokenizedInputs) or as_array(tokens).ndim == 2 else texts[0]

    def decode_ids(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of a model's output, in which an id beyond the vocabulary gives no text."""
        decoder = IncrementalDecoder(self, skip_special_tokens)
        return "".join(map(decoder.push, ids)) + decoder.flush()

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Empty for an id that stands for nothing."""
        return self._codec.token_bytes(token_id)

    def apply_chat_template(
        self,
        history: Chat,
        add_generation_prompt: bool,
        chat_template: str = "",
        tools: Tools | None = None,
        extra_context: Mapping[str, Any] | None = None,
    ) -> str:
        """A chat as text. To get its ids use `encode_chat`, which can still tell the template from the messages."""
        return self._renderer(history, add_generation_prompt, tools, extra_context, chat_template)()

    def encode_chat(
        self,
        history: Chat,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        extra_context: Mapping[str, Any] | None = None,
        allow_control_tokens: bool = False,
    ) -> list[int]:
        """The ids of a chat. Only the template can produce control tokens, unless `allow_control_tokens`."""
        text = self.render_for_encoding(history, add_generation_prompt, tools, extra_context, allow_control_tokens)
        return self.encode_rendered(text)

    def render_for_encoding(
        self,
        history: Chat,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        extra_context: Mapping[str, Any] | None = None,
        allow_control_tokens: bool = False,
        context_length: int | None = None,
    ) -> str:
        """The first half of `encode_chat`. The text may hold marks that only this tokenizer understands."""
        render = self._renderer(history, add_generation_prompt, tools, extra_context)
        check = partial(self.refuse_overflow, context_length=context_length)
        if not allow_control_tokens:
            return self._codec.control.render_safely(render, check)
        check(text := render())
        return text

    def escape_control_tokens(self, text: str) -> str:
        """The text, marked so that this tokenizer encodes all of it as plain text."""
        return self._codec.control.mark_tokens(text)

    def encode_rendered(self, text: str) -> list[int]:
        """The second half of `encode_chat`."""
        return self.encode_and_locate(text, ())[0]

    def encode_and_locate(self, text: str, offsets: Sequence[int]) -> tuple[list[int], list[int]]:
        """As `encode_rendered`, and for each character offset the number of tokens that end before it.

        A token that ends just at an offset does not count: other text after it could make it a longer one.
        """
        (ids, positions), bos = self._codec.encode_and_locate(text, offsets), self.get_bos_token_id()
        if self._settings.chat_needs_bos and ids[:1] != [bos]:
            return [bos, *ids], [position + 1 for position in positions]
        return ids, positions

    def _renderer(
        self, history: Chat, prompt: bool, tools: Tools | None, extra: Mapping[str, Any] | None, template: str = ""
    ) -> Callable[..., str]:
        from relume.text.chat_template import render_chat

        if isinstance(history, ChatHistory):
            tools = (history.get_tools() or None) if tools is None else tools
            extra = history.get_extra_context() if extra is None else extra
        elif not isinstance(history, list | tuple):
            raise InputError(f"a chat must be a ChatHistory or a list of messages, not {brief(history)}")
        if not (messages := list(history)):
            raise InputError("the chat has no messages; add one")
        if not isinstance(tools, list | tuple | None) or not isinstance(extra, Mapping | None):
            raise InputError("tools must be a list of dicts, and extra_context a dict")
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        if clashes := variables.keys() & (extra or {}).keys():
            raise InputError(f"extra_context cannot set {min(clashes)!r}; pass it as its own argument")
        template = self.choose_template(tools is not None, template)
        return partial(render_chat, template, {**(extra or {}), **variables}, self._settings.special_tokens)

    def choose_template(self, has_tools: bool, asked: str = "") -> str:
        """The template that a chat is rendered with. `asked` is a template, or the name of one of the model's."""
        if asked:
            require(isinstance(asked, str), f"chat_template must be text, not {brief(asked)}")
            return self._templates.get(asked, asked)
        if template := (has_tools and self._templates.get("tool_use")) or self.chat_template:
            return template
        raise InputError(
            "this model has no chat template; supply one with set_chat_template(), "
            "or complete plain text (apply_chat_template=False, or --raw)"
        )

    @property
    def chat_template(self) -> str:
        """Empty if the model has none."""
        return self._templates.get("default", "")

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self.set_chat_template(template)

    def set_chat_template(self, chat_template: str) -> None:
        """Use this template for every chat from now on, with or without tools."""
        require(isinstance(chat_template, str), f"a chat template must be text, not {brief(chat_template)}")
        self._templates = {"default": chat_template}

    def get_original_chat_template(self) -> str:
        return self._settings.chat_templates.get("default", "")

    def get_bos_token(self) -> str:
        return self._settings.special_tokens.get("bos_token", "")

    def get_eos_token(self) -> str:
        return self._settings.special_tokens.get("eos_token", "")

    def get_pad_token(self) -> str:
        return self._settings.special_tokens.get("pad_token", "")

    def get_bos_token_id(self) -> int:
        return self._settings.special_token_ids.get("bos_token", -1)

    def get_eos_token_id(self) -> int:
        return self._settings.special_token_ids.get("eos_token", -1)

    def get_pad_token_id(self) -> int:
        return self._settings.special_token_ids.get("pad_token", -1)

    def get_vocab_vector(self) -> list[bytes]:
        return [self.token_bytes(token_id) for token_id in range(self._settings.vocab_size)]

    def get_vocab(self) -> dict[bytes, int]:
        """Of two ids with the same bytes, such as SentencePiece's "a" and "<0x61>", the higher one is given."""
        return {data: token_id for token_id, data in enumerate(self.get_vocab_vector()) if data}

    def supports_paired_input(self) -> bool:
        return True

    @property
    def definition(self) -> str:
        """The tokenizer as the JSON of the `tokenizers` library."""
        return self._spec.definition.decode()

    @property
    def vocab_size(self) -> int:
        return self._settings.vocab_size

    @property
    def stop_token_ids(self) -> frozenset[int]:
        """Every token that ends generation."""
        return frozenset(self._settings.stop_token_ids)

    @property
    def infill_token_ids(self) -> Mapping[str, int]:
        """The tokens for filling a gap in code, by role. Empty if the model has none."""
        return self._settings.infill_token_ids

    @property
    def added_token_ids(self) -> frozenset[int]:
        """The tokens that are found in a text before it is split: the control tokens, and markers like `<think>`."""
        return self._codec.added_ids

    @property
    def control_token_ids(self) -> frozenset[int]:
        """The tokens that no message can produce."""
        return self._codec.control_ids

    @property
    def hidden_token_ids(self) -> frozenset[int]:
        """What `skip_special_tokens` hides: the control tokens, less the markers that structure an answer."""
        return self._codec.hidden_ids

    @property
    def adds_space_prefix(self) -> bool:
        """Whether encoding puts a space before a text, which decoding takes off again."""
        return self._settings.space_prefix
