import itertools

import pytest

from relume.types.statuses import GenerationFinishReason as Reason
from relume.types.statuses import GenerationStatus as Status
from tests.support.fake_engine import FakeModel, add, fake_engine, finish, generate

PROMPT = [1, 2, 4, 5, 6, 7, 8, 9, 10, 11]


def test_split_fuse_serves_decoding_first_and_fills_the_budget_with_a_prompt():
    model = FakeModel()
    engine = fake_engine(model, max_num_batched_tokens=4)
    add(engine, [1, 2], max_new_tokens=3)
    add(engine, PROMPT[:7], max_new_tokens=1)
    finish(engine)
    assert model.batches == [[0, 1, 0, 1], [2, 2, 3, 4], [3, 5, 6]]


def test_without_split_fuse_prompts_go_first_whole_or_alone():
    model = FakeModel()
    engine = fake_engine(model, max_num_batched_tokens=5, dynamic_split_fuse=False, max_num_seqs=3)
    for length in (2, 2, 7, 1):
        add(engine, PROMPT[:length], max_new_tokens=2)
    finish(engine)
    assert model.batches == [[0, 1, 0, 1], [0, 1, 2, 3, 4], [5, 6], [2, 2, 7], [0], [1]]


@pytest.mark.parametrize("split_fuse", [True, False])
def test_the_newest_request_is_preempted(split_fuse):
    engine = fake_engine(num_kv_blocks=6, dynamic_split_fuse=split_fuse)
    older, newer = (add(engine, PROMPT[start : start + 4], max_new_tokens=16) for start in (0, 1))
    finish(engine)
    assert (older.stats.preemptions, newer.stats.preemptions) == (0, 1)
    assert older.status == newer.status == Status.FINISHED


def test_preempted_beams_share_their_prompt_again():
    engine = fake_engine(num_kv_blocks=20)
    add(engine, PROMPT, max_new_tokens=60)
    beams = add(engine, PROMPT * 4, num_beams=3, max_new_tokens=12)  # 10 blocks of prompt, which fit only once
    finish(engine)
    assert beams.stats.preemptions and beams.status == Status.FINISHED


@pytest.mark.parametrize("split_fuse", [True, False])
def test_a_request_that_cannot_fit_takes_no_other_along(split_fuse):
    engine = fake_engine(num_kv_blocks=3, dynamic_split_fuse=split_fuse)
    grows, huge, small = add(engine, PROMPT, max_new_tokens=50), add(engine, PROMPT * 2), add(engine, [1])
    finish(engine)
    assert [request.status for request in (grows, huge, small)] == [Status.IGNORED, Status.IGNORED, Status.FINISHED]
    assert [len(request.results()[0].generated_ids) for request in (grows, huge, small)] == [3, 0, 8]
    assert grows.results()[0].finish_reason == Reason.NONE
    assert "3 blocks of 4 tokens" in grows.reason


def test_a_later_turn_computes_only_its_new_tokens():
    engine, history = fake_engine(enable_prefix_caching=True), []
    for turn in range(10):
        request = generate(engine, history + PROMPT[turn:], max_new_tokens=5)
        assert request.stats.cached_tokens == max(0, len(history) - 1)  # an answer's last token was never an input
        assert request.stats.computed_tokens == bool(turn) + len(PROMPT[turn:]) + 4
        history += PROMPT[turn:] + request.results()[0].generated_ids


@pytest.mark.parametrize(("caching", "cached"), [(True, [0, 20, 20]), (False, [0, 0, 0])])
def test_requests_that_arrive_together_compute_their_prefix_once(caching, cached):
    engine = fake_engine(enable_prefix_caching=caching)
    requests = [add(engine, [*PROMPT, *PROMPT, last]) for last in range(3)]
    finish(engine)
    assert [request.stats.cached_tokens for request in requests] == cached


def test_a_hit_leaves_one_token_to_compute_and_echo_all_of_them():
    engine = fake_engine(enable_prefix_caching=True)
    cached = [generate(engine, PROMPT[:8], echo=echo).stats.cached_tokens for echo in (False, False, True)]
    assert cached == [0, 7, 0]


def test_the_same_block_after_another_prefix_is_no_hit():
    engine = fake_engine(enable_prefix_caching=True)
    generate(engine, [1, 1, 1, 1, *PROMPT])
    generate(engine, [2, 2, 2, 2, *PROMPT[:4]], max_new_tokens=1)
    assert generate(engine, [2, 2, 2, 2, *PROMPT]).stats.cached_tokens == 8


def test_beams_are_preempted_when_only_some_have_had_their_turn():
    fields = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 12}
    expected, preemptions = generate(fake_engine(), PROMPT, **fields).results(), 0
    for blocks, budget in itertools.product(range(9, 16), (2, 3, 4)):
        engine = fake_engine(num_kv_blocks=blocks + 4, max_num_batched_tokens=budget)
        add(engine, [1], max_new_tokens=48)
        beams = add(engine, PROMPT, **fields)
        finish(engine)
        assert beams.results() == expected
        preemptions += beams.stats.preemptions
    assert preemptions > 10
