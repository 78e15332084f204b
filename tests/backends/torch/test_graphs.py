"""`StreamCapture` on a stand-in for `torch.cuda`, whose graphs repeat recorded operators on the same memory."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import relume
from relume.backends.torch.graphs import StaticInputs, StreamCapture, recorder_for
from tests.support.recurrent import FRESH, LAYERS, Slots, chain, from_scratch, tokens_for
from tests.support.tiny_models import tiny_model


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator._schema.is_mutable:
            self.overwritten.append((arguments[0], arguments[0].clone()))
        result = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, keywords or {}, result))
        if self.breaks and operator == torch.ops.aten.index_copy_.default:  # once a cache has been written to
            raise RuntimeError("middle: operation not permitted when stream is capturing\nand pages of advice")
        return result

    def replay(self):
        for operator, arguments, keywords, result in self.calls:
            if not operator.is_view:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                    old.copy_(new)

    def pool(self):
        return self.pool_id


class Device:
    Graph = Graph

    def __init__(self):
        self.captures = []  # a weak reference to each graph, its pool and its stream
        self.stream = "the caller's"
        self.fails = lambda number: None  # or where that capture does: in its "beginning", its "middle" or its "end"

    def current_stream(self):
        return self.stream

    def set_stream(self, stream):
        self.stream = stream

    def Stream(self):
        """It can serve only captures: a cuBLAS workspace made on it outside one would not outlive an eviction."""
        return object()

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        assert not gc.isenabled()
        assert pool is None or any(alive() and used == pool for alive, used, _ in self.captures), "the pool is gone"
        graph.pool_id = pool or object()
        self.captures.append((weakref.ref(graph), graph.pool_id, stream))
        # As in `torch.cuda.graph`, the stream is put back only after a capture has both begun and ended.
        previous, self.stream, failure = self.stream, stream, self.fails(len(self.captures))
        if failure == "beginning":
            raise RuntimeError("beginning: already recording to this pool")
        graph.breaks = failure == "middle"
        try:
            with graph:
                yield
        finally:
            for tensor, before in reversed(graph.overwritten):  # a real capture computes nothing
                tensor.copy_(before)
            if failure:
                raise RuntimeError("end: operation failed due to a previous error during capture")
            self.stream = previous


@pytest.mark.parametrize(("family", "capacity"), [("llama", 1), ("qwen3_moe", 12)])
def test_replays_give_the_answers_of_running_op_by_op(family, capacity, tmp_path, monkeypatch):
    device, path = Device(), tiny_model(family).save(tmp_path)
    monkeypatch.setattr("relume.backends.torch.backend.recorder_for", lambda _: StreamCapture(device, "Graph"))
    prompts = ["Hello", "Why is the sky blue?", "One, two, three"]
    configs = [relume.GenerationConfig(max_new_tokens=count, ignore_eos=True) for count in (4, 8, 36)]

    def answers(capacity):
        small = relume.SchedulerConfig(num_kv_blocks=32)  # the stand-in copies all that a step writes to
        pipe = relume.ContinuousBatchingPipeline(path, small, device="TORCH:CPU", graph_cache_capacity=capacity)
        return [result.m_generation_ids for result in pipe.generate(prompts, configs)]

    assert answers(capacity) == answers(0)
    _, pools, streams = zip(*device.captures, strict=True)
    assert len(pools) == 3 and len(set(pools)) == len(set(map(id, streams))) == 1
    assert gc.isenabled()


@pytest.mark.parametrize(("failure", "first_to_fail"), [("beginning", 1), ("middle", 2), ("end", 1)])
def test_a_failed_capture_falls_back_with_one_warning(failure, first_to_fail, tmp_path, monkeypatch, caplog):
    device, path = Device(), tiny_model("lfm2").save(tmp_path)  # it has both keys and recurrent states
    device.fails = lambda number: failure if number >= first_to_fail else None
    monkeypatch.setattr("relume.backends.torch.backend.recorder_for", lambda _: StreamCapture(device, "Graph"))
    configs = [relume.GenerationConfig(max_new_tokens=count, ignore_eos=True) for count in (3, 5, 8)]

    def answers(capacity):
        small = relume.SchedulerConfig(num_kv_blocks=8, num_linear_attention_blocks=8)
        pipe = relume.ContinuousBatchingPipeline(path, small, device="TORCH:CPU", graph_cache_capacity=capacity)
        return [result.m_generation_ids for result in pipe.generate(["Hello", "Why?", "One, two"], configs)]

    assert answers(12) == answers(0)
    (warning,) = caplog.messages
    assert "op by op" in warning and f"The cause: {failure}: " in warning and "advice" not in warning
    assert len(device.captures) == first_to_fail and device.stream == "the caller's" and gc.isenabled()


@pytest.mark.parametrize("name", ["conv", "delta, tiled"])
@pytest.mark.parametrize("failure", [None, "middle", "end"])
def test_recording_a_step_advances_a_state_once(name, failure, plain, rng):
    plain.steps.recorder, layer = StreamCapture(device := Device(), "Graph"), LAYERS[name]
    device.fails = lambda number: failure
    slots, tokens, in_place = Slots(plain, layer), tokens_for(layer, rng, 4), chain(0, 0)
    slots.run((tokens[:1], chain(FRESH, 0)))
    token, expected = torch.empty(1, layer.width), from_scratch(plain, layer, tokens)
    graph = plain.steps.capture(lambda ops, table: slots.forward(ops, token, table), [in_place])
    for row in range(1, 4):
        token[0] = torch.tensor(tokens[row])
        np.testing.assert_allclose(graph.replay([in_place])[0], expected[row], atol=1e-6)


def test_the_unused_ends_of_several_long_tables_are_not_sent():
    inputs = StaticInputs([np.empty(size, np.int32) for size in (10**5, 4, 10**5, 8)], torch.device("cpu"))
    for tensor in inputs.tensors:
        tensor.fill_(-7)
    values = [np.arange(size, dtype=np.int32) + size for size in (5, 4, 6, 8)]
    inputs.fill(values)
    for tensor, array in zip(inputs.tensors, values, strict=True):
        assert tensor[: len(array)].tolist() == array.tolist() and (tensor[len(array) :] == -7).all()


def test_cuda_has_what_a_capture_calls():
    from inspect import signature

    assert isinstance(recorder_for(torch.device("cuda")), StreamCapture)
    signature(torch.cuda.graph).bind("graph", pool=None, stream=None, capture_error_mode="thread_local")
    assert {"pool", "replay"} <= set(dir(torch.cuda.CUDAGraph))
    assert {"current_stream", "set_stream", "Stream"} <= set(dir(torch.cuda))
