"""The PyTorch back end."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relume.backends.adapters import Updates
from relume.backends.backend import Draw, Drawn, Forward, Graph, Inputs, PackedRows
from relume.backends.caches import CacheGroup, KVGroup
from relume.backends.torch import sampling, storage
from relume.backends.torch.adapters import TorchAdapter, TorchAdapterSlots, to_device
from relume.backends.torch.blocks import WIDENED
from relume.backends.torch.device import describe, free_memory, release_unused, require_triton, using
from relume.backends.torch.graphs import StaticInputs, Step, recorder_for
from relume.backends.torch.ops import TorchOps
from relume.backends.torch.storage import TorchKVCache, TorchStateCache
from relume.backends.torch.weights import TorchMatrix, float_matrix, quantised_matrix
from relume.formats.tensors import TensorType
from relume.types.errors import ConfigError

log = logging.getLogger("relume")

_MAX_THREADS = 1024


def _computing(device: torch.device) -> AbstractContextManager[None]:
    return using(device, "a step", "set a smaller cache_size, or lower max_num_batched_tokens")


def _loading(device: torch.device) -> AbstractContextManager[None]:
    return using(device, "the model's weights", "free some, or use a smaller or quantised model")


class TorchSteps:
    """Runs forward passes, and leaves their results on the device."""

    def __init__(self, device: torch.device, ops: Callable[[bool], TorchOps]) -> None:
        self.device, self.ops, self.recorder = device, ops, recorder_for(device)

    def capture(self, forward: Forward, largest: Inputs) -> "TorchGraph":
        with _computing(self.device):
            return TorchGraph(self, forward, largest)

    def run(self, forward: Forward, inputs: Inputs) -> Tensor:
        with _computing(self.device):
            columns = (each[:, None] if each.ndim == 1 and each.dtype.kind == "f" else each for each in inputs)
            tensors = [torch.tensor(np.ascontiguousarray(each), device=self.device) for each in columns]
            output: Tensor = forward(self.ops(False), *tensors)
            return output


class TorchGraph:
    """Its first replay runs op by op, and then records. No step may run twice, as it may update a state in place."""

    def __init__(self, steps: TorchSteps, forward: Forward, largest: Inputs) -> None:
        self._device, self._recorder = steps.device, steps.recorder
        self._inputs = StaticInputs(largest, steps.device)
        self._step = partial(forward, steps.ops(True), *self._inputs.tensors)
        self._replay: Step | None = None
        self.bytes = self._inputs.bytes  # its activations lie in a pool that all graphs share

    def replay(self, inputs: Inputs) -> Tensor:
        with _computing(self._device):
            self._inputs.fill(inputs)
            if self._replay:
                return self._replay()
            output: Tensor = self._step()
            self._replay = self._recorder.record(self._step)
            return output


class TorchBackend:
    """With `triton`, weights stay quantised and Relume's kernels run; without, all is plain PyTorch."""

    layout = "torch-1"  # rows as the file stores them; the device takes them apart faster than a disk could be read
    prefers_bf16 = False

    def __init__(self, device: torch.device, threads: int | None = None, triton: bool = False) -> None:
        self._device, self._triton, self._noted = device, triton, set[TensorType]()
        self.needs_warm_up = triton or device.type != "cpu"
        ops = TorchOps
        if triton:
            require_triton(device)
            from relume.backends.torch.kernels.ops import TritonOps

            ops = TritonOps
        self.steps = TorchSteps(device, ops)
        release_unused(device)  # or the weights would be cut from a closed pipeline's KV pool, and hold all of it
        if threads and device.type == "cpu":
            if threads > _MAX_THREADS:
                raise ConfigError(f"threads must be from 1 to {_MAX_THREADS}, not {threads}")
            torch.set_num_threads(threads)  # for the whole process

    def describe(self) -> str:
        return f"{describe(self._device)} (PyTorch {torch.__version__}{', Triton' * self._triton})"

    def free_memory(self) -> int | None:
        return free_memory(self._device)

    def needs_rectangular_table(self, group: CacheGroup) -> bool:
        """Plain attention does, and latent or sparse attention is plain on every device."""
        return isinstance(group, KVGroup) and bool(not self._triton or group.latent_size or group.note_size)

    def packed_size(self, stored_as: TensorType, rows: int, columns: int) -> int:
        return rows * stored_as.row_bytes(columns)

    def pack(self, stored_as: TensorType, rows: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
        out.reshape(rows.shape)[...] = rows

    def matrix(self, parts: Sequence[PackedRows]) -> TorchMatrix:
        for kind in {part.type for part in parts} - self._noted:
            self._noted.add(kind)
            if kind in WIDENED if self._triton else not kind.is_float:
                form = "wider codes" if self._triton else "floats"
                log.warning(
                    "%s weights are expanded to %s on %s, and take more memory.", kind.name, form, self.describe()
                )
        with _loading(self._device):
            return (quantised_matrix if self._triton else float_matrix)(parts, self._device)

    def vector(self, values: NDArray[np.float32]) -> Tensor:
        with _loading(self._device):
            return torch.tensor(values.ravel(), dtype=torch.float32, device=self._device)

    def adapter(self, updates: Updates) -> TorchAdapter:
        with using(self._device, "an adapter", "set a smaller cache_size"):
            return to_device(updates, self._device)

    def adapter_slots(self) -> TorchAdapterSlots:
        return TorchAdapterSlots()

    def block_bytes(self, group: CacheGroup, block_size: int) -> int:
        return storage.block_bytes(group, block_size)

    def cache(self, group: CacheGroup, blocks: int, block_size: int) -> TorchKVCache | TorchStateCache:
        gib = blocks * self.block_bytes(group, block_size) / 2**30
        with using(self._device, f"a KV cache of {gib:.1f} GiB", "set a smaller cache_size or num_kv_blocks"):
            if isinstance(group, KVGroup):
                return TorchKVCache(group, blocks, block_size, self._device)
            return TorchStateCache(group, blocks, self._device)

    def copy_block(self, cache: TorchKVCache, source: int, target: int) -> None:
        cache.copy_block(source, target)

    def release_blocks(self, cache: TorchKVCache | TorchStateCache, blocks: range) -> None:
        cache.release(blocks)

    def capture(self, forward: Forward, largest: Inputs) -> Graph[NDArray[np.float32]]:
        """Runs op by op. Launches matter only in decoding steps, and those are captured through `steps`."""
        return SimpleNamespace(replay=partial(self.run, forward), bytes=0)

    def run(self, forward: Forward, inputs: Inputs) -> NDArray[np.float32]:
        return self.steps.run(forward, inputs).cpu().numpy()

    def read_logits(self, logits: Tensor, draws: Sequence[Draw | None]) -> Sequence[NDArray[np.float32] | Drawn]:
        with _computing(self._device):
            return sampling.read_logits(logits, draws)
