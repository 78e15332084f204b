"""Measures how fast this machine's memory can be read."""

from time import perf_counter

from relume.backends import memory
from relume.backends.cpu.operands import address_of
from relume.backends.cpu.recording import Processor, Recording

BUFFER_BYTES = 2**30  # well beyond the last cache


def measure_bandwidth(processor: Processor) -> float:
    """Bytes a second on the processor's threads, at the best number of streams a thread."""
    buffer = memory.reserve(BUFFER_BYTES)
    buffer.fill(1)
    times = []
    for streams in (1, 2, 4, 8) * 3:
        recording = Recording(Processor(processor.instruction_set, processor.threads))
        recording.call("read_memory", address_of(buffer), BUFFER_BYTES, streams)
        started = perf_counter()
        recording.replay()
        times.append(perf_counter() - started)
    return BUFFER_BYTES / min(times)
