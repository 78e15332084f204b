"""Which blocks are held, which are retained, and which go back to the system."""

import gc
import weakref

import pytest

from relume.types.statuses import GenerationStatus as Status
from tests.support.fake_engine import FULL, STATE, FakeModel, add, fake_engine, finish, generate, window


def cached(engine, prompt, **fields):
    return generate(engine, prompt, max_new_tokens=1, **fields).stats.cached_tokens


@pytest.fixture
def small_host(monkeypatch):
    """Of 48 of the fake's blocks. A cache with no set size retains an eighth of that."""
    monkeypatch.setattr("relume.engine.cache.allowance.total_memory", lambda: 48 * 2**20)
    monkeypatch.setattr("relume.engine.cache.allowance.available_memory", lambda: None)
    monkeypatch.setattr("relume.engine.cache.allowance.Allowance._open", set())


def test_the_least_recently_used_tail_is_evicted_first():
    engine = fake_engine(num_kv_blocks=5, block_size=2, enable_prefix_caching=True)
    for prompt in ([1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4, 0], [9, 9]):
        cached(engine, prompt)
    assert [cached(engine, prompt) for prompt in ([5, 6, 7, 8], [1, 2, 3, 4, 0])] == [2, 4]


def test_a_large_cache_stops_touching_new_blocks(small_host):
    model = FakeModel()
    engine, most = fake_engine(model, num_kv_blocks=0, block_size=2, enable_prefix_caching=True), []
    model.before_pass = lambda: most.append(model.resident_blocks()[0])
    for first in range(100):
        cached(engine, [first % 10, first // 10, 2, 3])
    assert max(most) == 6 and (model.caches[0][8:] == -1).all()


def test_a_sequence_longer_than_the_cap_is_retained_whole(small_host):
    engine = fake_engine(num_kv_blocks=0, block_size=2, enable_prefix_caching=True)
    assert [cached(engine, [1, 2] * 20) for _ in range(2)] == [0, 39]


def test_only_requests_with_the_same_salt_share_a_prefix():
    engine = fake_engine(enable_prefix_caching=True)
    assert [cached(engine, [1] * 9, cache_salt=salt) for salt in ("", "a", "b", "a", "")] == [0, 0, 0, 8, 8]


@pytest.mark.parametrize("caching", [False, True])
def test_a_window_holds_only_what_it_sees_and_the_chunk_being_computed(caching):
    model = FakeModel(context=20_100, groups=(window(24),))
    engine = fake_engine(model, num_kv_blocks=1000, block_size=32, enable_prefix_caching=caching)
    request, held = add(engine, [1, 2] * 10_000, max_new_tokens=100), []
    while not request.done:
        engine.step()
        held.append(round(engine.metrics().cache_usage * 10))
    assert request.status == Status.FINISHED
    assert max(held) == 256 // 32 + 1 and max(held[-90:]) == 2
    assert 0 < model.resident_blocks()[0] <= 2 * 128 if caching else model.resident_blocks() == [0]


def test_a_prompt_may_be_longer_than_the_cache_if_all_layers_have_a_window():
    prompt, groups = [1, 2, 4] * 60, (window(5),)
    small = fake_engine(FakeModel(groups=groups), num_kv_blocks=4, max_num_batched_tokens=8)
    assert generate(small, prompt).results() == generate(fake_engine(FakeModel(groups=groups)), prompt).results()


def test_an_idle_engine_gives_back_all_that_the_prefix_cache_does_not_keep():
    model = FakeModel(groups=(STATE, FULL))
    engine = fake_engine(model, enable_prefix_caching=True, num_linear_attention_blocks=50)
    generate(engine, [1] * 9, num_beams=4, max_new_tokens=3)
    pools = engine._cache.budget.pools
    kept = [sum(block in pool.index for block in range(pool.capacity)) for pool in pools]
    assert model.resident_blocks() == kept and all(kept)


def test_closing_frees_the_blocks_without_the_garbage_collector():
    model = FakeModel(groups=(STATE, FULL))
    engine = fake_engine(model, enable_prefix_caching=True)
    generate(engine, [1] * 9)
    storages = [weakref.ref(model.caches.pop()) for _ in model.cache_groups]
    gc.disable()
    try:
        engine.close()
        assert [storage() is None for storage in storages] == [True, True]
    finally:
        gc.enable()


def test_what_one_group_gives_back_another_can_use(monkeypatch):
    monkeypatch.setattr("relume.engine.cache.sizing.GIB", 2**20)
    model = FakeModel(groups=(STATE, FULL))
    engine = fake_engine(model, num_kv_blocks=0, cache_size=24, enable_prefix_caching=True)
    requests = [add(engine, [first], max_new_tokens=3) for first in range(6)]  # six states and six blocks
    assert finish(engine) == 3 and model.resident_blocks() == [6, 6]
    requests.append(generate(engine, [9] * 84, max_new_tokens=1))  # one state and 21 blocks
    assert {request.status for request in requests} == {Status.FINISHED}
    assert model.resident_blocks() == [1, 21]
    assert "24 MiB" in generate(engine, [9] * 85).reason


def test_a_sequence_updates_its_state_in_place():
    model = FakeModel(groups=(STATE,))
    engine, most = fake_engine(model, num_linear_attention_blocks=9), []
    model.before_pass = lambda: most.append(model.resident_blocks()[0])
    generate(engine, [1] * 9, max_new_tokens=30)
    assert max(most) == 1


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("groups", [(STATE, FULL), (window(6), FULL)], ids=["state", "window"])
def test_preempted_beams_share_their_prompt_again(groups, caching):
    engine = fake_engine(FakeModel(groups=groups), num_kv_blocks=20, enable_prefix_caching=caching)
    add(engine, [3] * 10, max_new_tokens=60)
    beams = add(engine, [1, 2] * 20, num_beams=3, max_new_tokens=12)  # 10 blocks of prompt, which fit only once
    finish(engine)
    assert beams.stats.preemptions and beams.status == Status.FINISHED
