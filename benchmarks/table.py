"""Run the races of docs/performance.md, and print its table, from which chart.py draws.

    python benchmarks/table.py FOLDER [--rounds N] [--files NAME ...]

FOLDER is what models.py made. ik_llama.cpp takes part if IK_BIN is set. Three rounds take an hour or more on two cores.
"""

import argparse
import os
from pathlib import Path

from race import race

# Each peer's settings, of which the better counts.
PEERS = {"llama.cpp": ["llama.cpp", "llama.cpp+flash"], "ik_llama.cpp": ["ik", "ik+rtr"], "OpenVINO": ["openvino"]}
LLAMA, IK, OPENVINO = PEERS
# OpenVINO loads only some of the files, and ik_llama.cpp's programs have no shared prefix.
RACES = [
    *(("single", f"smol1.7B-{kind}", [LLAMA, IK]) for kind in ("Q4_K_M", "IQ4_XS", "BF16")),
    *(("single", f"smol{name}", [LLAMA, IK, OPENVINO]) for name in ("1.7B-Q8_0", "360M-Q4_0", "360M-f16")),
    ("single", "qwen3.5-0.8b-shape-Q4_K_M", [LLAMA]),
    ("batch", "smol1.7B-Q4_K_M", [LLAMA, IK]),
    ("batch", "smol360M-Q4_0", [LLAMA, IK, OPENVINO]),
    ("batch", "qwen3.5-0.8b-shape-Q4_K_M", [LLAMA]),
    ("long", "smol135M-Q4_0", [LLAMA, IK, OPENVINO]),
    ("shared", "smol135M-Q4_0", [LLAMA, OPENVINO]),
]


def main() -> None:
    files = sorted({file for _, file, _ in RACES})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", nargs="+", choices=files, default=files, help="run only these files' races")
    args = parser.parse_args()

    print(f"| Workload | File | Relume | {' | '.join(PEERS)} | Ratio to the best | Peak MiB: Relume, llama.cpp |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for workload, file, peers in RACES:
        if file not in args.files:
            continue
        engines = {peer: PEERS[peer] for peer in peers if peer != IK or "IK_BIN" in os.environ}
        entrants = ["relume", *(engine for settings in engines.values() for engine in settings)]
        medians = race(workload, str(args.folder / f"{file}.gguf"), entrants, args.rounds)
        ours = medians["relume"]
        memory = f"{ours.pop('MiB'):.0f}, {min(medians[engine]['MiB'] for engine in PEERS[LLAMA]):.0f}"
        for figure, rate in ours.items():
            rates = {peer: max(medians[engine][figure] for engine in settings) for peer, settings in engines.items()}
            ratio = rate / max(rates.values())
            cells = " | ".join(f"{rates[peer]:.1f}" if peer in rates else "-" for peer in PEERS)
            print(f"| {workload}, {figure} | {file} | {rate:.1f} | {cells} | {ratio:.2f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
