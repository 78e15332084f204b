"""Rebuilds a BPE tokenizer's Hugging Face files from the two graphs that openvino-tokenizers made of them."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.values import values_of
from relume.formats.files import quoted
from relume.sources.source import Source
from relume.text.settings import added_token
from relume.text.spelling import byte_level_spelling
from relume.types.errors import ModelError

Step = dict[str, Any]

# These move texts and ids about, pad them or cut them. None decides a token.
_PLUMBING = {
    *("Parameter", "Const", "Result", "ReadValue", "Assign", "Convert", "ShapeOf", "Gather", "Range", "Slice"),
    *("Add", "Subtract", "Minimum", "Maximum", "ReduceMax", "Select", "Truncate", "RaggedToDense"),
    *("StringTensorUnpack", "StringTensorPack", "FuzeRagged", "UTF8Validate"),
}
_ALPHABET = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# By a pattern and what replaces it.
_NORMALIZERS: dict[tuple[str, str], Step] = {
    (" ", "▁"): {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    (r"(?:^)([\s\S])", "▁$1"): {"type": "Prepend", "prepend": "▁"},
}
_DECODERS: dict[tuple[str, str], Step] = {
    ("▁", " "): {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    ("^ ", ""): {"type": "Strip", "content": " ", "start": 1, "stop": 0},
}
_TIDIES_SPACES = "(?| (["  # clean_up_tokenization_spaces, which Relume leaves out of every tokenizer
# The converter joins two steps into this pattern, which splits the spaces before a digit in another way than they do.
_WITH_SINGLE_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BEHAVIOURS = {"isolate": "Isolated", "mergedwithnext": "MergedWithNext", "mergedwithprevious": "MergedWithPrevious"}
# Added tokens that strip alike: whether to the left, their escaped texts, and whether to the right.
_ADDED_GROUP = re.compile(r"(\(\?:\\s\*\))?\(((?:\\.|[^\\()])*+)\)(\(\?:\\s\*\))?", re.DOTALL)


def rebuild_tokenizer(encoder: Graph, decoder: Graph) -> Source:
    try:
        files = _files(encoder, decoder)
    except (LookupError, ValueError) as error:
        raise encoder.xml.damaged(f"its nodes, constants and detokenizer do not fit together ({error!s:.80})") from None
    return Source(encoder.xml.name, "safetensors", {role: json.dumps(each).encode() for role, each in files.items()})


def _files(encoder: Graph, decoder: Graph) -> dict[str, Step]:
    steps = [node for node in encoder.nodes if node.type not in _PLUMBING]
    if [node.type for node in steps[-2:]] != ["BPETokenizer", "CombineSegments"]:
        raise _not_read(encoder, next((node for node in steps if "Tokenizer" in node.type), encoder.nodes[-1]))
    *before, model, framing = steps
    decoders, hidden = _decoders(decoder)
    byte_level = not decoders
    tokens, merges, added = _vocabulary(encoder, model, byte_level)
    normalizers, splitters, strips = _preparation(encoder, before)
    definition = {
        "added_tokens": [added_token(at, tokens[at], special=at in hidden) | strips[tokens[at]] for at in added],
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": _pre_tokenizer(splitters, byte_level),
        "post_processor": _post_processor(encoder, framing, tokens),
        "decoder": _ALPHABET if byte_level else {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": model.settings.get("unk_token") or None,
            "fuse_unk": model.flag("fuse_unk"),
            "byte_fallback": model.flag("byte_fallback"),
            "vocab": {text: at for at, text in enumerate(tokens) if text},
            "merges": merges,
        },
    }
    ids = {role: int(encoder.notes.get(f"{role}_id", -1)) for role in ("bos_token", "eos_token", "pad_token")}
    options: Step = {role: tokens[at] for role, at in ids.items() if at >= 0}
    options["padding_side"] = "right" if any(node.flag("pad_right") for node in encoder.nodes) else "left"
    options["unk_token"] = model.settings.get("unk_token")
    options["chat_template"] = encoder.notes.get("chat_template")
    return {"tokenizer.json": definition, "tokenizer_config.json": options}


def _vocabulary(graph: Graph, model: Node, byte_level: bool) -> tuple[list[str], list[list[str]], list[int]]:
    """Tokens by id, merges, and the ids of added tokens. Five inputs are the text, and a list of texts takes three."""
    tables = model.inputs[5:]
    if len(tables) not in (6, 9, 10, 13) or model.settings.get("end_suffix") or model.settings.get("suffix_indicator"):
        raise _not_read(graph, model)
    has_added = len(tables) in (10, 13)
    lists = [_texts(graph, tables[at : at + 3]) for at in range(0, len(tables) - has_added, 3)]
    added = dict(zip(_constant(graph, tables[-1]).tolist(), lists.pop(), strict=True)) if has_added else {}
    spell = byte_level_spelling if byte_level else bytes.decode
    tokens = [added[at].decode() if at in added else spell(data) for at, data in enumerate(lists[0])]
    pairs = zip(*lists[1:], strict=True) if len(lists) == 3 else (merge.split(b" ") for merge in lists[1])
    return tokens, [[spell(left), spell(right)] for left, right in pairs], list(added)


def _preparation(graph: Graph, nodes: list[Node]) -> tuple[list[Step], list[Step], dict[str, Step]]:
    """Normalizers, pre-tokenizers, and the sides on which each added token strips spaces."""
    normalizers: list[Step] = []
    splitters: list[Step] = []
    strips: dict[str, Step] = {}
    for node in nodes:
        if node.type == "SpecialTokensSplit":
            for left, texts, right in _ADDED_GROUP.findall(_text(graph, node.inputs[-1])):
                for text in re.findall(r"(?s)(?:\\.|[^\\|])+", texts):
                    strips[re.sub(r"(?s)\\(.)", r"\1", text)] = {"lstrip": bool(left), "rstrip": bool(right)}
        elif node.type == "RegexSplit":
            splitters += _splitters(graph, node)
        elif node.type == "RegexNormalization" and (rule := _rule(graph, node)) in _NORMALIZERS:
            normalizers.append(_NORMALIZERS[rule])
        elif node.type == "RegexNormalization" and rule[0].startswith("(^)(") and rule[1] == "▁$2":
            scheme = "always" if strips else "first"  # the latter comes before added tokens are cut out
            splitters.append({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False})
        elif form := _unicode_form(node):
            normalizers.append({"type": form})
        else:
            raise _not_read(graph, node)
    return normalizers, splitters, strips


def _unicode_form(node: Node) -> str | None:
    form = node.settings.get("normalization_form", "").upper()
    is_plain = node.type in ("CharsMapNormalization", "NormalizeUnicode") and not any(map(node.flag, node.settings))
    return form if is_plain and form in ("NFC", "NFD", "NFKC", "NFKD") else None


def _splitters(graph: Graph, node: Node) -> list[Step]:
    pattern, behaviour = _text(graph, node.inputs[-1]), _BEHAVIOURS.get(node.settings.get("behaviour", ""))
    if not behaviour or node.settings.get("max_splits", "-1") != "-1" or len(node.inputs) > 7:
        raise _not_read(graph, node)
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": node.flag("invert")}
    return [{"type": "Digits", "individual_digits": True}] * (pattern == _WITH_SINGLE_DIGITS) + [split]


def _pre_tokenizer(splitters: list[Step], byte_level: bool) -> Step | None:
    steps = splitters + [_ALPHABET] * byte_level
    return {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else next(iter(steps), None)


def _post_processor(graph: Graph, framing: Node, tokens: list[str]) -> Step | None:
    """Each segment has three inputs: where it begins, where it ends, and its ids, which are fixed or the text's."""
    pieces: list[int | None] = []
    for end, source in zip(framing.inputs[1::3], framing.inputs[2::3], strict=True):
        ids = values_of(graph, source)
        pieces += [None] if ids is None else ids[: int(_constant(graph, end)[0])].tolist()
    if pieces.count(None) != 1:
        raise _not_read(graph, framing)

    def framed(text: str) -> list[Step]:
        kinds = [("Sequence", text) if at is None else ("SpecialToken", tokens[at]) for at in pieces]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in kinds]

    used = {tokens[at]: {"id": tokens[at], "ids": [at], "tokens": [tokens[at]]} for at in pieces if at is not None}
    templates = {"single": framed("A"), "pair": framed("A") + framed("B"), "special_tokens": used}
    return {"type": "TemplateProcessing", **templates} if used else None


