"""What the prompt cache gains after a restart, and what writing it costs running requests.

    python benchmarks/prompt_cache.py MODEL [TOKENS [ROUNDS]]

TOKENS is the prefix's length, by default 8,000. The cache goes in a temporary folder, so TMPDIR chooses the disk.
Linux only. With the defaults it computes as much as ten cold prompts.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import relume

QUESTION_TOKENS, ANSWER_TOKENS = 16, 32
START = """
import json, sys, time, relume
model, cache, prompt, length = json.load(sys.stdin)
with relume.LLMPipeline(model, cache_dir=cache, prompt_cache=True) as pipeline:
    asked = time.time()
    result = pipeline.generate([prompt], max_new_tokens=length, ignore_eos=True, do_sample=False, logprobs=1)
waited, cached = result.perf_metrics.get_ttft().mean / 1000, result.perf_metrics.get_num_cached_tokens()
print(json.dumps([asked, waited, cached, [list(map(int, result.tokens[0])), float(result.scores[0])]]))
"""


def random_tokens(count: int) -> list[int]:
    return random.choices(range(100, 300), k=count)


def forget_pages(cache: str) -> None:
    """Take the prompts out of the system's file cache, as a reboot would."""
    os.sync()
    for path in Path(cache).glob("relume-prompts-*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(model: str, cache: str, prompt: list[int]) -> tuple[float, float, int, object]:
    """The seconds to the first token from the request and from the process's start, the cached tokens, the answer."""
    began, given = time.time(), json.dumps([model, cache, prompt, ANSWER_TOKENS])
    done = subprocess.run([sys.executable, "-c", START], input=given, text=True, stdout=subprocess.PIPE, check=True)
    asked, waited, cached, answer = json.loads(done.stdout)
    return waited, asked - began + waited, cached, answer


def restarts(model: str, cache: str, tokens: int, rounds: int) -> None:
    prompt = random_tokens(tokens + QUESTION_TOKENS)
    cold = start(model, cache, prompt)
    runs = {"Cold": [cold], "Files in memory": [], "Files on disk": []}
    for _ in range(rounds):
        runs["Files in memory"].append(start(model, cache, prompt))
        forget_pages(cache)
        runs["Files on disk"].append(start(model, cache, prompt))
    print("| Start | Cached tokens | First token, s | Sooner | From the process's start, s | Sooner | Same answer |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, each in runs.items():
        waited, whole, cached = (statistics.median(run[column] for run in each) for column in range(3))
        times = f"{waited:.2f} | {cold[0] / waited:.1f}x | {whole:.2f} | {cold[1] / whole:.1f}x"
        print(f"| {name} | {cached:,.0f} | {times} | {all(run[3] == cold[3] for run in each)} |", flush=True)


def work(pipeline: relume.LLMPipeline, prompts: list[list[int]]) -> float:
    """The seconds for new prompts and their answers. The first ones decode while the later ones are written."""
    os.sync()  # so that no run pays for the one before
    began = time.perf_counter()
    pipeline.generate(prompts, max_new_tokens=ANSWER_TOKENS, ignore_eos=True, do_sample=False)
    return time.perf_counter() - began


def writing(model: str, cache: str, tokens: int, rounds: int) -> None:
    """Prompts of an eighth of the length: they are computed faster, so writing is a larger share."""
    ratios, length = [], max(256, tokens // 8)
    for turn in range(4 * rounds):
        prompts, seconds = [random_tokens(length) for _ in range(3)], {}
        for writes in (turn % 2 == 0, turn % 2 == 1):
            with relume.LLMPipeline(model, cache_dir=cache, prompt_cache=writes) as pipeline:
                pipeline.generate([random_tokens(8)], max_new_tokens=2)  # records the graph
                seconds[writes] = work(pipeline, prompts)
        ratios.append(seconds[True] / seconds[False] - 1)
    print(
        f"\nWriting slows three requests of {length:,} tokens by {statistics.median(ratios):+.1%} "
        f"(the median of {len(ratios)} interleaved pairs, from {min(ratios):+.1%} to {max(ratios):+.1%})"
    )


def main(model: str, tokens: int = 8000, rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as cache:
        relume.LLMPipeline(model, cache_dir=cache).close()  # so that the cold start converts nothing
        restarts(model, cache, tokens, rounds)
        writing(model, cache, tokens, rounds)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
