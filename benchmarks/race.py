"""Race Relume against its peers on one workload, taking turns, each run in a new process.

    python race.py single smol360M-Q4_0.gguf --at-least prompt=2 decode=1.3

Prints each engine's median rates and peak memory, then Relume's ratio to the best peer, figure by figure.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from engines import WORKLOADS

RUNNER = Path(__file__).with_name("engines.py")


def run_once(engine: str, workload: str, model: str) -> dict[str, float]:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as log:
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, RUNNER, engine, workload, model], stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        log.seek(0)
        if status:
            raise SystemExit(f"{engine} failed: {log.read()[-2000:].strip()}")
        figures = json.loads(output.readlines()[-1]) or {"starts": 60 / seconds}
    return figures | {"MiB": usage.ru_maxrss / 1024}


def race(workload: str, model: str, engines: list[str], rounds: int) -> dict[str, dict[str, float]]:
    """Each engine's median of each figure."""
    if workload == "start":  # fill the model cache and the system's file cache
        for engine in engines:
            run_once(engine, workload, model)
    runs = [{engine: run_once(engine, workload, model) for engine in engines} for _ in range(rounds)]
    return {
        engine: {figure: statistics.median(run[engine][figure] for run in runs) for figure in runs[0][engine]}
        for engine in engines
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("model")
    parser.add_argument(
        "--engines", nargs="+", default=["relume", "llama.cpp", "llama.cpp+flash"], help="also: openvino, ik, ik+rtr"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--at-least", nargs="+", default=[], metavar="FIGURE=RATIO", help="exit 1 below these ratios")
    args = parser.parse_args()

    medians = race(args.workload, args.model, args.engines, args.rounds)
    for engine, figures in medians.items():
        print(f"{engine:16}", "  ".join(f"{figure} {value:.1f}" for figure, value in figures.items()))

    ours = medians.pop("relume", None)
    if ours and medians:
        ratios = {
            figure: ours[figure] / max(peer[figure] for peer in medians.values()) for figure in ours if figure != "MiB"
        }
        print(
            f"{args.workload} {Path(args.model).stem}:",
            ", ".join(f"{figure} {ratio:.2f}x" for figure, ratio in ratios.items()),
        )
        wanted = (item.split("=") for item in args.at_least)
        sys.exit(any(ratios[figure] < float(ratio) for figure, ratio in wanted))


if __name__ == "__main__":
    main()
