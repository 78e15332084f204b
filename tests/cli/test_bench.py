import re

from relume.backends.cpu import limits
from relume.cli.main import main


def test_bench_reports_three_rates_and_the_kernels(tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr(limits, "BUFFER_BYTES", 2**22)
    monkeypatch.setattr(limits, "MULTIPLY_ADDS", 2**20)
    assert main(["bench", str(tiny_llama), "--new-tokens", "4", "--sequences", "3", "--profile"]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"^(\w+) +[\d.]+ tokens/s", output, re.MULTILINE) == ["prompt", "decode", "batch"]
    assert re.search(r"weights read at [\d.]+ GB/s, \d+% of memory's [\d.]+ GB/s", output)
    assert re.search(r"\d+ billion multiply-adds/s, \d+% of the cores' \d+", output)
    assert re.search(r"^default \d streams?, prefetch \d+ bytes ahead", output, re.MULTILINE)
    assert output.count("linear F32") == output.count("attention") == 3


def test_clients_share_a_prompt_and_graphs_are_counted(relume_command, tiny_llama, monkeypatch):
    monkeypatch.setattr(limits, "BUFFER_BYTES", 2**22)
    monkeypatch.setattr(limits, "MULTIPLY_ADDS", 2**20)
    sizes = ("--prompt-tokens", 64, "--new-tokens", 2, "--sequences", 2, "--rounds", 2, "--threads", 1)
    shown = relume_command("bench", tiny_llama, "--clients", 4, *sizes).out
    # In every round, three of the four find 64 of their 72 tokens.
    assert re.search(
        r"^clients +[\d.]+ tokens/s  4 at once, sharing 64 tokens: 67% of the prompts", shown, re.MULTILINE
    )
    assert re.search(r"graphs  hits: [1-9]\d+, captures: 2, evictions: 0", shown)
    monkeypatch.setenv("RELUME_GRAPH_CACHE_CAPACITY", "0")
    assert "hits: 0, captures: 0" in relume_command("bench", tiny_llama, *sizes).out


def test_bench_refuses_a_prompt_beyond_the_context(tiny_llama, capsys):
    assert main(["bench", str(tiny_llama), "--max-context", "100"]) == 1
    assert "needs 513 tokens of context, but there are 100" in capsys.readouterr().err
