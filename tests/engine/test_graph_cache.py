import weakref

import numpy as np
import pytest

from relume.backends import memory
from relume.backends.devices import open_backend
from relume.engine.graph_cache import GraphCache
from relume.engine.replay import Chunk
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from relume.types.errors import ConfigError
from tests.support.passes import PlainRunner
from tests.support.tiny_models import tiny_model


def test_the_least_recently_used_graph_is_evicted_and_freed():
    backend, graphs, outputs = open_backend(), GraphCache(2), {}
    for factor in (1, 2, 1, 3, 1):
        result = graphs.run(backend, factor, lambda ops, x, k=factor: ops.scale(x, k), [np.ones((1, 4), np.float32)])
        assert result.tolist() == [[factor] * 4]
        outputs[factor] = weakref.ref(result.base)
    assert (graphs.captures, graphs.hits, graphs.evictions) == (3, 2, 1)
    assert [factor for factor, buffer in outputs.items() if buffer() is None] == [2]


def test_capacity_comes_from_the_argument_then_the_environment(monkeypatch):
    assert GraphCache().capacity == 12
    monkeypatch.setenv("RELUME_GRAPH_CACHE_CAPACITY", "0")
    assert (GraphCache().capacity, GraphCache(5).capacity) == (0, 5)


@pytest.mark.parametrize("bad", [-1, 1.5, "many", True])
def test_a_bad_capacity_is_named(monkeypatch, bad):
    with pytest.raises(ConfigError, match="graph_cache_capacity must be"):
        GraphCache(bad)
    monkeypatch.setenv("RELUME_GRAPH_CACHE_CAPACITY", str(bad))
    with pytest.raises(ConfigError, match="RELUME_GRAPH_CACHE_CAPACITY must be"):
        GraphCache()


@pytest.mark.parametrize(("family", "stored_as"), [("llama", "Q4_0"), ("gemma2", "F16"), ("qwen3_moe", "Q8_0")])
def test_logits_are_the_same_bits_however_they_are_computed(tmp_path, monkeypatch, family, stored_as):
    path = tiny_model(family).save_gguf(tmp_path / "model.gguf", stored_as)
    tokens = np.random.default_rng(0).integers(200, size=600).tolist()

    def logits(chunk_size, threads, capacity, neighbour):
        model = load_model(path, LoadOptions(threads=threads))
        with monkeypatch.context() as patch:
            patch.setattr(memory, "reserve", lambda size: np.full(size, 0xFF, np.uint8))  # NaN
            runner, rows = PlainRunner(model.decoder, model.backend, GraphCache(capacity), 20, 32), []
            for start in range(0, 600, chunk_size):
                piece = tokens[start : start + chunk_size]
                chunks = [Chunk([7] * 5, 0, [19], 0)] * neighbour + [Chunk(piece, start, range(19), len(piece))]
                rows += [row.copy() for row in runner.run(chunks)]
        return np.array(rows)

    whole = logits(600, threads=1, capacity=12, neighbour=False)
    assert np.isfinite(whole).all()
    for way in [(1, 2, 12, False), (7, 2, 1, True), (257, 1, 0, True), (600, 2, 0, False)]:
        np.testing.assert_array_equal(logits(*way), whole)
