"""A head's logits are the references', at every depth, after right and wrong drafts and after a prefix hit."""

import re

import numpy as np
import pytest

from relume import SchedulerConfig, draft_model
from tests.support.draft_heads import head_alone, head_costs, poison, tiny_assistant, watching_guesses, without_head
from tests.support.fake_engine import generate
from tests.support.families.gemma4 import MIXTURE, ROPES
from tests.support.head_references import (
    assistant_in_transformers,
    head_in_llama_cpp,
    mtp_after_pictures,
    mtp_in_transformers,
)
from tests.support.logits import distance
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import tiny_model
from tests.support.tiny_sizes import FULL, SLIDING
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import Reference, ask, load_core, question

TOLERANCE = 0.02  # of the logits' spread; keys and values are F16 here, and float32 in the references
PROMPT = np.random.default_rng(0).integers(3, 384, 45).tolist()
FIELDS = {"max_new_tokens": 12, "logprobs": 1, "num_assistant_tokens": 3}
QWENS = ["qwen3_5_text", "qwen3_5_moe_text"]
GEMMAS = {"E2B": ("gemma4_text", {}), "12B": ("gemma4_unified_text", {}), "26B": ("gemma4_text", MIXTURE)}


def with_keen_head(family):
    """Attention weighs much in it, so that a wrong entry in its cache shows."""
    model = tiny_model(family)
    model.tensors["mtp.layers.0.self_attn.o_proj.weight"] *= 8
    return model


def guesses(model, **properties):
    """Drafts are the true tokens but at a few places, so that steps accept none, some and all of them."""
    text = PROMPT + generate(load_core(model).engine, PROMPT, **FIELDS).results()[0].generated_ids
    blocks = {"num_kv_blocks": 32, "num_linear_attention_blocks": 16, "block_size": 8}
    with head_costs():
        config = SchedulerConfig(enable_prefix_caching=True, max_num_batched_tokens=19, **blocks)
        engine = load_core(model, scheduler_config=config, **properties).engine
    poison(engine)
    with watching_guesses(lambda place: (text[place] + (place in (46, 48))) % 384) as seen:
        cold = generate(engine, PROMPT, **FIELDS).stats
        warm = generate(engine, text[:51], **FIELDS | {"max_new_tokens": 6}).stats
    assert 0 < cold.accepted_tokens < cold.drafted_tokens and warm.cached_tokens >= 40 and warm.drafted_tokens
    assert {len(each.drafts) for each in seen} == {0, 1, 2}
    return seen


def error(seen, reference):
    return distance(np.array([each.logits for each in seen]), np.array([reference(each) for each in seen]))


def as_older_ollama(model, path):
    """The head has names close to transformers', its experts apart, and its norms less one."""
    file = to_gguf(model)
    del file.keys["nextn_predict_layers"]
    file.keys["block_count"] = 5
    for name in [name for name in file.tensors if name.startswith("blk.5.")]:
        values = file.tensors.pop(name)
        if ".nextn." not in name and "_exps" not in name:
            file.tensors[name.replace("blk.5.", "mtp.layers.0.")] = values - name.endswith("norm.weight")
    file.tensors |= {name: values for name, values in model.tensors.items() if re.match(r"mtp\.(?!layers)", name)}
    file.tensors |= {name: values for name, values in model.tensors.items() if re.match(r"mtp.*\.experts\.", name)}
    return file.save(path)


@pytest.mark.parametrize("family", QWENS)
def test_an_mtp_head_in_every_kind_of_file(family, tmp_path):
    model = with_keen_head(family)
    folder = model.save(tmp_path / "folder")
    seen = guesses(folder, mtp=True)
    assert error(seen, mtp_in_transformers(folder, model.tensors)) < TOLERANCE
    headless = without_head(model)
    apart = draft_model(head_alone(model, tmp_path / "mtp-model.gguf"))
    for others in (
        guesses(model.save_gguf(tmp_path / "model.gguf"), mtp=True),
        guesses(as_older_ollama(model, tmp_path / "ollama.gguf"), mtp=True),
        guesses(headless.save_gguf(tmp_path / "headless.gguf"), draft_model=apart),
        guesses(headless.save(tmp_path / "headless"), draft_model=apart),
    ):
        assert distance(*(np.array([each.logits for each in run]) for run in (others, seen))) < TOLERANCE


def test_an_mtp_head_after_a_picture(tmp_path):
    model, messages = tiny_vlm("qwen3_5"), [question("What is this?", picture())]
    model.text.tensors["mtp.layers.0.self_attn.o_proj.weight"] *= 8
    folder = model.save(tmp_path)
    with head_costs():
        core = load_core(folder, mtp=True)
    with watching_guesses() as seen:
        ask(core, messages, **FIELDS | {"max_new_tokens": 5})
    assert {len(each.drafts) for each in seen} == {0, 1, 2}
    assert error(seen, mtp_after_pictures(Reference(folder), messages, model.text.tensors)) < TOLERANCE


