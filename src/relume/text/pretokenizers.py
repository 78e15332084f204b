"""The ways of splitting text that a GGUF's `tokenizer.ggml.pre` can name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern further splits the pieces that the one before it left."""

    patterns: tuple[str, ...]
    adds_bos: bool = False  # unless the file says otherwise
    whole_words: bool = False  # a piece that is in the vocabulary skips the merges


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_BY_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_words(3),), adds_bos=True, whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(1),)),
    "qwen35": PreTokenizer((_words(1, letters=r"\p{L}\p{M}"),)),
    "dbrx smaug-bpe": PreTokenizer((_words(3),)),
    "smollm starcoder refact command-r": PreTokenizer((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 mpt olmo": PreTokenizer((_GPT2,)),
    "tekken pixtral": PreTokenizer((_cased_words(1),), adds_bos=True, whole_words=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(3, ending=f"(?i:{_CONTRACTION})?"),)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}

PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
