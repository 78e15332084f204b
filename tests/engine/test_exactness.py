"""On the real back end, tokens and log-probabilities are the same bits however a request is scheduled."""

import numpy as np
import pytest

from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from relume.types.scheduler_config import SchedulerConfig
from relume.types.statuses import GenerationStatus as Status
from relume.types.structured_output import StructuredOutputConfig
from tests.support import families
from tests.support.accelerators import DEVICE
from tests.support.cases import build
from tests.support.fake_engine import add, finish, free_drafts, generate
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(DEVICE != "CPU", reason="only the CPU back end is exact")

_STEM = np.random.default_rng(0).integers(3, 384, 300).tolist()
_LOOP = StructuredOutputConfig(regex="(the dog |the sun )+")
CASES = [
    (_STEM[:270], {}),  # past the first attention segment
    (_STEM[:37], {"echo": True, "repetition_penalty": 1.2}),
    (_STEM[:50], {"do_sample": True, "rng_seed": 7, "top_p": 0.9, "temperature": 0.3}),
    (_STEM[:45], {"do_sample": True, "num_return_sequences": 3, "top_k": 20, "frequency_penalty": 0.3}),
    (_STEM[5:40], {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 3}),
    (_STEM[:64], {"num_beams": 3, "num_return_sequences": 3, "no_repeat_ngram_size": 2}),
    ([5], {"do_sample": True, "structured_output_config": _LOOP}),
]
COMMON = {"max_new_tokens": 40, "logprobs": 2, "text": True}


# Full attention alone, beside windows, and beside recurrent states; then all that is rounded to eight bits.
MODELS = {
    **{
        family: (family, {})
        for family in ("llama", "gemma2", "qwen3_5_text", "qwen3_5_moe_text", *families.joined("EXACT"))
    },
    "gemma2 in bytes": ("gemma2", {"kv_cache_type": "u8", "quantize": "q4_0"}),
}


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def load(request, tmp_path_factory):
    family, own_options = request.param
    folder = build(family).save(tmp_path_factory.mktemp("exact") / family)
    return lambda **options: load_model(folder, LoadOptions(**{**own_options, **options}))


@pytest.fixture(scope="module")
def model(load):
    return load(threads=1)


def engine_for(model, draft=None, prompt_lookup=False, graphs=None, **scheduling):
    with free_drafts():
        return Engine(
            model, SchedulerConfig(**{"block_size": 16, **scheduling}), GraphCache(graphs), draft, prompt_lookup
        )


@pytest.fixture(scope="module")
def alone(model):
    engine = engine_for(model)
    return [generate(engine, prompt, **COMMON, **fields).results() for prompt, fields in CASES]


def run_together(engine, alone):
    requests = [add(engine, prompt, **COMMON, **fields) for prompt, fields in CASES]
    finish(engine)
    assert [request.status for request in requests] == [Status.FINISHED] * len(CASES)
    assert [request.results() for request in requests] == alone
    return [request.stats for request in requests]


@pytest.mark.parametrize(
    "scheduling",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 2**64 - 1, "block_size": 64},
        {"dynamic_split_fuse": False, "max_num_seqs": 4},
        {"graphs": 0},
        {"block_size": 1},
        {"block_size": 23, "enable_prefix_caching": True},
        {"block_size": 1024},
    ],
    ids=str,
)
def test_in_a_batch(model, alone, scheduling):
    run_together(engine_for(model, **scheduling), alone)


@pytest.mark.parametrize("split_fuse", [True, False])
@pytest.mark.parametrize("caching", [True, False])
def test_preempted(model, alone, split_fuse, caching):
    preempted = np.zeros(len(CASES), int)
    for blocks in (22, 32):
        engine = engine_for(model, num_kv_blocks=blocks, dynamic_split_fuse=split_fuse, enable_prefix_caching=caching)
        preempted += [stats.preemptions for stats in run_together(engine, alone)]
    assert preempted[3] and preempted[4:6].any()  # samples, and beams


def test_with_more_threads(load, alone):
    run_together(engine_for(load(threads=3)), alone)


@pytest.mark.parametrize("slots", [5, 9])
def test_short_of_states(model, alone, slots):
    run_together(engine_for(model, num_linear_attention_blocks=slots, enable_prefix_caching=True), alone)


def test_with_a_cached_prefix(model, alone):
    engine = engine_for(model, enable_prefix_caching=True)
    run_together(engine, alone)
    cached = [stats.cached_tokens for stats in run_together(engine, alone)]
    if model.decoder.config.architecture == "llama":
        assert cached == [269, 0, 49, 44, 34, 63, 0]
    else:
        assert all(most - 16 < found <= most for found, most in zip(cached, [269, 0, 49, 44, 34, 63, 0], strict=True))


@pytest.mark.parametrize("blocks", [0, 24])
def test_with_prompt_lookup(model, alone, blocks):
    all_stats = run_together(engine_for(model, prompt_lookup=True, num_kv_blocks=blocks), alone)
    assert 0 < sum(stats.accepted_tokens for stats in all_stats) < sum(stats.drafted_tokens for stats in all_stats)


@pytest.mark.parametrize("blocks", [0, 24])
def test_with_a_draft_model(model, alone, blocks, tmp_path):
    draft = load_model(tiny_model("llama", num_hidden_layers=1).save(tmp_path), LoadOptions(threads=1))
    assert run_together(engine_for(model, draft, num_kv_blocks=blocks), alone)[0].drafted_tokens > 40
    greedy, _, sampled, *_ = run_together(engine_for(model, model, num_kv_blocks=blocks), alone)
    assert greedy.accepted_tokens == greedy.drafted_tokens > 30
    assert 0 < sampled.accepted_tokens < sampled.drafted_tokens
