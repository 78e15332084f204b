"""Measures how fast this machine can read memory, and how fast it can multiply."""

from time import perf_counter

import numpy as np

from relume.backends import memory
from relume.backends.cpu.operands import address_of
from relume.backends.cpu.processor import Processor
from relume.backends.cpu.recording import Recording
from relume.formats.tensors import TensorType

BUFFER_BYTES = 2**30  # well beyond the last cache
MULTIPLY_ADDS = 2**30  # for each thread: some milliseconds


def measure_bandwidth(processor: Processor) -> float:
    """Bytes a second on the processor's threads, at the best number of streams a thread."""
    buffer = memory.reserve(BUFFER_BYTES)
    buffer.fill(1)
    trials = [(address_of(buffer), BUFFER_BYTES, streams) for streams in (1, 2, 4, 8) * 3]
    return BUFFER_BYTES / min(_seconds(processor, "read_memory", *arguments) for arguments in trials)


def measure_peak(processor: Processor, stored_as: TensorType) -> float:
    """Multiply-adds a second on the processor's threads, by the bare instruction that this type's products use."""
    operands = "BF16" if stored_as is TensorType.BF16 else "F32" if stored_as.is_float else "int8"
    zeros = np.zeros(64, np.uint8)  # for one group of activations
    seconds = min(_seconds(processor, f"multiply_only {operands}", address_of(zeros), MULTIPLY_ADDS) for _ in range(9))
    return processor.threads * MULTIPLY_ADDS / seconds


def _seconds(processor: Processor, kernel: str, *arguments: int) -> float:
    recording = Recording(Processor(processor.instruction_set, processor.threads))
    recording.call(kernel, *arguments)
    started = perf_counter()
    recording.replay()
    return perf_counter() - started
