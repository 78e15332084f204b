"""Capture and replay: graphs of fixed shapes, whose inputs and output never move."""

import gc
import logging
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from relume.backends.backend import Inputs

log = logging.getLogger("relume")

Step: TypeAlias = Callable[[], Tensor]

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}
_ALIGNMENT = 4  # int32s; Triton compiles a kernel anew for a pointer that is no multiple of 16 bytes
_LONGEST_GAP = 1 << 14  # int32s; to send fewer than these costs less than another copy
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


class Recorder(Protocol):
    def record(self, step: Step) -> Step:
        """Gives a function that does the same work on the same memory, and does none of that work itself.

        `step` must have run before, as kernels are compiled at first use, which must not be in a capture.
        """


class Rerun:
    """For a device that has no graphs."""

    def record(self, step: Step) -> Step:
        return step


class StreamCapture:
    """Graphs in one memory pool, from `torch.cuda` or from `torch.npu`, which mirrors it.

    Once a capture has failed, no other is tried: the allocator may still count the pool as being recorded to.
    """

    def __init__(self, module: ModuleType, graph_class: str) -> None:
        self._module, self._graph_class = module, getattr(module, graph_class)
        self._stream: Any = None
        # A pool dies with its last graph and cannot be named again, so one graph outlives its eviction.
        self._latest: Any = None
        self._failed = False

    def record(self, step: Step) -> Step:
        if self._failed:
            return step
        try:
            return self._capture(step)
        except Exception as error:  # what was recorded up to there has not run, so the caches are as they were
            self._failed = True
            cause = error.__context__ or error  # ending a broken capture fails too, and says less
            log.warning(
                "A graph could not be captured, so steps that have none run op by op, which is slower. "
                "graph_cache_capacity=0 turns graphs off. The cause: %s",
                str(cause).strip().partition("\n")[0] or repr(cause),
            )
            return step

    def _capture(self, step: Step) -> Step:
        module = self._module
        if self._stream is None:
            self._stream = module.Stream()
        # This stream serves only captures. Destroying any graph frees its stream's cuBLAS workspace, which the others
        # can go on using only if it was allocated in a capture, and so lies in their pool.
        graph, pool = self._graph_class(), None if self._latest is None else self._latest.pool()
        with _capturing:
            collecting, previous = gc.isenabled(), module.current_stream()
            gc.disable()  # destroying a dead graph would break the capture
            try:
                with module.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
                    output = step()
            finally:
                if collecting:
                    gc.enable()
                module.set_stream(previous)  # `graph` does not, if the capture fails to begin or to end
        self._latest = graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def recorder_for(device: torch.device) -> Recorder:
    if device.type in _GRAPH_CLASSES:
        return StreamCapture(getattr(torch, device.type), _GRAPH_CLASSES[device.type])
    return Rerun()


class StaticInputs:
    """All inputs in one buffer, filled by few copies: one, and another after each large input with an unused end."""

    def __init__(self, largest: Inputs, device: torch.device) -> None:
        self._starts, size = [0] * len(largest), 0
        for index in sorted(range(len(largest)), key=lambda index: largest[index].size):
            self._starts[index] = size
            size += largest[index].size + -largest[index].size % _ALIGNMENT
        self._staged = np.zeros(size, np.int32)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self.bytes = self._buffer.nbytes
        self._arrays, self.tensors = [], []
        for start, like in zip(self._starts, largest, strict=True):
            place, kind = slice(start, start + like.size), torch.float32 if like.dtype.kind == "f" else torch.int32
            self._arrays.append(self._staged[place].view(like.dtype).reshape(like.shape))
            self.tensors.append(self._buffer[place].view(kind).view(like.shape))

    def fill(self, inputs: Inputs) -> None:
        used = []
        for start, array, values in zip(self._starts, self._arrays, inputs, strict=True):
            array[: len(values)] = values
            used.append((start, start + values.size))
        begin = end = 0
        for start, stop in sorted(used):
            if start - end > _LONGEST_GAP:
                self._send(begin, end)
                begin = start
            end = stop
        self._send(begin, end)

    def _send(self, begin: int, end: int) -> None:
        self._buffer[begin:end].copy_(torch.from_numpy(self._staged[begin:end]))
