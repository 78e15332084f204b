import pytest

from relume.cli.terminal import timings
from relume.engine.request import RequestStats, StepRecord
from relume.runtime.timings import perf_metrics
from relume.types.metrics import LoadReport


@pytest.mark.parametrize(
    ("steps", "ending"),
    [
        ([], "0 tokens"),
        ([(1.0, 1)], "1 tokens"),
        ([(1.0, 1), (1.1, 1), (1.5, 1)], "3 tokens at 4.0 tokens/s"),
        ([(1.0, 1), (1.1, 1), (1.25, 6)], "8 tokens at 28.0 tokens/s"),
    ],
)
def test_the_speed_is_tokens_over_time_also_with_drafts(steps, ending):
    stats = RequestStats(5, generated_tokens=sum(tokens for _, tokens in steps))
    stats.steps += [StepRecord(ended, 0.0, 0.0, tokens) for ended, tokens in steps]
    assert timings(perf_metrics([stats], [], 0.0, LoadReport())).endswith(f"answer: {ending}")
