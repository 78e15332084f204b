"""Requests with pictures in the one engine: the same bits whatever the schedule, and the tower run sparingly."""

from functools import cache

import pytest

import relume
from relume import GenerationStatus, SchedulerConfig
from relume.engine import tile_encoder
from tests.support.fake_engine import finish
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import ask, load_core, question, reply, start

A, B, C = picture(50, 30, 1), picture(50, 30, 2), picture(20, 70, 3)
OPENING = question("What is this?", A)
REQUESTS = [
    ([OPENING], {}),
    ([question("What is this?", B)], {}),  # the same ids, and another picture
    ([question("one two three, one two three, one two")], {}),
    ([OPENING, reply("A fox."), question("And these?", C, A)], {"do_sample": True, "rng_seed": 3}),
    ([question("Why?", B, B)], {"num_beams": 3, "num_return_sequences": 2}),
    ([OPENING], {"do_sample": True, "num_return_sequences": 2}),
]


def outputs(core, together):
    requests = []
    for chat, fields in REQUESTS:
        requests.append(start(core, chat, max_new_tokens=24, logprobs=2, **fields)[1])
        if not together:
            finish(core.engine)
    finish(core.engine)
    assert {request.status for request in requests} == {GenerationStatus.FINISHED}
    return [request.results() for request in requests]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda family: tiny_vlm(family).save(tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module", params=["idefics3", "qwen2_5_vl", "gemma3", "qwen3_5"])
def alone(request, folders):
    """A model, and its answers to one request at a time with no prefix cache."""
    folder = folders(request.param)
    expected = outputs(load_core(folder, device="CPU", scheduler_config=SchedulerConfig()), together=False)
    assert expected[0] != expected[1]
    return folder, expected


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("split_fuse", [False, True])
@pytest.mark.parametrize("budget", [5, 23, 512])
def test_any_batch_and_chunking(alone, budget, split_fuse, caching):
    config = SchedulerConfig(
        max_num_batched_tokens=budget,
        dynamic_split_fuse=split_fuse,
        enable_prefix_caching=caching,
        max_num_seqs=4,
        block_size=16,
    )
    core = load_core(alone[0], device="CPU", scheduler_config=config)
    assert outputs(core, together=True) == alone[1]
    assert outputs(core, together=True) == alone[1]
    assert bool(core.engine.totals.cached_tokens) == caching


@pytest.mark.parametrize("caching", [False, True])
def test_preemption(alone, caching):
    core = load_core(alone[0], device="CPU")
    longest = max(len(start(core, chat)[0].tokens) for chat, _ in REQUESTS)
    preemptions = 0
    for spare in range(7, 13):
        config = SchedulerConfig(num_kv_blocks=longest // 16 + spare, block_size=16, enable_prefix_caching=caching)
        core = load_core(alone[0], device="CPU", scheduler_config=config)
        assert outputs(core, together=True) == alone[1]
        preemptions += core.engine.totals.preemptions
    assert preemptions


@pytest.mark.parametrize("way", ["threads", "no graphs", "one graph", "lookup", "own draft", "text draft"])
def test_threads_graphs_and_speculation(alone, way, tmp_path):
    properties = {
        "threads": {"threads": 3},
        "no graphs": {"graph_cache_capacity": 0},
        "one graph": {"graph_cache_capacity": 1},
        "lookup": {"prompt_lookup": True},
        "own draft": {"draft_model": relume.draft_model(alone[0])},
        "text draft": {"draft_model": relume.draft_model(tiny_model(seed=5).save(tmp_path))},
    }[way]
    core = load_core(alone[0], device="CPU", **properties)
    assert outputs(core, together=True) == alone[1]
    if "draft" in way:
        assert ask(core, [OPENING])[1].stats.drafted_tokens


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen4_moe", "gemma4", "gemma4_26b", "gemma4_unified"])
def test_pictures_that_reach_past_the_embedding_or_see_ahead_in_some_layers(family, folders):
    expected = outputs(load_core(folders(family), device="CPU", scheduler_config=SchedulerConfig()), together=False)
    assert expected[0] != expected[1]
    for budget, properties in (7, {}), (100, {"threads": 2, "prompt_lookup": True}):
        config = SchedulerConfig(max_num_batched_tokens=budget, enable_prefix_caching=True, block_size=16)
        core = load_core(folders(family), device="CPU", scheduler_config=config, **properties)
        assert outputs(core, together=True) == outputs(core, together=True) == expected
        assert core.engine.totals.cached_tokens


@pytest.mark.parametrize("replay", [19, 5])  # a picture has 16 tokens
def test_a_replay_never_ends_among_tokens_that_see_each_other(folders, monkeypatch, replay):
    expected = outputs(load_core(folders("gemma3"), device="CPU"), together=True)
    monkeypatch.setattr("relume.engine.runner.REPLAY_TOKENS", replay)
    assert outputs(load_core(folders("gemma3"), device="CPU"), together=True) == expected


def test_echo_scores_a_prompt_with_pictures_where_that_has_a_meaning(folders):
    prompt, request = ask(load_core(folders("qwen2_5_vl")), [OPENING], echo=True)
    assert request.results()[0].generated_ids[:-6] == prompt.tokens
    with pytest.raises(relume.ConfigError, match="echo"):
        ask(load_core(folders("gemma3")), [OPENING], echo=True)


def test_a_step_encodes_one_tile_while_others_go_on_and_a_cancel_ends_it(folders):
    core = load_core(folders("idefics3"))
    requests = [start(core, chat)[1] for chat in ([OPENING], [question("Hm?", B)], [question("Hello")])]
    for steps, tiles in enumerate([[1, 0, 0], [1, 1, 0], [2, 1, 0]], 1):  # the callers take turns
        core.engine.step()
        assert [each.stats.encoded_tiles for each in requests] == tiles
        assert requests[2].stats.generated_tokens == steps
    requests[0].cancel()
    finish(core.engine)
    assert [each.stats.encoded_tiles for each in requests] == [2, 7, 0]


def test_the_tower_runs_once_for_a_picture(folders):
    core = load_core(folders("idefics3"), scheduler_config=SchedulerConfig())
    chats = [[OPENING], [question("Other words"), reply("Yes"), question("Hm?", A.copy())], [question("Hm?", B, B)]]
    assert [ask(core, chat)[1].stats.encoded_tiles for chat in chats] == [7, 0, 7]
    assert core.engine.metrics().graph_captures == 3  # text, text with pictures, and the tile


def test_the_cache_of_tiles_is_bounded_and_a_cached_prefix_needs_none(folders, monkeypatch):
    monkeypatch.setattr(tile_encoder, "CACHE_BYTES", 2 * 16 * 64 * 4)  # two tiles
    core = load_core(folders("gemma3"), scheduler_config=SchedulerConfig())
    assert [ask(core, [question("Hm?", each)])[1].stats.encoded_tiles for each in (A, B, A, C, A, B)] == [
        1,
        1,
        0,
        1,
        0,
        1,
    ]
    monkeypatch.setattr(tile_encoder, "CACHE_BYTES", 0)
    core = load_core(folders("gemma3"))
    assert [ask(core, [question(text, A)])[1].stats.encoded_tiles for text in ("Hm?", "Why?")] == [1, 0]


def test_a_large_tile_runs_without_a_graph_to_the_same_bits(folders, monkeypatch):
    expected = ask(load_core(folders("qwen2_5_vl"), device="CPU"), [OPENING], logprobs=1)[1].results()
    monkeypatch.setattr(tile_encoder, "GRAPH_PATCHES", 10)
    core = load_core(folders("qwen2_5_vl"), device="CPU")
    assert ask(core, [OPENING], logprobs=1)[1].results() == expected
    assert core.engine.metrics().graph_captures == 2


def test_the_graphs_of_tiles_are_bounded_by_their_bytes(folders, monkeypatch):
    monkeypatch.setattr("relume.engine.graph_cache.SIZED_BYTES", 1)
    core = load_core(folders("qwen2_5_vl"), device="CPU")
    for each in (A, C, B):
        ask(core, [question("Hm?", each)])
    metrics = core.engine.metrics()
    assert (metrics.graph_captures, metrics.graph_evictions) == (5, 2)  # the decoder's two stay


def test_a_failure_of_the_tower_ends_its_request_alone(folders, monkeypatch):
    core = load_core(folders("idefics3"))
    failing, other = (start(core, chat)[1] for chat in ([OPENING], [question("Hello")]))

    def fail(tile):
        raise MemoryError

    monkeypatch.setattr(core.engine.tile_encoder.tower, "inputs", fail)
    finish(core.engine)
    assert (failing.status, other.status) == (GenerationStatus.IGNORED, GenerationStatus.FINISHED)
    assert "MemoryError" in failing.reason
