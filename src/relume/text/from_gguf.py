"""Turn the vocabulary in a GGUF's keys into a `tokenizers` definition."""

import logging
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, TypeVar

import numpy as np

from relume.formats.files import quoted
from relume.text.encoder_vocabularies import CONTINUATION, unigram, word_piece, word_piece_text
from relume.text.infill_tokens import find_infill_tokens
from relume.text.markers import HARMONY_ENDS, always_control, answer_ends
from relume.text.pretokenizers import NAME_BY_ARCHITECTURE, PRE_TOKENIZERS, PreTokenizer
from relume.text.settings import TokenizerSettings, added_token
from relume.types.errors import ModelError

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_WAY_OUT = "pass the original model's tokenizer as tokenizer=Tokenizer('owner/name')"
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SEPARATOR = "seperator"  # as the format spells it
_USUAL_IDS = {  # for each kind that is read: where a file does not say
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gpt2": {},
    "gemma4": {},
    "bert": {"unknown": 100, "bos": 101, _SEPARATOR: 102},
    "t5": {"unknown": 2, "eos": 1},
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_ROLES = {
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_rep": "repository",
    "fim_sep": "file",
}
# fmt: off
_STOP_TEXTS = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<eos>", "<end_of_utterance>", "<EOT>", "</s>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>",
    "<|file_sep|>",
)
# Published files type these as ordinary or user-defined, so that no template could write them, or any message could.
_TURN_TEXTS = (
    "<start_of_turn>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|system|>", "<|user|>",
    "<|assistant|>",
)
# fmt: on


def read_gguf_tokenizer(metadata: dict[str, Any], name: str) -> tuple[dict[str, Any], TokenizerSettings]:
    kind = metadata.get(f"{_PREFIX}model")
    if kind in (None, "none", "no_vocab"):
        raise ModelError(f"{name} holds no tokenizer; {_WAY_OUT}")
    if not isinstance(kind, str) or kind not in _USUAL_IDS:
        raise ModelError(f"{name} has a tokenizer of kind {quoted(kind)}, which Relume does not read; {_WAY_OUT}")
    if metadata.get(f"{_PREFIX}pre") == "gemma4":
        kind = "gemma4"  # Ollama calls it "llama", but its scores are no ranks
    keys = _Vocabulary(metadata, kind)
    if kind == "gemma4":
        definition = _sentencepiece(keys, keys.array("merges", str)) | {"pre_tokenizer": _split_at("\n+")}
        adds_bos = True  # early files say no, and the model cannot do without it
    elif kind == "bert":
        definition, adds_bos = _word_piece(keys), True
    elif kind == "t5":
        definition, adds_bos = _unigram(keys), keys.get("add_bos_token", True)
    elif keys.byte_level:
        pre_tokenizer = _choose_pre_tokenizer(keys.get("pre", ""), str(metadata.get("general.architecture")), name)
        definition = _byte_level(keys, pre_tokenizer)
        adds_bos = keys.get("add_bos_token", pre_tokenizer.adds_bos)
    else:
        definition = _sentencepiece(keys, _merges_from_scores(keys))
        adds_bos = keys.get("add_bos_token", True)
    bos = keys.role_id("bos") if adds_bos else None
    eos = keys.role_id("eos") if kind == "bert" or keys.get("add_eos_token", kind == "t5") else None
    stop_ids = _stop_ids(keys)
    definition["added_tokens"] = _added_tokens(keys, stop_ids, _is_phi3(metadata, keys))
    definition["post_processor"] = _framing(keys, bos, eos)
    special_ids = {role: found for key, role in _ROLES.items() if (found := keys.role_id(key)) is not None}
    infill_ids = {role: found for key, role in _INFILL_ROLES.items() if (found := keys.role_id(key)) is not None}
    return definition, TokenizerSettings(
        vocab_size=len(keys.tokens),
        byte_level=keys.byte_level,
        space_prefix=keys.space_prefix,
        continuation=CONTINUATION if kind == "bert" else "",
        special_tokens={role: keys.tokens[token_id] for role, token_id in special_ids.items()},
        special_token_ids=special_ids,
        stop_token_ids=sorted(stop_ids),
        chat_templates={
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": value
            for key, value in metadata.items()
            if key.startswith(_TEMPLATE) and isinstance(value, str) and value
        },
        chat_needs_bos=bos is not None,
        unused_ids=[token_id for token_id, type in enumerate(keys.types) if type == UNUSED],
        infill_token_ids=find_infill_tokens(keys.ids, infill_ids),
    )


