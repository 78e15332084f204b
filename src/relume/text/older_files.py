"""Tokenizers saved without tokenizer.json: SentencePiece's tokenizer.model, or vocab.json with merges.txt.

They hold what a GGUF's vocabulary does, so they are put in its keys and built as it is.
"""

import re
import struct
from collections.abc import Iterator
from typing import Any

from relume.formats.files import quoted
from relume.sources.source import Source
from relume.text.from_gguf import NORMAL, UNKNOWN, read_gguf_tokenizer
from relume.text.settings import added_token, token_text
from relume.types.errors import ModelError

# Neither file says how text is split. The tokenizer's class does, or else the model's type.
_PRE_TOKENIZERS = {
    "gpt2": "gpt-2",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"), "qwen2"),
    "qwen3_5": "qwen35",
}
_NO_CLASS_OF_ITS_OWN = ("", "pretrained", "tokenizersbackend")
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")  # a token in Base64, and its rank
_IS_TIKTOKEN = "is in tiktoken's format, which Relume does not read"
_BPE = 2  # among SentencePiece's kinds of model


def build_definition(source: Source, options: dict[str, Any], model_type: object) -> dict[str, Any]:
    """What tokenizer.json would hold. `options` are those of tokenizer_config.json."""
    if "tokenizer.model" in source.files:
        keys = _sentencepiece_keys(source, options)
    elif {"vocab.json", "merges.txt"} <= source.files.keys():
        keys = _byte_level_keys(source, options, model_type)
    elif "auto_map" in options:
        raise _unreadable(source, "needs Python code from its repository, which Relume does not run")
    elif re.search("tiktoken|tekken|MistralCommon", str(options.get("tokenizer_class")), re.IGNORECASE):
        raise _unreadable(source, _IS_TIKTOKEN)
    else:
        raise _needs_tokenizer_json(source, "")
    for role, usual in (("bos", "<s>"), ("eos", "</s>")):
        text = token_text(options.get(f"{role}_token", usual))
        keys[f"{role}_token_id"] = keys["tokens"].index(text) if text in keys["tokens"] else -1
        keys[f"add_{role}_token"] = bool(options.get(f"add_{role}_token", role == "bos" and keys["model"] == "llama"))
    definition, _ = read_gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, source.name)
    if options.get("legacy") is False and keys.get("add_space_prefix"):  # no space then follows a special token
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        definition.update(normalizer=None, pre_tokenizer=spaces)

    added = {token["content"]: token for token in definition["added_tokens"]}
    for text, token_id in source.read_json("added_tokens.json").items():
        added.setdefault(text, added_token(token_id, text, special=False))
    for token in (options.get("added_tokens_decoder") or {}).values():
        added.pop(token["content"], None)  # the caller adds these, with their flags
    return definition | {"added_tokens": list(added.values())}


def _byte_level_keys(source: Source, options: dict[str, Any], model_type: object) -> dict[str, Any]:
    kind = str(options.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer").lower()
    if str(model_type).startswith(("qwen3_5", "qwen4")):
        kind = "qwen3_5"  # their files name Qwen2's class, which transformers overrules too
    elif kind in _NO_CLASS_OF_ITS_OWN:
        kind = str(model_type)
    if kind not in _PRE_TOKENIZERS or options.get("add_prefix_space"):
        raise _needs_tokenizer_json(source, f", and its vocab.json does not say how {quoted(kind)} splits text")
    texts = {token_id: text for text, token_id in source.read_json("vocab.json").items()}
    merges = source.read_text("merges.txt").splitlines()
    return {
        "model": "gpt2",
        "pre": _PRE_TOKENIZERS[kind],
        "normalizer.nfc": kind != "gpt2",
        "tokens": [texts[token_id] for token_id in range(len(texts))],
        "merges": [merge for merge in merges if merge and not merge.startswith("#version:")],
    }


def _sentencepiece_keys(source: Source, options: dict[str, Any]) -> dict[str, Any]:
    """The numbers are those of the fields in sentencepiece_model.proto, whose token types are also GGUF's."""
    content = source.read_bytes("tokenizer.model")
    if _TIKTOKEN_LINE.match(content):
        raise _unreadable(source, _IS_TIKTOKEN)
    model = list(_fields(content))
    pieces = [dict(_fields(value)) for number, value in model if number == 1]
    trainer, normalizer = (dict(_fields(dict(model).get(number, b""))) for number in (2, 3))
    maps_characters, collapses_spaces = normalizer.get(2), normalizer.get(4, True)
    if trainer.get(3) != _BPE or maps_characters or collapses_spaces:
        raise _needs_tokenizer_json(source, ", and its tokenizer.model is not plain SentencePiece BPE")
    types = [piece.get(3, NORMAL) for piece in pieces]
    return {
        "model": "llama",
        "tokens": [piece[1].decode() for piece in pieces],
        "scores": [piece.get(2, 0.0) for piece in pieces],
        "token_type": types,
        "unknown_token_id": types.index(UNKNOWN),
        "add_space_prefix": bool(normalizer.get(3, True)) and options.get("add_prefix_space") is not False,
    }


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbers and values of a Protocol Buffers message's fields: integers, floats and bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == 2 else (4, at)
        data, at = message[at : at + size], at + size
        if wire_type not in (2, 5) or len(data) < size:
            raise ValueError("tokenizer.model is cut off or is not a SentencePiece model")
        yield number, data if wire_type == 2 else struct.unpack("<f", data)[0]


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """A number of seven bits a byte, and where it ends."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("tokenizer.model is cut off or is not a SentencePiece model")


def _unreadable(source: Source, cause: str) -> ModelError:
    return ModelError(
        f"{source.name} has no tokenizer.json, and its tokenizer {cause}; "
        "use a GGUF of the model, or pass another tokenizer as tokenizer="
    )


def _needs_tokenizer_json(source: Source, reason: str) -> ModelError:
    return ModelError(
        f"{source.name} has no tokenizer.json{reason}; download that file, write it with transformers' "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder), or pass another tokenizer as tokenizer="
    )
