"""Vocabularies as GGUF keys, small enough to reason about, and text that is hard on tokenizers."""

import json
import random
from pathlib import Path

import pytest

from relume.text.tokenizer import Tokenizer
from tests.support.gguf_files import write_gguf
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, SPECIAL_TOKENS, tokenizer_json

# fmt: off
FRAGMENTS = (
    "Hello", " world", " the", "camelCase", "HTTPServer", "I'm", "'LL", "'s", " ", "  ", " " * 19, "\n", "\r\n", "\t",
    "\u00a0", "\u3000", "1", "2345", "٣", "½", "日本語", "こんにちは", "한국어", "🙂", "👩‍👩‍👧", "é", "e\u0301",
    "Привет", "नमस्ते", "def f(x):", "a/b//", "...", "====", "$", "<", "=>", "`", "_", "-x",
)
# fmt: on


def mixed_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 10))) for _ in range(count)]


def outside_data(name):
    """Third-party test data that is kept beside the repository, not in it."""
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not available")
    return path


def byte_level_keys(extra=None, **keys):
    """The tiny models' vocabulary, followed by `extra`, which maps tokens to their types."""
    model, extra = json.loads(tokenizer_json())["model"], extra or {}
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*tokens, *extra],
        "token_type": [*(3 if token in SPECIAL_TOKENS else 1 for token in tokens), *extra.values()],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | keys


def sentencepiece_keys(extra=None, **keys):
    """<unk>, <s> and </s>, the 256 bytes, a few pieces in falling order of score, then `extra`."""
    pieces = ["bc", "ab", "▁a", "▁ab", "s>", "▁▁", "▁", "a", "b", "c", "s", "<", ">"]
    types = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    types |= dict.fromkeys(pieces, 1) | (extra or {})
    scores = [-float(index) for index in range(len(types))]
    return {"model": "llama", "tokens": list(types), "token_type": list(types.values()), "scores": scores} | keys


def hf_tokenizer_folder(folder, control=(), template=CHAT_TEMPLATE, **options):
    """The tiny models' tokenizer as transformers saves it, with more control tokens and other options."""
    from tokenizers import Tokenizer as Library
    from transformers import TokenizersBackend

    options = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "extra_special_tokens": list(control)} | options
    library = Library.from_str(tokenizer_json())
    TokenizersBackend(tokenizer_object=library, chat_template=template, **options).save_pretrained(folder)
    return folder


def write_vocabulary(path, keys, template=CHAT_TEMPLATE, other_keys=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return write_gguf(path, metadata | ({"tokenizer.chat_template": template} if template else {}) | (other_keys or {}))


def gguf_tokenizer(folder, keys, **options):
    return Tokenizer(write_vocabulary(folder / "vocabulary.gguf", keys, **options))


def assert_same_as_llama_cpp(path, texts):
    import llama_cpp

    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=params, verbose=False)
    tokenizer = Tokenizer(path)
    for text in texts:
        assert tokenizer.encode_ids(text) == peer.tokenize(text.encode(), add_bos=True, special=True), text
