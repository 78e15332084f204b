"""Each request has its own adapters, and bits that depend on nothing else."""

import asyncio
import gc
import weakref
from collections import defaultdict
from unittest.mock import patch

import pytest

import relume
from relume import Adapter, AdapterConfig
from relume.backends.adapters import ADAPTER_SLOTS
from relume.engine.jobs.job import Job
from tests.support.adapters import random_modules, save_peft
from tests.support.draft_heads import head_costs, with_right_head
from tests.support.fake_engine import add, finish, free_drafts
from tests.support.prompt_cache import ask, ask_once, prompt_of, start
from tests.support.tiny_models import tiny_model

MODEL = tiny_model(intermediate_size=608, max_position_embeddings=512)  # the way down has several stretches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """More than there are slots, of several ranks, and some on few modules."""
    modules = [
        random_modules(MODEL, seed, rank=1 + seed, ending="down_proj.weight" if seed % 4 == 3 else "_proj.weight")
        for seed in range(ADAPTER_SLOTS + 4)
    ]
    return [Adapter(save_peft(tmp_path_factory.mktemp("adapter"), each)) for each in modules]


def engine_of(model, **properties):
    return start(model, None, prompt_cache=False, **properties)


def together(engine, prompts, configs):
    rows = defaultdict(list)

    def read(job, sequence, row, cache, plain=Job.read):
        rows[job.request].append(row.tobytes())
        plain(job, sequence, row, cache)

    with patch.object(Job, "read", read):
        pairs = zip(prompts, configs, strict=True)
        requests = [add(engine, prompt, max_new_tokens=4, adapters=config) for prompt, config in pairs]
        finish(engine)
    return [rows[request] for request in requests]


def test_bits_depend_on_no_neighbour_slot_thread_or_chunk(folder, adapters):
    a, b, c = adapters[:3]
    configs = [None, AdapterConfig([(a, 0.5), (b, -1), (c, 2)]), AdapterConfig(a, 0.5), AdapterConfig(adapters[4:])]
    configs += [*map(AdapterConfig, adapters), None]
    prompts = [prompt_of(5 + 3 * (number % 7), number % 3) for number in range(len(configs))]
    uncached = engine_of(folder, scheduler_config=relume.SchedulerConfig())
    alone = [ask(uncached, prompt, adapters=config).logits for prompt, config in zip(prompts, configs, strict=True)]
    assert len({rows[0] for rows in alone}) == len(alone)
    assert alone[0] == ask(engine_of(folder), prompts[0]).logits

    configs[1] = AdapterConfig([(c, 2), (b, -1), (adapters[5], 0), (a, 0.5)])
    small_steps = relume.SchedulerConfig(max_num_batched_tokens=29, enable_prefix_caching=True)
    for properties in ({"threads": 3}, {"scheduler_config": small_steps}, {"graph_cache_capacity": 0}):
        engine = engine_of(folder, **properties)
        assert together(engine, prompts, configs) == alone
        assert together(engine, prompts[::-1], configs[::-1]) == alone[::-1]
        assert engine.metrics().graph_captures <= 2  # with adapters, and without


def test_the_prefix_cache_is_shared_only_under_the_same_adapters(folder, adapters):
    engine, prompt, (a, b) = engine_of(folder), prompt_of(70), adapters[:2]
    distinct = None, AdapterConfig(a), AdapterConfig(b), AdapterConfig(a, 0.5), AdapterConfig([a, b])
    assert [ask(engine, prompt, adapters=config).cached for config in distinct] == [0] * 5
    alike = AdapterConfig(), AdapterConfig(a, 0), AdapterConfig([b, a]), AdapterConfig(Adapter(a.name))
    assert [ask(engine, prompt, adapters=config).cached for config in alike] == [69] * 4


def test_the_disk_knows_an_adapter_by_its_content(folder, tmp_path):
    def outcome(seed):
        adapters = AdapterConfig(Adapter(save_peft(tmp_path / "adapter", random_modules(MODEL, seed))))
        return ask_once(folder, tmp_path / "cache", prompt_of(300), {"adapters": adapters})

    first = outcome(1)
    assert (first.cached, outcome(2).cached, ask_once(folder, tmp_path / "cache", prompt_of(300)).cached) == (0, 0, 0)
    again = outcome(1)
    assert again.cached >= 256
    assert again.logits == first.logits


@pytest.mark.parametrize("drafter", ["prompt_lookup", "draft_model", "head"])
def test_speculation_changes_no_bit(drafter, tmp_path):
    model, properties = with_right_head("qwen3_5_text", tmp_path / "model")
    modules = random_modules(tiny_model("qwen3_5_text"))
    adapter = Adapter(save_peft(tmp_path / "a", {name: pair for name, pair in modules.items() if "mtp" not in name}))
    fields = {"adapters": AdapterConfig(adapter, 0.2), "max_new_tokens": 24, "ignore_eos": True}
    plain = ask(engine_of(model), prompt := prompt_of(6) * 3, **fields)
    assert plain.logits != ask(engine_of(model), prompt, **fields | {"adapters": None}).logits
    prompt = [*prompt, *plain.tokens, *prompt]  # so that there is something to look up
    others = {"prompt_lookup": {"prompt_lookup": True}, "draft_model": {"draft_model": relume.draft_model(model)}}
    with free_drafts(), head_costs():
        engine = engine_of(model, **others.get(drafter, properties))
    drafted = ask(engine, prompt, num_assistant_tokens=3, **fields)
    assert drafted == ask(engine_of(model), prompt, **fields)
    assert engine.totals.steps < 24


def test_a_call_chooses_over_the_pipeline(folder, adapters):
    def scores(pipeline, *config, **fields):
        return pipeline.generate([prompt_of(9)], *config, max_new_tokens=3, logprobs=1, **fields).scores

    first, second = AdapterConfig(adapters[0]), AdapterConfig(adapters[1], 0.5)
    plain, adapted = relume.LLMPipeline(folder), relume.LLMPipeline(folder, "CPU", adapters=first)
    assert scores(adapted) == scores(plain, adapters=first) != scores(plain)
    assert scores(adapted, relume.GenerationConfig()) == scores(adapted)
    assert scores(adapted, adapters=AdapterConfig()) == scores(plain)
    assert scores(adapted, adapters=second) == scores(plain, adapters=second) != scores(adapted)
    awaited = asyncio.run(plain.agenerate([prompt_of(9)], max_new_tokens=3, logprobs=1, adapters=second))
    assert awaited.scores == scores(plain, adapters=second)
    before = scores(adapted)
    first.set_alpha(adapters[0], 3)
    adapted.get_generation_config().adapters.remove(adapters[0])
    assert scores(adapted) == before
    with pytest.raises(relume.ConfigError, match="can use 16 adapters at once, not 20"):
        scores(plain, adapters=AdapterConfig(adapters))


def test_a_dropped_adapter_outlasts_its_request_and_no_more(folder, adapters):
    engine, adapter = engine_of(folder), Adapter(adapters[0].name)
    request = add(engine, prompt_of(9), max_new_tokens=4, adapters=AdapterConfig(adapter))
    packed = weakref.ref(engine.adapters.fit(adapter).packed)
    del adapter
    finish(engine)
    tokens = list(request.results()[0].generated_ids)
    ask(engine, prompt_of(9), adapters=AdapterConfig(adapters[1]))
    gc.collect()
    assert packed() is None
    assert tokens == ask(engine, prompt_of(9), adapters=AdapterConfig(adapters[0])).tokens