class _Vocabulary:
    """The `tokenizer.ggml.` keys, checked. A fault is a ValueError."""

    def __init__(self, metadata: dict[str, Any], kind: str) -> None:
        self._metadata = metadata
        self.kind, self.byte_level = kind, kind == "gpt2"
        self.space_prefix = kind == "bert" or (kind in ("llama", "t5") and self.get("add_space_prefix", True))
        self.tokens = [text or f"[EMPTY_{index}]" for index, text in enumerate(self.array("tokens", str))]
        self.types = self.per_token("token_type", NORMAL)
        if kind == "bert" and any(text.startswith("▁") for text in self.tokens):  # or else they are as BERT has them
            self.tokens = list(map(word_piece_text, self.tokens, (type in (UNKNOWN, CONTROL) for type in self.types)))
        self.ids = {text: index for index, text in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            raise ValueError(f"token {quoted(Counter(self.tokens).most_common(1)[0][0])} appears twice")
        for text in (*self.ids.keys() & _TURN_TEXTS, *always_control(self.ids)):
            self.types[self.ids[text]] = CONTROL

    def get(self, key: str, default: T) -> T:
        value = self._metadata.get(_PREFIX + key, default)
        if not isinstance(value, type(default)):
            raise ValueError(f"{_PREFIX}{key} is {quoted(value)}")
        return value

    def array(self, key: str, element: type[T]) -> list[T]:
        values = self._metadata[_PREFIX + key]
        if isinstance(values, str) or not isinstance(values, Sequence) or (values and type(values[0]) is not element):
            raise ValueError(f"{_PREFIX}{key} is not an array of {element.__name__}")
        return list(values)

    def per_token(self, key: str, default: T) -> list[T]:
        if _PREFIX + key not in self._metadata:
            return [default] * len(self.tokens)
        values = self.array(key, type(default))
        if len(values) != len(self.tokens):
            raise ValueError(f"{_PREFIX}{key} has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def role_id(self, role: str) -> int | None:
        if self.kind == "bert" and role == "eos":
            role = _SEPARATOR
        elif self.kind == "bert" and role == "bos" and f"{_PREFIX}cls_token_id" in self._metadata:
            role = "cls"
        token_id = self.get(f"{role}_token_id", _USUAL_IDS[self.kind].get(role, -1))
        return token_id if 0 <= token_id < len(self.tokens) else None  # converters write "none" as -1 or 2**32 - 1

    def unknown_id(self) -> int:
        if (token_id := self.role_id("unknown")) is None:
            raise ValueError("it has no token for unknown text")
        return token_id

    def character_map(self) -> bytes:
        """Converters write its bytes signed or unsigned."""
        given = f"{_PREFIX}precompiled_charsmap" in self._metadata
        return bytes(value & 0xFF for value in self.array("precompiled_charsmap", int)) if given else b""

    def listed_eos_ids(self) -> list[int]:
        """Ollama keeps the list of generation_config.json."""
        listed = self.array("eos_token_ids", int) if f"{_PREFIX}eos_token_ids" in self._metadata else []
        return [token_id for token_id in listed if 0 <= token_id < len(self.tokens)]


def _choose_pre_tokenizer(pre: str, architecture: str, name: str) -> PreTokenizer:
    if pre in ("", "default"):
        pre = NAME_BY_ARCHITECTURE.get(architecture, pre)
    if not pre:
        logging.getLogger("relume").warning(
            "%s does not say how its text is split, so Relume guesses and answers may suffer; use a newer file, or %s",
            name,
            _WAY_OUT,
        )
    elif pre not in PRE_TOKENIZERS:
        raise ModelError(f"{name} uses the pre-tokenizer {quoted(pre)}, which Relume does not know; {_WAY_OUT}")
    return PRE_TOKENIZERS[pre or "default"]


def _split_at(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(keys: _Vocabulary, way: PreTokenizer) -> dict[str, Any]:
    alphabet = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = keys.array("merges", str)
    return {
        "normalizer": {"type": "NFC"} if keys.get("normalizer.nfc", False) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*map(_split_at, way.patterns), alphabet]},
        "decoder": alphabet,
        "model": {"type": "BPE", "ignore_merges": way.whole_words, "vocab": keys.ids, "merges": merges},
    }


def _sentencepiece(keys: _Vocabulary, merges: list[str]) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if keys.space_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = keys.role_id("unknown")
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": None if unknown is None else keys.tokens[unknown],
            "vocab": keys.ids,
            "merges": merges,
        },
    }


def _word_piece(keys: _Vocabulary) -> dict[str, Any]:
    """Older files do not say whether the model tells cases apart, but then its vocabulary has every capital."""
    lowercase = keys.get("normalizer.lowercase", not keys.ids.keys() >= set(ascii_uppercase))
    strip_accents = keys.get("normalizer.strip_accents", lowercase)
    return word_piece(keys.ids, keys.tokens[keys.unknown_id()], lowercase, strip_accents)


