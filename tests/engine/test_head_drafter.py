"""A draft head changes no answer, reads nothing unwritten, and drafts only while that pays."""

from functools import cache

import numpy as np
import pytest

from relume import GenerationStatus, SchedulerConfig, draft_model
from tests.engine.test_exactness import CASES, COMMON, run_together
from tests.engine.test_pictures import outputs
from tests.support.accelerators import DEVICE
from tests.support.draft_heads import head_costs, poison, tiny_assistant, watching_guesses, with_right_head
from tests.support.fake_engine import add, finish, free_drafts, generate
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import tiny_vlm
from tests.support.vlm_reference import load_core

PROMPT = list(range(10, 30))
FAMILIES = ["qwen3_5_text", "gemma4_text"]


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return cache(lambda family: with_right_head(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def alone(right):
    def answers(family, **properties):
        engine = engine_for(right(family)[0], properties)
        return [generate(engine, prompt, **COMMON, **fields).results() for prompt, fields in CASES]

    return cache(answers)


def engine_for(folder, properties, **scheduling):
    sizes = {"block_size": 16, "num_kv_blocks": 96, "num_linear_attention_blocks": 64}
    config = SchedulerConfig(**sizes | scheduling)
    engine = load_core(folder, **{"device": "CPU", "scheduler_config": config, **properties}).engine
    poison(engine)
    return engine


SCHEDULES = [
    ({}, {"enable_prefix_caching": True}),
    ({}, {"max_num_batched_tokens": 29, "block_size": 5, "num_kv_blocks": 256}),
    ({}, {"num_kv_blocks": 24, "enable_prefix_caching": True}),
    ({}, {"num_kv_blocks": 22, "dynamic_split_fuse": False}),
    ({}, {"num_linear_attention_blocks": 20, "enable_prefix_caching": True}),
    ({"graph_cache_capacity": 0, "threads": 2}, {}),
]


@pytest.mark.parametrize(
    ("family", "properties", "scheduling"),
    [*((family, *each) for family in FAMILIES for each in SCHEDULES), ("qwen3_5_moe_text", *SCHEDULES[2])],
    ids=str,
)
def test_the_same_bits_under_any_schedule(right, alone, family, properties, scheduling):
    folder, drafting = right(family)
    with head_costs():
        engine = engine_for(folder, drafting | properties, **scheduling)
    with watching_guesses() as seen:
        all_stats = [stats for _ in range(1 + engine.uses_boundaries) for stats in run_together(engine, alone(family))]
    assert 0 < sum(stats.accepted_tokens for stats in all_stats) < sum(stats.drafted_tokens for stats in all_stats)
    assert any(stats.preemptions for stats in all_stats) or scheduling.get("num_kv_blocks", 99) > 24
    # A guess depends on nothing but the tokens, so no schedule may change its bits either.
    with head_costs():
        engine = engine_for(folder, drafting)
    assert all(np.isfinite(each.logits).all() for each in seen)
    for guess in [each for each in seen if not each.drafts][::25]:
        with watching_guesses() as fresh:
            only = {"logit_bias": {guess.tokens[-1]: 1e6}, "max_new_tokens": 3}
            generate(engine, guess.tokens[:-1], **only)
        assert np.array_equal(fresh[0].logits, guess.logits)


def test_the_same_bits_beside_prompt_lookup_and_in_bytes(right, alone):
    folder, drafting = right("qwen3_5_text")
    with head_costs(head_pass=0.3), free_drafts():
        engine = engine_for(folder, drafting | {"prompt_lookup": True, "kv_cache_type": "u8"})
    with watching_guesses() as seen:
        all_stats = run_together(engine, alone("qwen3_5_text", kv_cache_type="u8"))
    assert 0 < len(seen) < sum(stats.drafted_tokens for stats in all_stats)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma4_unified"])
def test_the_same_bits_with_pictures(family, tmp_path):
    model = tiny_vlm(family)
    folder, drafting = model.save(tmp_path / "model"), {"mtp": True}
    if family != "qwen3_5":
        drafting = {"draft_model": draft_model(tiny_assistant(model.text).save(tmp_path / "assistant"))}
    expected = outputs(load_core(folder, device="CPU"), together=False)
    config = SchedulerConfig(max_num_batched_tokens=23, enable_prefix_caching=True)
    with head_costs():
        core = load_core(folder, device="CPU", scheduler_config=config, **drafting)
    with watching_guesses() as seen:
        assert outputs(core, together=True) == outputs(core, together=True) == expected
    assert seen and all(np.isfinite(each.logits).all() for each in seen)


@pytest.mark.parametrize("device", dict.fromkeys(["CPU", "TORCH:CPU", DEVICE]))
@pytest.mark.parametrize("fields", [{}, {"do_sample": True, "top_k": 20, "top_p": 0.95}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_right_head_saves_steps(right, family, fields, device):
    folder, drafting = right(family)
    expected = generate(engine_for(folder, {"device": device}), PROMPT, max_new_tokens=60, **fields)
    engine = engine_for(folder, drafting | {"device": device})
    request = generate(engine, PROMPT, max_new_tokens=60, **fields)
    assert request.results()[0].generated_ids == expected.results()[0].generated_ids
    assert engine.totals.steps < 45


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_at_its_own_costs_a_random_head_seldom_runs(family, tmp_path):
    engine = engine_for(tiny_model(family).save(tmp_path), {"mtp": True})
    with watching_guesses() as seen:
        stats = generate(engine, PROMPT, max_new_tokens=200, ignore_eos=True).stats
    assert stats.generated_tokens == 200 and 0 < len(seen) < 20 and stats.drafted_tokens < 8


def test_a_useless_head_is_soon_left_alone_and_a_mended_one_taken_up_again(right):
    folder, drafting = right("qwen3_5_text")
    text = PROMPT + generate(engine_for(folder, {}), PROMPT, max_new_tokens=400).results()[0].generated_ids
    with head_costs(row=0.35, head_pass=0.2):
        engine = engine_for(folder, drafting)
    with watching_guesses(lambda place: (text[place] + (place < 300)) % 384) as seen:
        stats = generate(engine, PROMPT, max_new_tokens=400).stats
    places = np.array([len(each.tokens) for each in seen])
    assert (places < 40).sum() < 8 and ((places >= 40) & (places < 300)).sum() <= 13
    assert stats.accepted_tokens > 60 and stats.drafted_tokens - stats.accepted_tokens < 8
    assert max(len(each.drafts) for each in seen) == 4


@pytest.mark.parametrize(("hit_rate", "most"), [(0, 1.03), (0.3, 1.03), (0.55, 1.03), (0.7, 0.95), (0.9, 0.8)])
def test_no_hit_rate_loses_time_by_the_costs_that_the_drafter_assumes(right, hit_rate, most):
    """Drafting one token in every step would take 1.55 times as long at worst, and break even at 0.55."""
    folder, drafting = right("qwen3_5_text")
    text = PROMPT + generate(engine_for(folder, {}), PROMPT, max_new_tokens=600).results()[0].generated_ids
    wrong = np.random.default_rng(0).random(len(text)) >= hit_rate
    with head_costs(row=0.35, head_pass=0.2):
        engine = engine_for(folder, drafting)
    with watching_guesses(lambda place: int(text[place] + wrong[place]) % 384) as seen:
        stats = generate(engine, PROMPT, max_new_tokens=600).stats
    assert (engine.totals.steps + 0.35 * stats.drafted_tokens + 0.2 * len(seen)) / 600 < most


def test_a_new_request_starts_from_what_the_last_has_learnt(tmp_path):
    with head_costs(row=0.35, head_pass=0.2):
        engine = engine_for(tiny_model("qwen3_5_text").save(tmp_path), {"mtp": True})
    passes = []
    for prompt in (PROMPT, PROMPT[::-1]):
        with watching_guesses(lambda place: 0) as seen:
            generate(engine, prompt, max_new_tokens=20)
        passes.append(len(seen))
    assert passes[0] >= 3 and passes[1] <= 1


def test_a_full_batch_runs_no_head_and_what_is_left_of_it_drafts(right):
    engine = engine_for(*right("qwen3_5_text"))
    requests = [add(engine, [token, 7], max_new_tokens=10 if token else 40) for token in range(12)]
    with watching_guesses() as seen:
        for _ in range(10):
            engine.step()
        assert not seen
        finish(engine)
    assert requests[0].stats.accepted_tokens > 10


def test_a_head_that_gives_no_numbers_does_no_harm(tmp_path):
    model = tiny_model("qwen3_5_text")
    model.tensors["mtp.norm.weight"] *= np.nan
    folder = model.save(tmp_path)
    requests = [generate(engine_for(folder, {"mtp": mtp}), PROMPT, logprobs=1) for mtp in (True, False)]
    assert requests[0].status == GenerationStatus.FINISHED and requests[0].results() == requests[1].results()


def test_the_config_bounds_the_drafts(right):
    with head_costs():
        engine = engine_for(*right("qwen3_5_text"))
    for fields, most in (({"num_assistant_tokens": 2}, 2), ({"assistant_confidence_threshold": 0.99}, 1), ({}, 5)):
        with watching_guesses() as seen:
            generate(engine, PROMPT, max_new_tokens=20, **fields)
        assert max(len(each.drafts) + 1 for each in seen) == most
