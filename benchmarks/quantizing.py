"""Races quantize="q4_k" against llama.cpp's Q4_K_M: python benchmarks/quantizing.py FOLDER [SIZE] [--text FILE]

FOLDER is what models.py made. Both quantisers read the same F16 file, on the same threads, and write their result to
disk. Without --text, only size and time are measured. With it, Relume runs each result and scores it against the F16
file, so that the quantisers are all that differs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import gguf
import numpy as np
from models import quantise

from relume.backends.cores import default_threads
from relume.loading.model import load_model
from relume.loading.options import LoadOptions

Result = TypeVar("Result")


class Cost(NamedTuple):
    size: int  # of the weights alone
    seconds: float
    cpu_seconds: float


def timed(work: Callable[[], Result]) -> tuple[Result, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - wall, time.process_time() - cpu


def run_llama_cpp(source: Path, target: Path, threads: int) -> Cost:
    _, *times = timed(lambda: quantise(source, "Q4_K_M", target, threads))
    return Cost(sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(target).tensors), *times)


def run_relume(source: Path, options: LoadOptions) -> Cost:
    """A whole first load, with its tokenizer and tuning."""
    return Cost(*timed(lambda: load_model(source, options).weight_bytes))


def divergence(label: str, *arguments: object) -> float:
    command = [sys.executable, "-m", "relume", "perplexity", *map(str, arguments)]
    report = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    print(f"\n{label}\n{report}", end="", flush=True)
    return float(report.partition("KL divergence:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("size", nargs="?", default="1.7B", choices=("135M", "360M", "1.7B"))
    parser.add_argument("--text", type=Path, help="also measure the KL divergence, on this text")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--also", nargs="+", default=[], choices=("q8_0", "q4_0"), help="Relume's other choices")
    given = parser.parse_args()
    source = given.folder / f"smol{given.size}-f16.gguf"
    with source.open("rb") as file:  # so that neither is the first to read the disk
        while file.read(1 << 24):
            pass

    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        peer, cache = Path(scratch, "Q4_K_M.gguf"), Path(scratch, "cache")
        kinds = ["q4_k", *given.also]
        costs = {"Q4_K_M": run_llama_cpp(source, peer, given.threads)}
        for kind in kinds:
            costs[kind] = run_relume(source, LoadOptions(threads=given.threads, cache_dir=cache, quantize=kind))
        for kind, cost in costs.items():
            print(f"{kind}: {cost.size / 1e6:.1f} MB in {cost.seconds:.1f} s ({cost.cpu_seconds:.1f} s of CPU)")
        size, seconds, cpu = np.divide(costs["q4_k"], costs["Q4_K_M"])
        print(f"q4_k over Q4_K_M: size {size:.3f}, time {seconds:.2f}, CPU time {cpu:.2f}", flush=True)
        if given.text:
            shared = [given.text, "--against", source, "--max-tokens", given.max_tokens]
            shared += ["--threads", given.threads, "--cache-dir", cache]
            their_error = divergence("Q4_K_M", peer, *shared)
            errors = {kind: divergence(kind, source, *shared, "--quantize", kind) for kind in kinds}
            print(f"\nq4_k over Q4_K_M: KL divergence {errors['q4_k'] / their_error:.2f}")


if __name__ == "__main__":
    main()
