"""Draw the README's picture from the tables of races in the docs, so that the two cannot disagree.

python benchmarks/chart.py docs/performance.md docs/races.svg
"""

import sys
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

COLOURS = {"Relume": "#d9480f", "llama.cpp": "#adb5bd", "ik_llama.cpp": "#495057", "OpenVINO": "#74a9cf"}
# The workload and file of each race that is drawn, and its caption.
CAPTIONS = {
    ("single, prompt", "smol1.7B-Q4_K_M"): "Prompt\n1.7B Q4_K_M",
    ("single, decode", "smol1.7B-Q4_K_M"): "Decoding\n1.7B Q4_K_M",
    ("single, prompt", "smol360M-Q4_0"): "Prompt\n360M Q4_0",
    ("single, decode", "smol360M-Q4_0"): "Decoding\n360M Q4_0",
    ("batch, decode", "smol360M-Q4_0"): "16 at once\n360M Q4_0",
    ("single, prompt", "smol360M-f16"): "Prompt\n360M F16",
    ("single, decode", "smol360M-f16"): "Decoding\n360M F16",
}
HEADER = f"| Workload | File | {' | '.join(COLOURS)} |"

Races = dict[tuple[str, str], dict[str, float]]


def read_races(page: str) -> dict[str, Races]:
    """Each engine's rate in each race, by the heading of every section that has a table from table.py."""
    sections = {}
    for section in page.split("\n### "):
        if HEADER not in section:
            continue
        heading = section.partition("\n")[0]
        table = section[section.index(HEADER) :].partition("\n\n")[0]
        races = sections[heading] = {}
        for line in table.splitlines()[2:]:
            workload, file, *cells = (cell.strip() for cell in line.strip("|").split("|"))
            rates = zip(COLOURS, cells, strict=False)
            races[workload, file] = {engine: float(rate) for engine, rate in rates if rate != "-"}
    return sections


def draw_cpu(axes: Axes, cpu: str, races: Races) -> None:
    width, captions = 0.22, []
    for place, (race, caption) in enumerate(CAPTIONS.items()):
        rates = races[race]
        best_peer = max(rate for engine, rate in rates.items() if engine != "Relume")
        for index, (engine, rate) in enumerate(rates.items()):
            middle = place + (index - (len(rates) - 1) / 2) * width
            bar = axes.bar(middle, rate / max(rates.values()), width * 0.92, color=COLOURS[engine], label=engine)
            axes.bar_label(bar, [f"{rate:.0f}"], fontsize=7)
        axes.text(place, 1.22, f"{rates['Relume'] / best_peer:.1f}x", ha="center", weight="bold", fontsize=10)
        captions.append(caption)
    axes.set(ylim=(0, 1.42), yticks=[])
    axes.set_ylabel(cpu, fontsize=9)
    axes.set_xticks(range(len(captions)), captions, fontsize=8)
    axes.spines[["top", "left", "right"]].set_visible(False)


def main(page: Path, chart: Path) -> None:
    sections = read_races(page.read_text(encoding="utf-8"))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "relume"})  # the same file each time
    size = (9, 1.2 * len(sections) + 0.8)
    figure, rows = pyplot.subplots(len(sections), sharex=True, squeeze=False, figsize=size, layout="constrained")
    for [axes], (cpu, races) in zip(rows, sections.items(), strict=True):
        draw_cpu(axes, cpu, races)
    bars, engines = axes.get_legend_handles_labels()
    legend = dict(zip(engines, bars, strict=True))
    title = "SmolLM2 on two cores, in tokens a second, with Relume's ratio to the best peer"
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False, fontsize=9, title=title)
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
