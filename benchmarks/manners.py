"""How the engine shares a machine, and bears a long queue: python benchmarks/manners.py MODEL"""

import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier

from engines import CACHE_DIR, random_tokens

import relume

RUN_SECONDS = 4


def open_pipeline(model: str) -> relume.ContinuousBatchingPipeline:
    pipeline = relume.ContinuousBatchingPipeline(model, cache_dir=CACHE_DIR)
    pipeline.generate([random_tokens(8)], relume.GenerationConfig(max_new_tokens=2))
    return pipeline


def decode(model: str, everyone_ready: Barrier, rates: multiprocessing.SimpleQueue) -> None:
    pipeline, config = open_pipeline(model), relume.GenerationConfig(max_new_tokens=32, ignore_eos=True)
    everyone_ready.wait()
    began, tokens = time.perf_counter(), 0
    while time.perf_counter() - began < RUN_SECONDS:
        tokens += len(pipeline.generate([random_tokens(1)], config)[0].m_generation_ids[0])
    rates.put(tokens / (time.perf_counter() - began))


def rates_of(model: str, count: int) -> list[float]:
    everyone_ready, rates = multiprocessing.Barrier(count), multiprocessing.SimpleQueue()
    for _ in range(count):
        multiprocessing.Process(target=decode, args=(model, everyone_ready, rates)).start()
    return [rates.get() for _ in range(count)]


def main(model: str) -> None:
    pipeline = open_pipeline(model)
    began = time.process_time()
    time.sleep(2)
    print(f"idle for 2 s after a request: {(time.process_time() - began) * 1000:.1f} ms of CPU")

    (alone,), pair = rates_of(model, 1), rates_of(model, 2)
    print(f"two processes keep {pair[0] / alone:.0%} and {pair[1] / alone:.0%} of {alone:.1f} tokens/s")

    config, costs = relume.GenerationConfig(max_new_tokens=1), []
    for count in (1000, 10_000):
        began = time.perf_counter()
        pipeline.generate([random_tokens(1) for _ in range(count)], config)
        costs.append(time.perf_counter() - began)
    print(f"1,000 queued prompts take {costs[0]:.2f} s, and 10,000 take {costs[1] / costs[0]:.1f} times that")


if __name__ == "__main__":
    main(sys.argv[1])
