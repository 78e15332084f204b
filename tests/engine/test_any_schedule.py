"""Whatever the arrivals, cancels and settings: every request ends with its own answer, and every block comes back."""

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from relume.types.statuses import GenerationStatus as Status
from tests.support.fake_engine import VOCAB, FakeModel, add, fake_engine, finish, generate

MODES = [
    {},
    {"stop_token_ids": {3}, "repetition_penalty": 1.3},
    {"do_sample": True, "rng_seed": 5, "temperature": 0.7},
    {"do_sample": True, "num_return_sequences": 3, "stop_token_ids": {3}, "presence_penalty": 0.5},
    {"num_beams": 3, "num_return_sequences": 2, "stop_token_ids": {3}},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 4},
]
STEMS = [[1, 2, 4, 5, 6, 7, 8, 9, 1, 2, 4, 5, 0, 0], [1, 2, 4, 5, 6, 9, 9, 9, 9], [7]]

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
        "steps": st.sampled_from([0, 0, 0, 1, 2, 9]),  # before the next arrives
        "cancels": st.sampled_from([None] * 12 + [0, 1, 2, -1]),
    }
)
schedules = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([1, 2, 3, 4, 8]),
        "num_kv_blocks": st.sampled_from([1, 3, 5, 7, 10, 14, 20, 30, 60]),
        "max_num_batched_tokens": st.sampled_from([1, 2, 5, 16, 256]),
        "max_num_seqs": st.sampled_from([1, 3, 8]),
        "dynamic_split_fuse": st.booleans(),
        "enable_prefix_caching": st.booleans(),
    }
)

# Rare by chance: beams are preempted when a later one has had its logits and an earlier one has not.
SPLIT_BEAMS = [
    {"prompt": prompt, "fields": fields, "steps": 0, "cancels": None}
    for prompt, fields in [([7], {"max_new_tokens": 12}), ([1], {"max_new_tokens": 6, "num_beams": 3})]
]


@example(SPLIT_BEAMS, {"block_size": 2, "num_kv_blocks": 9, "max_num_batched_tokens": 256}, "none")
@settings(max_examples=400, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(arrivals, min_size=2, max_size=7), schedules, st.sampled_from(["none", "lookup", "draft"]))
def test_requests_end_with_their_own_answers_and_return_their_blocks(arrivals, schedule, drafter):
    model = FakeModel()
    draft = FakeModel(noise=0.3, context=20) if drafter == "draft" else None
    engine = fake_engine(model, draft, drafter == "lookup", **schedule)
    requests = []
    for arrival in arrivals:
        requests.append(add(engine, arrival["prompt"], **arrival["fields"]))
        for _ in range(arrival["steps"]):
            engine.step()
        if arrival["cancels"] is not None:
            requests[arrival["cancels"] % len(requests)].cancel()
    finish(engine)

    size, blocks = schedule["block_size"], schedule["num_kv_blocks"]
    assert max(map(len, model.batches), default=0) <= schedule["max_num_batched_tokens"]
    for arrival, request in zip(arrivals, requests, strict=True):
        prompt, fields = arrival["prompt"], arrival["fields"]
        alone = generate(fake_engine(), prompt, **fields)
        assert request.done
        if request.status == Status.FINISHED:
            assert request.results() == alone.results()
            continue
        if request.status == Status.IGNORED:
            assert "KV cache" in request.reason
            width = fields.get("num_beams", fields.get("num_return_sequences", 1))
            assert width * -(-(len(prompt) + fields["max_new_tokens"] - 1) // size) > blocks
        else:
            assert request.status == Status.CANCEL
        if "num_beams" not in fields:
            wholes = alone.read()
            for index, part in request.read().items():
                assert part.generated_log_probs == wholes[index].generated_log_probs[: len(part.generated_ids)]

    if size * blocks < model.context_length:
        needs_every_block = generate(engine, ([1, 2] * size * blocks)[: size * blocks], max_new_tokens=1)
        assert needs_every_block.status == Status.FINISHED
