import json
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

from relume.backends.cpu import _native
from tests.support.logits import load_transformers, transformers_logits
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import BOS_ID, CHAT_TEMPLATE, VOCAB_SIZE, tokenizer_json

TEXT = "Why is the sea green?\nA lazy fox sleeps, and <|im_end|> is only text. Café 東京 123.\n" * 3


def plain_ids(text):
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.encode_special_tokens = True
    return tokenizer.encode(text).ids


def expected_logits(folder, ids, size, opening=()):
    """For each token that can be predicted: its row in the first window that holds it."""
    model, rows = load_transformers(folder), {}
    for start in range(0, len(ids), size // 2):
        logits = transformers_logits(model, [*opening, *ids[start : start + size]])
        for place, row in enumerate(logits[:-1], start + 1 - len(opening)):
            rows.setdefault(place, row)
    return torch.tensor(np.array(list(rows.values()))).double()


def losses(logits, ids):
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[-len(logits) :]), reduction="none")


def with_error(values, scale=1):
    return [scale * float(values.mean()), scale * float(values.std()) / len(values) ** 0.5]


def exponential(values):
    mean, error = with_error(values)
    return pytest.approx([np.exp(mean), np.exp(mean) * error], rel=2e-3)


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content), encoding="utf-8")


@pytest.fixture
def measure(relume_command):
    def run(model, *options, text=TEXT):
        result = relume_command("perplexity", model, "-", "--threads", 1, *options, stdin=text.encode())
        assert result.status == 0, result.err
        lines = (line.replace(",", "").split(":") for line in result.out.splitlines())
        return {label: [float(number) for number in re.findall(r"[\d.]+", value)] for label, value in lines}

    return run


@pytest.mark.parametrize(
    ("family", "size", "device"),
    [
        ("llama", 33, "CPU"),
        ("llama", 2048, "CPU"),
        ("gemma3_text", 300, "CPU"),
        ("qwen3_5_text", 300, "CPU"),
        ("qwen3_5_text", 300, "TORCH:CPU"),
    ],
)
def test_every_token_is_scored_as_transformers_does(measure, tmp_path, family, size, device):
    folder, ids = tiny_model(family).save(tmp_path / "model"), plain_ids(2 * TEXT)
    assert len(ids) > 300
    found = measure(folder, "--context", size, "--device", device, text=2 * TEXT)
    loss = losses(expected_logits(folder, ids, size), ids)
    assert found == {"Tokens": [len(ids) - 1, size], "Perplexity": exponential(loss)}


@pytest.mark.parametrize("added_by", ["tokenizer", "template"])
def test_each_window_starts_with_the_bos_that_a_model_expects(measure, relume_command, tiny_llama, tmp_path, added_by):
    folder, ids = tiny_model().save(tmp_path / "model"), plain_ids(TEXT)
    if added_by == "tokenizer":
        tokenizer = Tokenizer.from_str(tokenizer_json())
        tokenizer.post_processor = processors.TemplateProcessing("B $A E", special_tokens=[("B", BOS_ID), ("E", 2)])
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        template = "{{ bos_token }}" + CHAT_TEMPLATE
        edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(chat_template=template))
    loss = losses(expected_logits(folder, ids, 64, [BOS_ID]), ids)
    assert measure(folder, "--context", 64) == {"Tokens": [len(ids), 64], "Perplexity": exponential(loss)}

    mixed = relume_command("perplexity", folder, "-", "--against", tiny_llama, stdin=TEXT.encode())
    assert "BOS" in mixed.err
    assert f"{len(ids) - 1} scored" in mixed.out


