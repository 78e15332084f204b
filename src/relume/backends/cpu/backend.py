"""The CPU back end."""

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Forward, Inputs, Precision
from relume.backends.caches import CacheGroup, KVGroup
from relume.backends.cpu import _native, machine, operands, packing, storage
from relume.backends.cpu.adapters import CpuAdapter, CpuAdapterSlots
from relume.backends.cpu.operands import CpuRows
from relume.backends.cpu.ops import CpuOps
from relume.backends.cpu.processor import Processor
from relume.backends.cpu.recording import Immediate, Recording
from relume.backends.cpu.storage import CpuCache, CpuKVCache, CpuStateCache


class CpuGraph:
    """A recorded forward pass with its own buffers. The batch is data in them, so nothing is padded."""

    def __init__(self, processor: Processor, forward: Forward, largest: Inputs) -> None:
        self._recording = Recording(processor)
        inputs = [self._recording.input(like) for like in largest]
        self._inputs = [(_view(rows, like), rows.count.live) for rows, like in zip(inputs, largest, strict=True)]
        output: CpuRows = forward(CpuOps(self._recording), *inputs)
        self._output, self._output_rows = output.array(np.float32), output.count.live
        self.bytes = self._recording.bytes

    def replay(self, inputs: Inputs) -> NDArray[np.float32]:
        for (buffer, live), values in zip(self._inputs, inputs, strict=True):
            buffer[: len(values)] = values
            live[0] = len(values)
        self._recording.replay()
        return self._output[: self._output_rows[0]]


def _view(rows: CpuRows, like: NDArray[np.generic]) -> NDArray[np.generic]:
    return rows.buffer.data.view(like.dtype).reshape(like.shape)


class CpuBackend:
    layout = packing.LAYOUT
    prefers_bf16 = True  # some CPUs multiply it twice as fast, and all share one layout
    packed_size = staticmethod(packing.packed_size)
    pack = staticmethod(packing.pack)
    block_bytes = staticmethod(storage.block_bytes)
    matrix = staticmethod(operands.CpuMatrix)
    vector = staticmethod(operands.CpuVector)
    adapter = staticmethod(CpuAdapter)
    adapter_slots = staticmethod(CpuAdapterSlots)

    def __init__(self, threads: int | None = None, precision: Precision | None = None) -> None:
        self.processor = Processor(machine.choose_instruction_set(precision), machine.choose_threads(threads))

    def arithmetic(self) -> str:
        """The instruction set also decides the precision. NumPy, which makes rope's tables, has code for each CPU."""
        return f"{machine.kernels_digest()}, {self.processor.instruction_set}, {_native.cpu_model()}"

    def describe(self) -> str:
        threads = self.processor.threads
        return f"CPU ({self.processor.instruction_set}, {threads} thread{'s' * (threads > 1)})"

    def cache(self, group: CacheGroup, blocks: int, block_size: int) -> CpuCache:
        return CpuKVCache(group, blocks, block_size) if isinstance(group, KVGroup) else CpuStateCache(group, blocks)

    def copy_block(self, cache: CpuKVCache, source: int, target: int) -> None:
        cache.blocks[target] = cache.blocks[source]

    def block_content(self, cache: CpuCache, block: int) -> NDArray[np.uint8]:
        content: NDArray[np.uint8] = cache.blocks[block]
        return content

    def release_blocks(self, cache: CpuCache, blocks: range) -> None:
        cache.release(blocks)

    def capture(self, forward: Forward, largest: Inputs) -> CpuGraph:
        return CpuGraph(self.processor, forward, largest)

    def run(self, forward: Forward, inputs: Inputs) -> NDArray[np.float32]:
        recording = Immediate(self.processor)
        arguments = [recording.input(values) for values in inputs]
        for rows, values in zip(arguments, inputs, strict=True):
            _view(rows, values)[...] = values
        output: CpuRows = forward(CpuOps(recording), *arguments)
        return output.array(np.float32)
