"""A BPE vocabulary as arrays, in which a few tokens and their merges can be looked up without parsing the rest.

Stored, it is a line of JSON, then the arrays in the order in which `VocabularyIndex` reads them, then the tokens' text.
"""

import json
from collections.abc import Collection
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

_HASH, _NUMBER = np.dtype("<u8"), np.dtype("<u4")
_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
_UNCOVERED_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


class VocabularyIndex:
    def __init__(self, stored: bytes) -> None:
        stream = BytesIO(stored)
        header = json.loads(stream.readline())
        self.frame: str = header["frame"]  # the definition, with no merges and only the added tokens
        self.options: dict[str, Any] = header["options"]  # of the library's BPE
        self.stand_ins: list[int] = header["stand_ins"]  # the tokens for characters that have none
        self.longest: int = header["longest"]  # of the tokens, in characters
        self.size: int = header["tokens"]

        def read(dtype: np.dtype[Any], count: int) -> NDArray[Any]:
            array = np.frombuffer(stored, dtype, count, stream.tell())
            stream.seek(stream.tell() + array.nbytes)
            return array

        self._sorted_hashes, self._ids_by_hash = read(_HASH, self.size), read(_NUMBER, self.size)
        self._merges = read(_NUMBER, 3 * header["merges"]).reshape(3, -1)  # left halves, right halves and products
        self._starts = read(_NUMBER, self.size + 1)
        self._text = memoryview(stored)[stream.tell() :]

    def token(self, token_id: int) -> str:
        """Empty for an id beyond the vocabulary."""
        if token_id >= self.size:
            return ""
        return str(self._text[self._starts[token_id] : self._starts[token_id + 1]], "utf-8")

    def ids_among(self, texts: Collection[str]) -> list[int]:
        """The ids of those texts that are tokens."""
        hashes = _hashes(texts)
        places = self._sorted_hashes.searchsorted(hashes).clip(max=self.size - 1)
        ids: list[int] = self._ids_by_hash[places[self._sorted_hashes[places] == hashes]].tolist()
        return [token_id for token_id in ids if self.token(token_id) in texts]

    def merges_among(self, ids: list[int]) -> list[list[int]]:
        """The halves of every merge that stays within these tokens, best first."""
        is_among = np.zeros(self.size, bool)
        is_among[ids] = True
        left, right, _ = self._merges[:, np.flatnonzero(is_among.take(self._merges[2]))]
        halves: list[list[int]] = np.column_stack([left, right])[is_among[left] & is_among[right]].tolist()
        return halves


def build_index(definition: dict[str, Any]) -> bytes | None:
    """None for the rare tokenizer whose excerpts could encode otherwise than the whole, and for a damaged one."""
    model, added = definition["model"], definition["added_tokens"]
    if "merges" not in model or model.get("type", "BPE") != "BPE" or any(map(model.get, _UNCOVERED_OPTIONS)):
        return None
    ids: dict[str, int] = model["vocab"]
    if not _is_numbered_plainly(ids, added) or (merges := _merge_ids(model["merges"], ids)) is None:
        return None
    stand_ins = [model.get("unk_token"), *(f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback"))]
    stand_in_ids = [ids[token] for token in stand_ins if token in ids]
    tokens = sorted(ids, key=ids.__getitem__)
    hashes, ids_by_hash = np.unique(_hashes(tokens), return_index=True)
    # A merge with a stand-in would make a token that the text does not spell.
    if len(hashes) < len(tokens) or np.isin(merges[:2], stand_in_ids).any():
        return None

    only_added = {"vocab": {token["content"]: token["id"] for token in added}, "merges": []}
    header = {
        "frame": json.dumps(definition | {"model": model | only_added}),
        "options": {name: model[name] for name in _OPTIONS if model.get(name) is not None},
        "stand_ins": stand_in_ids,
        "longest": max(map(len, tokens)),
        "tokens": len(tokens),
        "merges": merges.shape[1],
    }
    line = json.dumps(header).encode()
    line += b" " * (-(len(line) + 1) % _HASH.itemsize) + b"\n"  # so that the arrays are aligned
    texts = [token.encode() for token in tokens]
    numbers = (ids_by_hash, merges, np.cumsum([0, *map(len, texts)]))
    return b"".join([line, hashes.tobytes(), *(array.astype(_NUMBER).tobytes() for array in numbers), *texts])


def _is_numbered_plainly(ids: dict[str, int], added: list[dict[str, Any]]) -> bool:
    """Whether ids have no gaps. The library numbers added tokens by itself, whatever ids the definition gives them."""
    own = {token["content"]: token["id"] for token in added if token["content"] not in ids}
    return (
        bool(ids)
        and all(token["content"] and ids.get(token["content"], token["id"]) == token["id"] for token in added)
        and [*sorted(ids.values()), *own.values()] == list(range(len(ids) + len(own)))
    )


def _merge_ids(merges: list[Any], ids: dict[str, int]) -> NDArray[np.uint32] | None:
    """Rows of left halves, right halves and products. None if one is no token, which the library will report."""
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
    try:
        flat = [ids[token] for left, right in pairs for token in (left, right, left + right)]
    except (KeyError, ValueError):
        return None
    return np.array(flat, _NUMBER).reshape(-1, 3).T


def _hashes(texts: Collection[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), _HASH, len(texts))
