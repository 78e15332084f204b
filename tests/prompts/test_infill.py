"""Each family's own prompt for a gap in code."""

import pytest

from relume.prompts.infill import Snippet, encode_infill
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ContextLengthError, InputError
from tests.support.server import make_tokenizer
from tests.support.vocabularies import byte_level_keys, gguf_tokenizer, outside_data, sentencepiece_keys

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
DEEPSEEK = ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>")
GLM = ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")


def spelt(tokenizer, prompt):
    return b"".join(map(tokenizer.token_bytes, prompt.tokens)).decode()


@pytest.mark.parametrize("group", [QWEN, DEEPSEEK, GLM])
@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_known_spellings_of_which_code_can_write_none(tmp_path, group, form):
    if form == "gguf":
        tokenizer = gguf_tokenizer(tmp_path, byte_level_keys(dict.fromkeys(group, 4)))
    else:
        tokenizer = make_tokenizer(tmp_path, added=group)
    prompt = encode_infill(tokenizer, f"a = '{group[1]}", "<|im_end|>'\n")
    assert spelt(tokenizer, prompt) == f"{group[0]}a = '{group[1]}{group[1]}<|im_end|>'\n{group[2]}"
    special = [token for token in prompt.tokens if token in tokenizer.control_token_ids]
    assert special == tokenizer.encode_ids("".join(group))
    assert prompt.stop_token_ids >= set(special)


def test_tokens_that_a_gguf_names_by_id(tmp_path):
    keys = byte_level_keys({"<a>": 3, "<b>": 3, "<c>": 3})
    keys |= {f"fim_{role}_token_id": len(keys["tokens"]) - 3 + at for at, role in enumerate(("pre", "suf", "mid"))}
    tokenizer = gguf_tokenizer(tmp_path, keys)
    assert spelt(tokenizer, encode_infill(tokenizer, "x", "y")) == "<a>x<b>y<c>"


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (dict.fromkeys(("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"), 1), "<s> <PRE> ab <SUF>bc <MID>"),  # CodeLlama
        (dict.fromkeys(("[PREFIX]", "[MIDDLE]", "[SUFFIX]"), 3), "<s>[SUFFIX]bc[PREFIX] ab"),  # Codestral
    ],
)
def test_sentencepiece_puts_no_space_before_the_suffix(tmp_path, extra, expected):
    tokenizer = gguf_tokenizer(tmp_path, sentencepiece_keys(extra))
    assert spelt(tokenizer, encode_infill(tokenizer, "ab", "bc")) == expected


def test_starcoders_real_vocabulary():
    tokenizer = Tokenizer(outside_data("vocab/starcoder.gguf"))
    expected = tokenizer.encode_ids("<fim_prefix>def f():\n    <fim_suffix>\n    return x<fim_middle>")
    assert encode_infill(tokenizer, "def f():\n    ", "\n    return x").tokens == expected


@pytest.mark.parametrize(
    ("others", "opening"),
    [
        ((), "b\n\n"),
        (("<|repo_name|>", "<|file_sep|>"), "<|repo_name|>project\n<|file_sep|>a.py\nb<|file_sep|>current\n"),
    ],
)
def test_snippets_come_first_and_end_at_a_boundary(tmp_path, others, opening):
    tokenizer = make_tokenizer(tmp_path, control=QWEN + others)
    prompt = encode_infill(tokenizer, "x", "y", [Snippet("a.py", "b")])
    assert spelt(tokenizer, prompt) == opening + "<|fim_prefix|>x<|fim_suffix|>y<|fim_middle|>"
    assert tokenizer.token_bytes(prompt.tokens[prompt.boundaries[0]]) == b"<|fim_prefix|>"


def test_refusals(tmp_path):
    with pytest.raises(InputError, match="no fill-in-the-middle tokens"):
        encode_infill(make_tokenizer(tmp_path, control=QWEN[:2]), "x", "y")
    with pytest.raises(ContextLengthError):
        encode_infill(make_tokenizer(tmp_path, control=QWEN), "x", "y " * 100_000, context_length=64)
