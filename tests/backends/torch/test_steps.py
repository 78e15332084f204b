"""Whole models on the PyTorch back end: against the native one, padded, on meta tensors and through the engine."""

import numpy as np
import pytest
import torch

from relume.backends.backend import Drawn
from relume.backends.torch.backend import TorchBackend
from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.engine.replay import Chunk
from relume.loading.loader import Loader
from relume.loading.model import load_decoder
from relume.loading.options import LoadOptions
from relume.sources.resolve import resolve
from relume.types.scheduler_config import SchedulerConfig
from relume.types.statuses import GenerationStatus
from relume.types.structured_output import StructuredOutputConfig
from tests.support.accelerators import BATCHING_TOLERANCE
from tests.support.fake_engine import add, finish, generate
from tests.support.logits import distance, load_transformers, transformers_logits
from tests.support.passes import PlainRunner
from tests.support.tiny_models import CONFIGS, tiny_model

TOKENS = np.random.default_rng(0).integers(3, 384, 200).tolist()
BLOCK = 16
# In standard deviations of the logits. Attention rounds to F16 on every back end, each in its own way.
TOLERANCE = 0.02


def load(path, backend):
    return load_decoder(Loader(LoadOptions(threads=1)), resolve(path), backend)


def logits(model, lengths, graphs, steps=2):
    """Prompts of these lengths in one pass, then decoding steps. The first pass of all wants no logits."""
    tables = np.random.default_rng(1).permutation(16 * len(lengths)).reshape(len(lengths), -1).tolist()
    runner = PlainRunner(model.decoder, model.backend, graphs, 16 * len(lengths), BLOCK)
    for cache in (storage.cache for storage in runner.storages):
        if hasattr(cache, "slots"):
            cache.slots.fill_(np.nan)
    passes = [[Chunk(TOKENS[:1], 0, table, 0) for table in tables]]
    passes += [[Chunk(TOKENS[1:length], 1, table, 1) for length, table in zip(lengths, tables, strict=True)]]
    for step in range(steps):
        passes += [[Chunk([5 + step], length + step, table, 1) for length, table in zip(lengths, tables, strict=True)]]
    return np.array([row.copy() for chunks in passes for row in runner.run(chunks)])


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_agrees_with_the_native_back_end(family, backend, native, tmp_path):
    path = tiny_model(family).save(tmp_path)
    ours, expected = (logits(load(path, each), [70, 3, 31], GraphCache()) for each in (backend, native))
    assert distance(ours, expected) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
def test_a_model_on_the_kernels_agrees_with_plain_ops_and_transformers(family, kernels, plain, tmp_path, monkeypatch):
    monkeypatch.setattr("relume.backends.torch.kernels.ops.PROGRAMS", 16)  # the interpreter runs them one by one
    path = tiny_model(family, num_hidden_layers=1).save(tmp_path)
    ours, expected = (logits(load(path, each), [26, 3, 4], GraphCache(), steps=1) for each in (kernels, plain))
    assert distance(ours, expected) < TOLERANCE
    reference = load_transformers(path)  # the two back ends share the model's code, so they could be wrong alike
    last_two = np.array([transformers_logits(reference, [*TOKENS[:length], 5])[-2:] for length in (26, 3, 4)])
    assert distance(ours, np.concatenate([last_two[:, 0], last_two[:, 1]])) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", "gpt2"])
@pytest.mark.parametrize("lengths", [[127], [127, 4, 16], [3, 4, 5] * 11])
def test_padded_steps_equal_unpadded_ones(family, lengths, backend, tmp_path):
    """Every block belongs to a sequence, so padding that stored its keys outside the null block would show."""
    model, graphs = load(tiny_model(family).save(tmp_path), backend), GraphCache()
    assert distance(logits(model, lengths, graphs, 3), logits(model, lengths, GraphCache(0), 3)) < TOLERANCE / 4
    assert graphs.captures + graphs.hits == 3 and graphs.hits


def test_padding_writes_only_to_the_null_block(backend, tiny_llama):
    model = load(tiny_llama, backend)
    runner = PlainRunner(model.decoder, backend, GraphCache(), 4, BLOCK)
    slots = runner.storages[0].cache.slots.fill_(np.nan)
    assert len(list(runner.run([Chunk([7], 0, [block], 1) for block in (1, 2, 3)]))) == 3
    assert slots[0, 0, :, 0, 0].isfinite().nonzero().flatten().tolist() == [block * BLOCK for block in (1, 2, 3, 4)]


@pytest.mark.parametrize(("capacity", "counts"), [(12, (3, 3, 0)), (1, (4, 2, 3)), (0, (0, 0, 0))])
def test_a_graph_serves_all_batches_of_its_padded_size(backend, tiny_llama, capacity, counts):
    graphs = GraphCache(capacity)
    runner = PlainRunner(load(tiny_llama, backend).decoder, backend, graphs, 8, BLOCK)
    for size in (3, 4, 5, 8, 1, 3):
        assert len(list(runner.run([Chunk([7], 0, [block], 1) for block in range(size)]))) == size
    assert (graphs.captures, graphs.hits, graphs.evictions) == counts


