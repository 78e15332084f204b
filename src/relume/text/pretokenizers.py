"""The ways of splitting text that a GGUF's `tokenizer.ggml.pre` can name."""

import re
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


_DIGIT, _TO_THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # groups of three, counted from the right


def _words(number: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+{after_signs}|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _one_of(code_points: str) -> str:
    """A character class, from hexadecimal code points and ranges of them."""
    return "[" + re.sub("[0-9A-F]+", r"\\x{\g<0>}", code_points).replace(" ", "") + "]"


_GPT4 = _words(_TO_THREE_DIGITS)
_GPT4O = _cased_words(_TO_THREE_DIGITS, ending=f"(?i:{_CONTRACTION})?")

# Most letters that have a case. No Unicode property gives just these.
_DEEPSEEK_LETTER = _one_of(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C 38E-3A1 "
    "3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A "
    "1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 "
    "1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 "
    "212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D "
    "A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F "
    "104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943 "
)
_DEEPSEEK_SIGN = _one_of("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_DEEPSEEK_ASIAN = _one_of("800-9FA5 AC00-D7FF") + "+"
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_DEEPSEEK_SIGN}+", r"\s+\z", _DEEPSEEK_ASIAN, r"\p{N}+")
_DEEPSEEK_V3 = (
    _TO_THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo granite-docling a.x-4.0 exaone4 gigachat jais jina-de jina-es mellum modern-bert trillion": (
        PreTokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone mellum2 minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_GPT4,)),
    "glm4 glm5": PreTokenizer((_GPT4,), whole_words=True),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 jina-v5-nano midm-2.0": (
        PreTokenizer((_GPT4,), adds_bos=True, whole_words=True)
    ),
    "minicpm5": PreTokenizer((_TO_THREE_DIGITS, _words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen bailingmoe bailingmoe2 domyn-edge f2llmv2 grok-2 hunyuan kormo llada-moe megrez solar-open "
    "stablelm2": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "seed-coder": PreTokenizer((_words(_DIGIT, after_signs=""),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), adds_bos=True, whole_words=True),
    "tekken-num3": PreTokenizer((_cased_words(_THOUSANDS),), adds_bos=True, whole_words=True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": PreTokenizer((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), whole_words=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
}

PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}

# Ollama's converter writes "default" for a pattern that it does not know. These architectures have one pattern each.
NAME_BY_ARCHITECTURE = {
    **dict.fromkeys(("gptoss", "gpt-oss"), "gpt-4o"),
    **dict.fromkeys(("lfm2", "lfm2moe", "lfm3"), "lfm2"),
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), "tekken"),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen4exp"), "qwen35"),
    "glm4moelite": "glm4",
}