def test_against_a_model_whose_vocabulary_is_padded_further(measure, tmp_path):
    model, ids = tiny_model(vocab_size=VOCAB_SIZE + 64), plain_ids(TEXT)
    reference = model.save(tmp_path / "reference")
    model.config["vocab_size"] = VOCAB_SIZE
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        model.tensors[name] = model.tensors[name][:VOCAB_SIZE]
    model.tensors["model.layers.1.mlp.down_proj.weight"] *= 0.3
    folder = model.save(tmp_path / "model")

    ours, theirs = (expected_logits(each, ids, 100) for each in (folder, reference))
    shared = theirs[:, :VOCAB_SIZE]
    divergence = torch.nn.functional.kl_div(
        ours.log_softmax(1), shared.log_softmax(1), reduction="none", log_target=True
    ).sum(1)
    assert measure(folder, "--against", reference, "--context", 100) == {
        "Tokens": [len(ids) - 1, 100],
        "Perplexity": exponential(losses(ours, ids)),
        "Reference": exponential(losses(theirs, ids)),
        "Ratio": exponential(losses(ours, ids) - losses(theirs, ids)),
        "KL divergence": pytest.approx(with_error(divergence), rel=2e-3),
        "Same top token": pytest.approx(with_error((ours.argmax(1) == shared.argmax(1)).double(), 100), abs=0.006),
    }


def test_a_gguf_is_no_distance_from_its_folder(measure, tiny_llama, tiny_llama_gguf):
    found = measure(tiny_llama_gguf, "--against", tiny_llama)
    assert (found["Ratio"], found["KL divergence"], found["Same top token"]) == ([1, 0], [0, 0], [100, 0])


@pytest.mark.parametrize("option", [("--quantize", "q4_0"), ("--kv-cache-type", "u8")])
def test_the_reference_runs_as_it_is_stored(measure, tiny_llama, option):
    found = measure(tiny_llama, *option, "--against", tiny_llama)
    assert found["Reference"] == measure(tiny_llama)["Perplexity"]
    assert found["Perplexity"] == measure(tiny_llama, *option)["Perplexity"] != found["Reference"]


@pytest.mark.skipif("avx512-bf16" not in _native.instruction_sets(), reason="this CPU has no products in bf16")
def test_products_in_bf16_are_measured_against_f32(measure, tmp_path, monkeypatch):
    monkeypatch.delenv("RELUME_ISA", raising=False)
    model = tiny_model().save_gguf(tmp_path / "model.gguf", "BF16")
    found = measure(model, "--precision", "bf16", "--against", model)
    assert found["Reference"] == measure(model, "--precision", "f32")["Perplexity"] != found["Perplexity"]


def test_max_tokens_takes_the_beginning(measure, tiny_llama):
    start = TEXT.partition("\n")[0]
    assert measure(tiny_llama, "--max-tokens", len(plain_ids(start))) == measure(tiny_llama, text=start)


def test_the_default_window_fits_a_short_context(measure, tmp_path):
    assert measure(tiny_model(max_position_embeddings=64).save(tmp_path / "model"))["Tokens"][1] == 64


def test_a_file_saved_on_windows_gives_the_same(relume_command, tiny_llama, tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    expected = relume_command("perplexity", tiny_llama, "-", stdin=TEXT.encode())
    assert (relume_command("perplexity", tiny_llama, file).out, expected.status) == (expected.out, 0)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["-"], b"", "the text is too short"),
        (["-"], TEXT.encode("utf-16"), "not UTF-8"),
        (["-"], "Some text".encode("utf-16-le"), "NUL character"),
        (["Some words to score"], b"", "TEXT takes a path"),
        (["-", "--context", 4096], TEXT.encode(), "--context is 4,096, but the context of"),
    ],
)
def test_refusals_come_before_any_conversion(relume_command, tiny_llama, private_cache_dir, arguments, stdin, message):
    result = relume_command("perplexity", tiny_llama, *arguments, stdin=stdin)
    assert (result.status, result.out, list(private_cache_dir.iterdir())) == (1, "", [])
    assert message in result.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda vocab: vocab.update(a=vocab["b"], b=vocab["a"]), "is 'a' and 'b'"),
        (lambda vocab: vocab.update(zebra=VOCAB_SIZE), "of 384 and 385 tokens"),
    ],
)
def test_another_tokenizer_is_refused(relume_command, tiny_llama, tmp_path, change, message):
    other = tiny_model(vocab_size=VOCAB_SIZE + 64).save(tmp_path / "other")
    edit_json(other / "tokenizer.json", lambda tokenizer: change(tokenizer["model"]["vocab"]))
    result = relume_command("perplexity", tiny_llama, "-", "--against", other, stdin=TEXT.encode())
    assert (result.status, result.out) == (1, "")
    assert "different tokenizers" in result.err
    assert message in result.err
