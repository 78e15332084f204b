"""Whatever the arrivals, cancels and settings: every request ends with its own answer, and every block comes back."""

import math
from unittest.mock import patch

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from relume.types.statuses import GenerationStatus as Status
from tests.support.fake_engine import (
    FULL,
    STATE,
    VOCAB,
    FakeModel,
    add,
    fake_engine,
    fake_pictures,
    finish,
    generate,
    window,
)

MODES = [
    {},
    {"stop_token_ids": {3}, "repetition_penalty": 1.3},
    {"do_sample": True, "rng_seed": 5, "temperature": 0.7},
    {"do_sample": True, "num_return_sequences": 3, "stop_token_ids": {3}, "presence_penalty": 0.5},
    {"num_beams": 3, "num_return_sequences": 2, "stop_token_ids": {3}},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 4},
]
GROUPS = [
    (FULL,),
    (STATE, FULL),
    (window(3), FULL),
    (window(5),),
    (STATE,),
    (window(1), STATE, window(6), FULL),
]
# Where a prompt's tiles lie, as far as it is long enough for them, and which they are.
TILES = [[], [], [], [(1, (2, 2), 0)], [(1, (2, 2), 1)], [(1, (2, 2), 0), (6, (3, 1), 2)]]
PLACEHOLDER = 10
STEMS = [[1, 2, 4, 5, 6, 7, 11, 9, 1, 2, 4, 5, 0, 0], [1, 2, 4, 5, 6, 9, 9, 9, 9], [7]]

arrivals = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda stem, length, tail: stem[:length] + tail,
            st.sampled_from(STEMS),
            st.integers(1, 14),
            st.lists(st.integers(0, VOCAB - 1), max_size=4),
        ),
        "fields": st.builds(
            lambda mode, budget, echo: {**mode, "max_new_tokens": budget, "echo": echo == 0, "logprobs": 1},
            st.sampled_from(MODES),
            st.integers(1, 12),
            st.integers(0, 4),
        ),
        "tiles": st.sampled_from(TILES),
        "caller": st.sampled_from([None, None, "one", "other"]),
        "steps": st.sampled_from([0, 0, 0, 1, 2, 9]),  # before the next arrives
        "cancels": st.sampled_from([None] * 12 + [0, 1, 2, -1]),
    }
)
schedules = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([1, 2, 3, 4, 8]),
        "num_kv_blocks": st.sampled_from([1, 3, 5, 7, 10, 14, 20, 30, 60]),
        "num_linear_attention_blocks": st.sampled_from([0, 0, 1, 2, 3, 5, 9]),
        "cache_interval_multiplier": st.sampled_from([None, 1, 2]),
        "max_num_batched_tokens": st.sampled_from([1, 2, 5, 16, 256]),
        "max_num_seqs": st.sampled_from([1, 3, 8]),
        "dynamic_split_fuse": st.booleans(),
        "enable_prefix_caching": st.booleans(),
    }
)

# All groups then draw on one budget of that many MiB. A state takes 3, and any other block 1.
budgets = st.sampled_from([None, None, 8, 14, 25, 40, 90])
models = st.fixed_dictionaries(
    {
        "groups": st.sampled_from(GROUPS),
        "drafter": st.one_of(st.sampled_from(["none", "lookup"]), st.sampled_from(GROUPS)),
        "pictures": st.fixed_dictionaries({"mutual": st.booleans(), "grid_positions": st.booleans()}),
    }
)

# Rare by chance: beams are preempted when a later one has had its logits and an earlier one has not.
SPLIT_BEAMS = [
    {"prompt": prompt, "fields": fields, "tiles": [], "steps": 0, "cancels": None}
    for prompt, fields in [([7], {"max_new_tokens": 12}), ([1], {"max_new_tokens": 6, "num_beams": 3})]
]


LLAMA = {"groups": (FULL,), "drafter": "none", "pictures": {"mutual": False}}