def _unigram(keys: _Vocabulary) -> dict[str, Any]:
    keys.array("scores", float)  # it cannot do without them
    pieces = list(zip(keys.tokens, keys.per_token("scores", 0.0), strict=True))
    trims = keys.get("remove_extra_whitespaces", False)
    return unigram(pieces, keys.unknown_id(), keys.character_map(), keys.space_prefix, trims)


def _merges_from_scores(keys: _Vocabulary) -> list[str]:
    """Every way to make a token from two others, best score first.

    SentencePiece breaks ties by position. They arise in runs of one character, where preferring the longer left
    half has the same effect: the leftmost piece goes on growing.
    """
    scores = keys.per_token("scores", 0.0)
    pieces = {
        text: score
        for text, score, type in zip(keys.tokens, scores, keys.types, strict=True)
        if (type not in (UNKNOWN, CONTROL, BYTE) or len(text) == 1) and " " not in text
    }
    if (longest := max(map(len, pieces), default=0)) > 4096:
        raise ValueError(f"a token is {longest:,} characters long")
    merges, merge_scores, cuts = [], [], []  # no tuples: a million of them keep the garbage collector busy
    for text, score in pieces.items():
        for cut in range(1, len(text)):
            if (left := text[:cut]) in pieces and (right := text[cut:]) in pieces:
                merges.append(f"{left} {right}")
                merge_scores.append(score)
                cuts.append(cut)
    return [merges[index] for index in np.lexsort((cuts, merge_scores))[::-1].tolist()]


def _stop_ids(keys: _Vocabulary) -> set[int]:
    found = {text: keys.ids[text] for text in (*_STOP_TEXTS, *answer_ends(keys.ids)) if text in keys.ids}
    # Converters have mistyped stop tokens, so the type counts only for texts that could well be ordinary markup.
    for text in ("</s>", "<eos>", "<EOT>"):
        if text in found and keys.types[found[text]] == NORMAL:
            del found[text]
    if "<eos>" in found and "</s>" in found and keys.types[found["</s>"]] == USER_DEFINED:
        del found["</s>"]  # one of Gemma's HTML tags
    by_role = (token_id for role in _STOP_ROLES if (token_id := keys.role_id(role)) is not None)
    ids = {*found.values(), *by_role, *keys.listed_eos_ids()}
    if "<|end|>" in found and found.keys() >= set(HARMONY_ENDS):
        ids.remove(found["<|end|>"])  # there it ends one message of an answer
    return ids


def _is_phi3(metadata: dict[str, Any], keys: _Vocabulary) -> bool:
    """No key says that it strips spaces after special tokens. Phi-4 has its architecture, but is byte-level."""
    name = str(metadata.get("general.name", "")).lower()
    return "phi-3" in name or "phi3" in name or (metadata.get("general.architecture") == "phi3" and not keys.byte_level)


def _added_tokens(keys: _Vocabulary, stop_ids: set[int], is_phi3: bool) -> list[dict[str, Any]]:
    stop_texts = {*_STOP_TEXTS, *answer_ends(keys.ids)}
    return [
        added_token(
            token_id,
            text,
            special=type != USER_DEFINED or token_id in stop_ids,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token_id, (text, type) in enumerate(zip(keys.tokens, keys.types, strict=True))
        if type in (UNKNOWN, CONTROL, USER_DEFINED) or (token_id in stop_ids and text in stop_texts)
    ]


def _framing(keys: _Vocabulary, bos: int | None, eos: int | None) -> dict[str, Any]:
    """The step that puts BOS before a text and EOS after it. An encoder reads a pair as one text with one BOS."""
    second_opener, second_type = bos, 0
    if keys.kind == "bert":
        second_opener, second_type = None, 1
    elif eos is not None and (separator := keys.role_id(_SEPARATOR)) is not None:
        second_opener = separator if keys.get("add_sep_token", keys.kind == "t5") else None

    def frame(opener: int | None, sequence: str, type_id: int) -> list[dict[str, Any]]:
        before, after = (
            [] if id is None else [{"SpecialToken": {"id": str(id), "type_id": type_id}}] for id in (opener, eos)
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": type_id}}, *after]

    used = (id for id in (bos, eos, second_opener) if id is not None)
    return {
        "type": "TemplateProcessing",
        "single": frame(bos, "A", 0),
        "pair": frame(bos, "A", 0) + frame(second_opener, "B", second_type),
        "special_tokens": {str(id): {"id": str(id), "ids": [id], "tokens": [keys.tokens[id]]} for id in used},
    }
