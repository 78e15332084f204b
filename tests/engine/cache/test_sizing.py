import subprocess
import sys

import pytest

from relume.engine.cache import allowance
from relume.engine.cache.checkpoints import Shelf
from relume.engine.cache.sizing import GIB, CacheSizer, Memory
from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.types.errors import ConfigError
from relume.types.scheduler_config import SchedulerConfig
from relume.types.statuses import GenerationStatus as Status
from tests.support.accelerators import DEVICE
from tests.support.fake_engine import FULL, STATE, FakeModel, add, fake_engine, finish, generate, window
from tests.support.tiny_models import tiny_model

MIB = 2**20
HOST = Memory(total=16 * GIB, left=8 * GIB, reservable=None)


def choose(memory=HOST, groups=(FULL,), context=32768, **fields):
    prices = [32 * MIB if group == STATE else MIB for group in groups]
    return CacheSizer(SchedulerConfig(**fields), list(groups), prices, context, 512, memory).choose()


@pytest.mark.parametrize(
    ("memory", "fields", "blocks", "retained"),
    [
        (HOST, {}, 8192, 0),
        (HOST, {"enable_prefix_caching": True}, 8192, 1024),
        (HOST, {"cache_size": 2, "enable_prefix_caching": True}, 2048, 2048),
        (HOST, {"cache_size": 2, "num_kv_blocks": 7}, 7, 0),
        (HOST._replace(reservable=GIB), {}, 1024, 0),
        (Memory.of_device(60 * GIB), {}, 52 * 1024, 0),
        (Memory.of_device(2 * GIB), {"enable_prefix_caching": True}, 512, 512),
        (Memory.of_device(60 * GIB), {"cache_size": 3}, 3072, 0),
        (Memory.of_device(60 * GIB), {"cache_size": 3, "num_kv_blocks": 7}, 7, 0),
    ],
)
def test_one_group(memory, fields, blocks, retained):
    size = choose(memory, **fields)
    assert (size.limit, size.pools[0].blocks, size.pools[0].retained[Shelf.LASTING]) == (blocks * MIB, blocks, retained)


def test_a_cache_larger_than_memory_is_refused():
    with pytest.raises(ConfigError, match=r"17\.0 GiB .* 16\.0 GiB .* cache_size"):
        choose(cache_size=17)


def test_a_cache_is_no_larger_than_can_be_used():
    assert choose(context=64).limit == (512 + 256) * 3 * MIB
    assert choose(groups=[window(24)]).limit == (512 + 256) * 2 * MIB


def test_on_a_host_any_group_may_take_the_whole_budget():
    size = choose(groups=[STATE, FULL], cache_size=4)
    assert (size.limit, [pool.blocks for pool in size.pools]) == (4 * GIB, [128, 4096])


@pytest.mark.parametrize("memory", [Memory.of_device(10 * GIB), HOST._replace(reservable=7 * GIB)])
def test_groups_share_out_memory_that_cannot_be_reserved_twice(memory):
    pools = choose(memory, [STATE, window(1024), FULL]).pools
    assert 6.9 * GIB < sum(pool.blocks * pool.block_bytes for pool in pools) <= 7 * GIB
    assert 50 < pools[0].blocks < pools[1].blocks < pools[2].blocks


@pytest.mark.parametrize(("slots", "expected"), [(0, 255), (5, 5)])
def test_states_do_not_count_as_kv_blocks(slots, expected):
    size = choose(groups=[STATE, FULL], num_kv_blocks=32, num_linear_attention_blocks=slots)
    assert [pool.blocks for pool in size.pools] == [expected, 32]


@pytest.fixture
def host(monkeypatch):
    """Of 1,000 MiB, of which `host["available"]` are free."""
    figures = {"available": 1000}
    monkeypatch.setattr(allowance, "total_memory", lambda: 1000 * MIB)
    monkeypatch.setattr(allowance, "available_memory", lambda: figures["available"] * MIB)
    monkeypatch.setattr(allowance, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(allowance.Allowance, "_open", set())
    return figures


def open_engine(weights, replicas=1, **fields):
    model = FakeModel()
    model.weight_bytes = weights * MIB
    return Engine(model, SchedulerConfig(block_size=4, **fields), GraphCache(0), replicas=replicas)


def size_of(engine):
    engine.step()
    return engine.metrics().cache_size_in_bytes // MIB


@pytest.mark.parametrize(("weights", "replicas", "size"), [(0, 1, 900), (700, 1, 200), (700, 4, 50), (2000, 1, 62)])
def test_the_default_is_what_the_weights_and_other_replicas_leave(host, weights, replicas, size):
    assert size_of(open_engine(weights, replicas)) == size


def test_the_default_follows_other_models_as_they_come_and_go(host):
    first, second = open_engine(100), open_engine(500)
    assert size_of(first) == size_of(second) == 300
    second.close()
    assert size_of(first) == 800
    host["available"] = 350  # another process
    assert size_of(first) == 250


def test_a_cache_that_has_to_shrink_gives_up_its_prefixes_and_then_its_newest_requests(host):
    engine = open_engine(0, enable_prefix_caching=True)
    prompts = [[first] * 200 for first in range(4)]
    generate(engine, prompts[0])
    requests = [add(engine, prompt, max_new_tokens=20) for prompt in prompts[1:]]
    for _ in range(4):
        engine.step()
    host["available"] = 0
    finish(engine)
    assert {request.status for request in requests} == {Status.FINISHED} and requests[-1].stats.preemptions
    for prompt, request in zip(prompts[1:], requests, strict=True):
        assert request.results() == generate(fake_engine(), prompt, max_new_tokens=20).results()
    assert generate(engine, prompts[0]).stats.cached_tokens == 0


def test_a_request_that_others_leave_no_memory_for_is_told_so(host):
    engine = open_engine(0)
    host["available"] = 0
    assert "other models and programs" in generate(engine, [1] * 250, max_new_tokens=1).reason


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts reservations")
def test_a_process_whose_groups_each_reserve_the_whole_budget_can_fork():
    script = (
        "import os; from relume.backends import host_memory, memory; "
        "kept = [memory.reserve(host_memory.total_memory() * 3 // 4) for _ in range(3)]; os.fork() and os.wait()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(sys.platform != "linux" or DEVICE != "CPU", reason="elsewhere the limit is not enforced")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_default_works_under_a_limit_on_address_space(family, tmp_path):
    model = tiny_model(family, max_position_embeddings=2**20).save(tmp_path)
    command = [sys.executable, "-m", "relume", "generate", model, "Hello", "--max-new-tokens", "3", "--threads", "2"]
    subprocess.run(["sh", "-c", 'ulimit -v 4194304 && exec "$@"', "sh", *command], check=True)