def _decoders(graph: Graph) -> tuple[list[Step], set[int]]:
    """The steps, of which a byte-level tokenizer has none, and the ids that are skipped as special."""
    first, *others = [node for node in graph.nodes if node.type not in _PLUMBING]
    if first.type != "VocabDecoder" or len(first.inputs) != 5:
        raise _not_read(graph, first)
    steps: list[Step] = []
    for node in others:
        if node.type == "ByteFallback":
            steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        elif node.type == "RegexNormalization" and (rule := _rule(graph, node)) in _DECODERS:
            steps.append(_DECODERS[rule])
        elif node.type != "RegexNormalization" or not rule[0].startswith(_TIDIES_SPACES):
            raise _not_read(graph, node)
    skipped = first.inputs[-1]
    return steps, set(_constant(graph, skipped.inputs[0] if skipped.type == "Slice" else skipped).tolist())


def _rule(graph: Graph, node: Node) -> tuple[str, str]:
    """A pattern, and what replaces it."""
    return _text(graph, node.inputs[-2]), _text(graph, node.inputs[-1])


def _text(graph: Graph, node: Node) -> str:
    return _constant(graph, node).tobytes().decode()


def _texts(graph: Graph, nodes: list[Node]) -> list[bytes]:
    begins, ends, characters = (_constant(graph, node) for node in nodes)
    if begins.dtype.kind != "i" or ends.dtype.kind != "i" or np.any(begins[1:] < ends[:-1]) or np.any(ends < begins):
        raise ValueError("its texts overlap")  # by which a small file could ask for any amount of memory
    data = characters.tobytes()
    return [data[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]


def _constant(graph: Graph, node: Node) -> NDArray[Any]:
    values = values_of(graph, node)
    if values is None or values.dtype.kind == "f":
        raise _not_read(graph, node)
    return values


def _not_read(graph: Graph, node: Node) -> ModelError:
    return ModelError(
        f"{graph.xml.name} has a {quoted(node.type)} node that Relume does not read: it rebuilds only the BPE "
        "tokenizers of recent exports. Give Tokenizer a folder with the model's tokenizer.json"
    )
