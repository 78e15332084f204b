"""How well a step could be shared among many cores, found on one: python benchmarks/scaling.py MODEL...

The kernels cut their work as for 16 or 64 threads, and one thread does all of it, timing each round of tasks. What
lies between the rounds, or is one task, is serial. The speed-up is a projection: it takes a round's tasks to be equal,
charges each round an assumed wait, and knows no limit to memory's speed.
"""

import random
import sys
from statistics import median
from time import perf_counter
from unittest.mock import patch

import relume
from relume.backends.cpu.recording import Recording

ROUND_SECONDS = {16: 2e-6, 64: 6e-6}  # assumed: to start a round, and to learn that all threads have finished it
STEPS = 5
CASES = {"decode": (1, 512, True), "batch of 16": (16, 64, True), "prompt": (1, 512, False)}


def rehearse_step(pipeline: relume.ContinuousBatchingPipeline, threads: int) -> tuple[float, ...]:
    """The serial share, the shared rounds, the share in those of fewer tasks than threads, and the speed-up."""
    rounds: list[tuple[int, float]] = []
    with patch.object(Recording, "replay", lambda recording: rounds.extend(recording.rehearse(threads))):
        began = perf_counter()
        pipeline.step()
        whole = perf_counter() - began
    shared = [(tasks, seconds) for tasks, seconds in rounds if tasks > 1]
    serial = whole - sum(seconds for _, seconds in shared)
    narrow = sum(seconds for tasks, seconds in shared if tasks < threads)
    parallel = sum(seconds / tasks * -(-tasks // threads) + ROUND_SECONDS[threads] for tasks, seconds in shared)
    return serial / whole, len(shared), narrow / whole, whole / (serial + parallel)


def measure(pipeline: relume.ContinuousBatchingPipeline, case: tuple[int, int, bool], threads: int) -> list[float]:
    sequences, length, decoding = case
    config = relume.GenerationConfig(max_new_tokens=STEPS + 1 if decoding else 1, ignore_eos=True)
    steps = []
    while len(steps) < (STEPS if decoding else 2):
        if not pipeline.has_non_finished_requests():
            prompts = [random.choices(range(100, 30_000), k=length) for _ in range(sequences)]
            handles = [pipeline.add_request(index, prompt, config) for index, prompt in enumerate(prompts)]
            while decoding and not all(handle.can_read() for handle in handles):
                pipeline.step()
        steps.append(rehearse_step(pipeline, threads))
    return [median(figures) for figures in zip(*steps, strict=True)]


def main(models: list[str]) -> None:
    print("| Model | Step | Threads | Serial | Rounds | In rounds with too few tasks | Projected speed-up |")
    for model in models:
        pipeline = relume.ContinuousBatchingPipeline(model, relume.SchedulerConfig(max_num_batched_tokens=1024))
        for label, case in CASES.items():
            for threads in ROUND_SECONDS:
                serial, rounds, narrow, gain = measure(pipeline, case, threads)
                name = model.rpartition("/")[2].removesuffix(".gguf")
                print(f"| {name} | {label} | {threads} | {serial:.2%} | {rounds:.0f} | {narrow:.0%} | {gain:.0f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
