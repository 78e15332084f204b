"""Streams get a token every step, a short request starts within a few steps, and long ones still finish."""

import pytest

from relume.engine import mask_pace
from relume.engine.jobs.job import Job
from relume.types.statuses import GenerationStatus as Status
from tests.support.fake_engine import STATE, FakeModel, add, fake_engine, fake_pictures, finish, generate

BUDGET = 16
LONG = [1, 2, 4, 5, 6] * 160
SAMPLES = {"do_sample": True, "num_return_sequences": BUDGET // 2, "max_new_tokens": 100}


def engine_of(model=None, **scheduling):
    settings = {"max_num_batched_tokens": BUDGET, "num_kv_blocks": 4096, **scheduling}
    return fake_engine(model or FakeModel(context=4096, groups=(STATE,)), **settings)


def steps_to_start(engine, request, most=200):
    for steps in range(most):
        if request.stats.generated_tokens:
            return steps
        engine.step()
    raise AssertionError("it never started")


CROWDS = {
    "a long prompt": lambda engine: [add(engine, LONG)],
    "many long prompts": lambda engine: [add(engine, LONG[start:]) for start in range(5)],
    "many samples": lambda engine: [add(engine, [start], caller="one", **SAMPLES) for start in range(2)],
    "many prompts of one call": lambda engine: [add(engine, [1], caller="one", max_new_tokens=40) for _ in range(60)],
    "many prompts of middle length": lambda engine: [add(engine, LONG[:12], max_new_tokens=1) for _ in range(200)],
}


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize("head_start", [0, 1, 7])
def test_a_short_request_starts_at_once_and_then_never_waits(crowd, head_start):
    engine = engine_of()
    others = CROWDS[crowd](engine)
    for _ in range(head_start):
        engine.step()
    short = add(engine, [7, 8], max_new_tokens=10)
    assert steps_to_start(engine, short) <= 2
    for _ in range(9):
        engine.step()
    assert short.done and not all(other.done for other in others)
    finish(engine)
    assert {other.status for other in others} == {Status.FINISHED}


@pytest.mark.parametrize("crowd", CROWDS)
def test_streams_get_a_token_every_step_whatever_arrives(crowd):
    engine = engine_of()
    streams = [add(engine, [start], max_new_tokens=100) for start in range(BUDGET // 2)]
    engine.step()
    CROWDS[crowd](engine)
    for steps in range(2, 30):
        engine.step()
        assert {stream.stats.generated_tokens for stream in streams} == {steps}


def test_all_prompts_of_a_short_call_start_beside_many_samples():
    engine = engine_of()
    CROWDS["many samples"](engine)
    engine.step()
    prompts = [add(engine, [7, start], caller="other") for start in range(3)]
    assert steps_to_start(engine, prompts[-1]) == 1


def test_a_long_prompt_starts_beside_many_samples():
    engine = engine_of()
    samples = CROWDS["many samples"](engine)
    engine.step()
    assert steps_to_start(engine, add(engine, LONG[:80])) == 80 // (BUDGET // 2)
    assert not samples[0].done


def test_a_turn_is_short_if_the_prefix_cache_has_its_chat():
    engine = engine_of(FakeModel(context=4096), enable_prefix_caching=True)
    generate(engine, [9, *LONG[:400]])
    add(engine, LONG[:500])
    engine.step()
    assert steps_to_start(engine, add(engine, [9, *LONG[:400], 7, 8])) == 1


def test_a_request_waits_for_the_prefix_that_another_is_computing_and_no_longer():
    engine = engine_of(FakeModel(context=4096), enable_prefix_caching=True)
    add(engine, LONG)
    sharer = add(engine, [*LONG[:160], 7, 8])
    assert steps_to_start(engine, sharer) <= 160 // BUDGET + 2
    assert sharer.stats.computed_tokens <= BUDGET


def test_prompts_of_like_length_are_not_slowed_by_each_other():
    engine = engine_of()
    first, *_ = [add(engine, LONG[: 160 - shorter]) for shorter in range(4)]
    assert steps_to_start(engine, first) == 160 // BUDGET


@pytest.mark.parametrize("blocks", [4096, 54])
def test_long_prompts_finish_under_an_endless_stream_of_short_ones(blocks):
    """With 54 blocks, a long one fits only when few others run."""
    engine = engine_of(FakeModel(context=4096), num_kv_blocks=blocks)
    add(engine, [7, 8], max_new_tokens=20)
    longs = [add(engine, LONG[start : start + 200], max_new_tokens=2) for start in range(2)]
    for _ in range(600):
        add(engine, [7, 8, 9], max_new_tokens=6)
        engine.step()
        if all(each.done for each in longs):
            break
    assert [each.status for each in longs] == [Status.FINISHED] * 2


def test_a_short_request_passes_one_that_waits_for_an_older_one_s_blocks():
    engine = engine_of(FakeModel(context=4096), num_kv_blocks=60)
    add(engine, LONG[:100], max_new_tokens=100)
    blocked = add(engine, LONG[:200])
    for _ in range(10):
        engine.step()
    assert steps_to_start(engine, add(engine, [7, 8])) == 1 and not blocked.stats.computed_tokens


def test_short_requests_pass_one_that_was_preempted_for_an_older_one():
    engine = engine_of(FakeModel(context=4096), num_kv_blocks=60, enable_prefix_caching=True)
    older, preempted = add(engine, LONG[:40], max_new_tokens=150), add(engine, LONG[1:161], max_new_tokens=70)
    while not preempted.stats.preemptions:
        engine.step()
    for _ in range(5):
        engine.step()
        assert steps_to_start(engine, add(engine, [7, 8])) <= 2
    assert not older.done
    finish(engine)
    assert preempted.status == Status.FINISHED


@pytest.fixture
def mask_seconds(monkeypatch):
    """What each request's grammar takes for a token. The model takes no time, so masks get 10 ms a step."""
    seconds = {}
    monkeypatch.setattr(mask_pace, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(Job, "mask_seconds", property(lambda job: seconds.get(job.request, 0.0)))
    return seconds


@pytest.mark.parametrize(
    ("callers", "samples", "seconds", "tokens"),
    [(1, 1, 0.001, 40), (1, 1, 0.025, 16), (1, 8, 0.02, 20), (4, 1, 0.02, 20)],
)
def test_slow_grammars_share_a_part_of_each_step(mask_seconds, callers, samples, seconds, tokens):
    engine = engine_of()
    slow = [add(engine, [1], **SAMPLES | {"num_return_sequences": samples}) for _ in range(callers)]
    stream = add(engine, [7, 8], max_new_tokens=100)
    engine.step()
    mask_seconds.update(dict.fromkeys(slow, seconds))
    for _ in range(40):
        engine.step()
    assert stream.stats.generated_tokens == 41
    assert 0 <= sum(each.stats.generated_tokens - samples for each in slow) - tokens <= callers  # one may be ahead


@pytest.mark.parametrize("callers", [1, 3])
def test_slow_grammars_do_not_hold_back_for_their_like(mask_seconds, callers):
    engine = engine_of()
    mask_seconds.update({add(engine, [1], max_new_tokens=10): 0.025 for _ in range(callers)})
    assert finish(engine) == 10


def test_a_slow_grammar_goes_on_while_the_others_wait_for_blocks(mask_seconds):
    engine = engine_of(FakeModel(context=4096), num_kv_blocks=12)
    slow, other = add(engine, [1], max_new_tokens=40), add(engine, [7, 8], max_new_tokens=45)
    mask_seconds[slow] = 0.1
    finish(engine)
    assert other.stats.preemptions and slow.status == other.status == Status.FINISHED


def test_one_picture_does_not_wait_for_many():
    engine = engine_of()
    add(engine, [10] * 81, pictures=fake_pictures(*((4 * tile, (2, 2), tile) for tile in range(20)), mutual=False))
    engine.step()
    assert steps_to_start(engine, add(engine, [10] * 5, pictures=fake_pictures((0, (2, 2), 99), mutual=False))) <= 3