@pytest.mark.parametrize("family", CONFIGS)
def test_a_decoding_step_reads_no_value(family, tmp_path, monkeypatch):
    """Meta tensors have none, so a step that runs on them can be captured."""
    meta = TorchBackend(torch.device("meta"))
    monkeypatch.setattr(meta, "read_logits", lambda logits, draws: [logits])
    runner = PlainRunner(load(tiny_model(family).save(tmp_path), meta).decoder, meta, GraphCache(), 8, BLOCK)
    (result,) = runner.run([Chunk([7], 20, [2 * row, 2 * row + 1], 1) for row in range(3)])
    assert result.is_meta and result.shape == (4, 384)
    with pytest.raises(NotImplementedError, match=r"[Mm]eta"):  # a prompt does read its batch
        list(runner.run([Chunk([7, 8], 0, [0], 1)]))


SAMPLED = {"do_sample": True, "rng_seed": 7}
PLAIN = [{}, {**SAMPLED, "temperature": 0.7}, {**SAMPLED, "top_k": 20, "top_p": 0.9}, {**SAMPLED, "min_p": 0.2}]
NOT_PLAIN = [
    {"logprobs": 2},
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 1.0},
    {"logit_bias": {9: 3.0}},
    {"min_new_tokens": 12, "stop_token_ids": set(range(200))},
    {"num_beams": 3},
    {**SAMPLED, "structured_output_config": StructuredOutputConfig(regex="(the dog |the sun )+")},
]
FROM_THE_SECOND_TOKEN = [{"echo": True}, {**SAMPLED, "num_return_sequences": 3}]


def engine_for(model, draft=None, **scheduling):
    config = SchedulerConfig(**{"block_size": BLOCK, "num_kv_blocks": 200, **scheduling})
    return Engine(model, config, GraphCache(), draft)


@pytest.mark.parametrize(
    ("drafts", "scheduling"),
    [
        (False, {}),
        (False, {"num_kv_blocks": 9, "max_num_batched_tokens": 24, "enable_prefix_caching": True}),
        (True, {}),
    ],
)
def test_a_mixed_batch_gets_the_native_answers(backend, native, tiny_llama, drafts, scheduling):
    model, reference = load(tiny_llama, backend), engine_for(load(tiny_llama, native))
    engine = engine_for(model, model if drafts else None, **scheduling)
    cases = [(TOKENS[: 10 + 2 * at], fields) for at, fields in enumerate(PLAIN + NOT_PLAIN + FROM_THE_SECOND_TOKEN)]
    requests = [add(engine, prompt, max_new_tokens=12, **fields) for prompt, fields in cases]
    finish(engine)
    for request, (prompt, fields) in zip(requests, cases, strict=True):
        expected = generate(reference, prompt, max_new_tokens=12, **fields).results()
        for output, wanted in zip(request.results(), expected, strict=True):
            assert output.generated_ids == wanted.generated_ids, fields
            assert output.generated_log_probs == pytest.approx(wanted.generated_log_probs, abs=BATCHING_TOLERANCE)
    assert bool(requests[0].stats.accepted_tokens) == drafts
    assert bool(engine.totals.preemptions) == bool(scheduling)


def test_plain_requests_fetch_no_row_of_logits(backend, tiny_llama, monkeypatch):
    engine, read, seen = engine_for(load(tiny_llama, backend)), backend.read_logits, []
    monkeypatch.setattr(backend, "read_logits", lambda *arguments: seen.append(read(*arguments)) or seen[-1])
    for fields in PLAIN:
        add(engine, TOKENS[:5], max_new_tokens=6, **fields)
    finish(engine)
    assert [type(result) for step in seen for result in step] == [Drawn] * 6 * len(PLAIN)


def test_more_sequences_than_the_largest_graph(backend, tiny_llama):
    engine = engine_for(load(tiny_llama, backend), num_kv_blocks=300, max_num_batched_tokens=512)
    requests = [add(engine, [9], max_new_tokens=3, do_sample=True, rng_seed=index % 2) for index in range(259)]
    finish(engine)
    answers = [request.results()[0].generated_ids for request in requests]
    assert answers[0] != answers[1] and answers[2:] == answers[:-2]


def test_logits_that_are_not_finite_end_the_request_with_the_reason(backend, tmp_path):
    damaged = tiny_model()
    damaged.tensors["lm_head.weight"][17] = np.nan
    request = generate(engine_for(load(damaged.save(tmp_path), backend)), TOKENS[:3])
    assert request.status == GenerationStatus.IGNORED and "not finite" in request.reason
