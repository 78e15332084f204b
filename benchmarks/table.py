"""Run the races of docs/performance.md, print its table and draw its chart: python benchmarks/table.py FOLDER CHART

FOLDER is what models.py made. It takes 20 to 30 minutes on two cores.
"""

import sys
from pathlib import Path

from race import race

PEERS = ["llama.cpp", "llama.cpp+flash", "openvino"]
RACES = [
    *(("single", f"smol360M-{kind}") for kind in ("Q4_0", "Q4_K_M", "Q8_0", "f16")),
    ("single", "qwen3-0.6b-shape-Q4_K_M"),
    ("single", "qwen3.5-0.8b-shape-Q4_K_M"),
    ("single", "smol135M-Q4_0"),
    ("batch", "smol360M-Q4_0"),
    ("batch", "qwen3-0.6b-shape-Q4_K_M"),
    ("batch", "qwen3.5-0.8b-shape-Q4_K_M"),
    ("long", "smol135M-Q4_0"),
    ("shared", "smol135M-Q4_0"),
]
NOT_FOR_OPENVINO = {"smol360M-Q4_K_M", "qwen3.5-0.8b-shape-Q4_K_M"}  # it fails to load them


def draw(ratios: dict[str, tuple[float, float | None]], chart: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 0.42 * len(ratios) + 1), layout="constrained")
    for index, peer in enumerate(["llama.cpp", "OpenVINO GenAI"]):
        known = {row + 0.4 * index - 0.2: pair[index] for row, pair in enumerate(ratios.values()) if pair[index]}
        axes.bar_label(axes.barh(list(known), list(known.values()), 0.38, label=peer), fmt=" %.1f", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(xlabel="Relume's speed as a multiple of the peer's", ylim=(len(ratios) - 0.4, -0.6))
    axes.legend()
    figure.savefig(chart, metadata={"Date": None})


def main(folder: Path, chart: Path) -> None:
    print("| Workload | File | Relume | llama.cpp | Ratio | OpenVINO | Ratio | Peak MiB: Relume, llama.cpp |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    ratios = {}
    for workload, file in RACES:
        peers = PEERS[:2] if file in NOT_FOR_OPENVINO else PEERS
        medians = race(workload, str(folder / f"{file}.gguf"), ["relume", *peers], rounds=3)
        ours, llamas = medians["relume"], [medians[peer] for peer in PEERS[:2]]
        memory = f"{ours.pop('MiB'):.0f}, {min(each['MiB'] for each in llamas):.0f}"
        for figure, rate in ours.items():
            llama, openvino = max(each[figure] for each in llamas), medians.get("openvino", {}).get(figure)
            ratios[f"{workload}, {figure}: {file}"] = rate / llama, openvino and rate / openvino
            cells = [f"{peer:.1f} | {rate / peer:.2f}" if peer else "- | -" for peer in (llama, openvino)]
            print(f"| {workload}, {figure} | {file} | {rate:.1f} | {' | '.join(cells)} | {memory} |", flush=True)
    draw(ratios, chart)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