def test_an_mtp_head_with_its_own_embedding_and_output(tmp_path):
    model = with_keen_head("qwen3_5_text")
    seen, table = guesses(model.save(tmp_path / "shared"), mtp=True), model.tensors["model.embed_tokens.weight"]
    model.tensors |= {"mtp.embed_tokens.weight": -table, "mtp.shared_head.head.weight": 2 * table}
    model.tensors["mtp.fc.weight"][:, : table.shape[1]] *= -1
    own = guesses(model.save(tmp_path / "own"), mtp=True)
    assert distance(np.array([each.logits / 2 for each in own]), np.array([each.logits for each in seen])) < 1e-4


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("fc", lambda values: np.roll(values, len(values), 1)),  # the hidden row before the embedding
        ("pre_fc_norm_hidden", np.zeros_like),
        ("norm", np.zeros_like),
        ("layers.0.self_attn.k_norm", np.zeros_like),
    ],
)
def test_a_mistake_in_an_mtp_head_shows(name, spoil, tmp_path):
    model = with_keen_head("qwen3_5_text")
    reference = mtp_in_transformers(model.save(tmp_path / "right"), model.tensors)
    model.tensors[f"mtp.{name}.weight"] = spoil(model.tensors[f"mtp.{name}.weight"])
    assert error(guesses(model.save(tmp_path / "wrong"), mtp=True)[:3], reference) > 5 * TOLERANCE


@pytest.mark.parametrize(("family", "config"), GEMMAS.values(), ids=GEMMAS)
def test_an_assistant(family, config, tmp_path):
    model = tiny_model(family, **config)
    assistant = tiny_assistant(model)
    folder, assistant_folder = model.save(tmp_path / "model"), assistant.save(tmp_path / "assistant")
    seen = guesses(folder, draft_model=draft_model(assistant_folder))
    assert error(seen, assistant_in_transformers(folder, assistant_folder)) < TOLERANCE
    files = model.save_gguf(tmp_path / "model.gguf"), assistant.save_gguf(tmp_path / "assistant.gguf")
    others = guesses(files[0], draft_model=draft_model(files[1]))
    assert distance(*(np.array([each.logits for each in run]) for run in (others, seen))) < TOLERANCE


def test_an_assistant_that_scores_only_some_tokens_gives_those_the_same_logits(tmp_path):
    from safetensors.numpy import save_file

    model, rng = tiny_model("gemma4_text"), np.random.default_rng(0)
    assistant = tiny_assistant(model, use_ordered_embeddings=True, num_centroids=48, centroid_intermediate_top_k=4)
    folder, assistant_folder = model.save(tmp_path / "model"), assistant.save(tmp_path / "assistant")
    masking = {"centroids.weight": rng.standard_normal((48, 32), np.float32), "token_ordering": rng.permutation(384)}
    tensors = {name: values.astype(np.float32) for name, values in assistant.tensors.items()}
    tensors |= {"masked_embedding." + name: values for name, values in masking.items()}
    save_file(tensors, assistant_folder / "model.safetensors", metadata={"format": "pt"})
    reference = assistant_in_transformers(folder, assistant_folder)
    for guess in guesses(folder, draft_model=draft_model(assistant_folder))[:3]:
        expected = reference(guess)
        scored = expected > expected.min()
        assert scored.sum() == 32 and distance(guess.logits[scored], expected[scored]) < TOLERANCE


@pytest.mark.parametrize(
    "mistake",
    [
        {"rope_parameters": {**ROPES, FULL: {**ROPES[FULL], "partial_rotary_factor": 0.5}}},
        {"rope_parameters": {**ROPES, SLIDING: {"rope_theta": 1000.0}}},
        {"hidden_activation": "silu"},
    ],
)
def test_a_mistake_in_an_assistant_shows(mistake, tmp_path):
    model = tiny_model("gemma4_text")
    folder, assistant = model.save(tmp_path / "model"), tiny_assistant(model)
    reference = assistant_in_transformers(folder, assistant.save(tmp_path / "right"))
    assistant.config["text_config"] |= mistake
    seen = guesses(folder, draft_model=draft_model(assistant.save(tmp_path / "wrong")))
    assert error(seen[:3], reference) > 5 * TOLERANCE


@pytest.mark.peer
@pytest.mark.parametrize("family", QWENS)
def test_an_mtp_head_against_llama_cpp(family, tmp_path):
    model = with_keen_head(family)
    file, apart = model.save_gguf(tmp_path / "model.gguf"), head_alone(model, tmp_path / "mtp-model.gguf")
    assert error(guesses(file, mtp=True), head_in_llama_cpp(file, file)) < TOLERANCE
    assert error(guesses(file, draft_model=draft_model(apart)), head_in_llama_cpp(file, apart)) < TOLERANCE


@pytest.mark.peer
@pytest.mark.parametrize(("family", "config"), GEMMAS.values(), ids=GEMMAS)
def test_an_assistant_against_llama_cpp(family, config, tmp_path):
    model = tiny_model(family, **config)
    file, assistant = model.save_gguf(tmp_path / "model.gguf"), tiny_assistant(model).save_gguf(tmp_path / "a.gguf")
    reference = head_in_llama_cpp(file, assistant, shares_cache=True)
    assert error(guesses(file, draft_model=draft_model(assistant)), reference) < TOLERANCE