def submit(engine, arrival, kinds):
    tiles = [tile for tile in arrival["tiles"] if tile[0] + math.prod(tile[1]) < len(arrival["prompt"])]
    fields = arrival["fields"] | ({"echo": False} if tiles and kinds["mutual"] else {})
    prompt, pictures = arrival["prompt"][:], fake_pictures(*tiles, **kinds) if tiles else None
    for tile in pictures.tiles if pictures else ():
        prompt[tile.start : tile.end] = [PLACEHOLDER] * (tile.end - tile.start)
    return add(engine, prompt, pictures=pictures, caller=arrival.get("caller"), **fields)


def engine_for(model, drafter, schedule, budget):
    draft = FakeModel(noise=0.3, context=20, groups=drafter) if isinstance(drafter, tuple) else None
    with patch("relume.engine.cache.sizing.GIB", 2**20):
        sizes = {"num_kv_blocks": 0, "cache_size": budget} if budget else {}
        return fake_engine(model, draft, drafter == "lookup", **schedule | sizes), draft


@example(SPLIT_BEAMS, {"block_size": 2, "num_kv_blocks": 9, "max_num_batched_tokens": 256}, None, LLAMA)
@settings(max_examples=700, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(arrivals, min_size=2, max_size=7), schedules, budgets, models)
def test_requests_end_with_their_own_answers_and_return_their_blocks(arrivals, schedule, budget, kind):
    model = FakeModel(groups=kind["groups"])
    engine, draft = engine_for(model, kind["drafter"], schedule, budget)
    parts = [model, draft] if draft else [model]
    groups = [group for part in parts for group in part.cache_groups]
    prices = [3 if group == STATE else 1 for group in groups]

    def resident():
        return [blocks for part in parts for blocks in part.resident_blocks()]

    def check_the_budget():
        assert np.dot(resident(), prices) <= max(budget, sum(prices))

    if budget:
        model.before_pass = check_the_budget
    requests = []
    for arrival in arrivals:
        requests.append(submit(engine, arrival, kind["pictures"]))
        for _ in range(arrival["steps"]):
            engine.step()
        if arrival["cancels"] is not None:
            requests[arrival["cancels"] % len(requests)].cancel()
    finish(engine)
    if not schedule.get("enable_prefix_caching"):
        assert not any(resident())

    size, blocks, slots = schedule["block_size"], schedule["num_kv_blocks"], schedule.get("num_linear_attention_blocks")
    overrun = 3 * kind["pictures"]["mutual"]  # by a tile that cannot be split
    assert max(map(len, model.batches), default=0) <= schedule["max_num_batched_tokens"] + overrun
    for arrival, request in zip(arrivals, requests, strict=True):
        prompt, fields = arrival["prompt"], arrival["fields"]
        plain = fake_engine(FakeModel(groups=kind["groups"]), num_kv_blocks=64, num_linear_attention_blocks=8)
        alone = submit(plain, arrival, kind["pictures"])
        finish(plain)
        assert alone.status == Status.FINISHED
        assert request.done
        if request.status == Status.FINISHED:
            assert request.results() == alone.results()
            continue
        if request.status == Status.IGNORED:
            assert "KV cache" in request.reason
            width = fields.get("num_beams", fields.get("num_return_sequences", 1))
            longest = -(-(len(prompt) + fields["max_new_tokens"] - 1) // size)
            needs = [width * (1 if group == STATE else longest) for group in groups]
            too_few_slots = STATE in groups and 0 < slots < width
            assert too_few_slots or (np.dot(needs, prices) > budget if budget else width * longest > blocks)
        else:
            assert request.status == Status.CANCEL
        if "num_beams" not in fields:
            wholes = alone.read()
            for index, part in request.read().items():
                assert part.generated_log_probs == wholes[index].generated_log_probs[: len(part.generated_ids)]

    if not budget and size * blocks < model.context_length:
        needs_every_block = generate(engine, ([1, 2] * size * blocks)[: size * blocks], max_new_tokens=1)
        assert needs_every_block.status == Status.FINISHED
