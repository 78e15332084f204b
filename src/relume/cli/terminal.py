"""What the commands print: answers on standard output, all else on standard error."""

import logging
import sys
from typing import Literal

from relume.types.metrics import PerfMetrics, SDPerModelsPerfMetrics

# A terminal would obey these. They are shown as Unicode's pictures of them, or else as U+FFFD.
_CONTROLS = {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"}
_CONTROLS |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)


def is_terminal(stream: Literal["stdin", "stdout", "stderr"]) -> bool:
    file = getattr(sys, stream)
    return file is not None and bool(file.isatty())


def show_answer(piece: str) -> None:
    print(piece.replace("\r", "").translate(_CONTROLS) if is_terminal("stdout") else piece, end="", flush=True)


def note(message: str, dim: bool = True) -> None:
    line = " ".join(message.splitlines()).translate(_CONTROLS)
    print(f"\033[2m{line}\033[0m" if dim and is_terminal("stderr") else line, file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        note(f"warning: {record.getMessage()}" if is_warning else record.getMessage(), dim=not is_warning)


_HANDLER = _Notes()


def show_log(verbose: bool) -> None:
    logger = logging.getLogger("relume")
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def timings(metrics: PerfMetrics, drafts: SDPerModelsPerfMetrics | None = None) -> str:
    cached, speed = metrics.get_num_cached_tokens(), _tokens_a_second(metrics)
    summary = (
        f"prompt: {metrics.get_num_input_tokens()} tokens{f' ({cached} cached)' if cached else ''}"
        f" in {metrics.get_ttft().mean / 1000:.2f} s | "
        f"answer: {metrics.get_num_generated_tokens()} tokens{f' at {speed:.1f} tokens/s' if speed > 0 else ''}"
    )
    if drafts and drafts.get_num_draft_tokens():
        summary += f", {drafts.get_num_accepted_tokens()} of {drafts.get_num_draft_tokens()} drafts accepted"
    return summary


def _tokens_a_second(metrics: PerfMetrics) -> float:
    """After the first token. `get_throughput` counts every step alike, however many drafts it accepted."""
    times, counts = metrics.raw_metrics.m_new_token_times, metrics.raw_metrics.m_batch_sizes
    return 1000 * sum(counts[1:]) / (times[-1] - times[0]) if times and times[-1] > times[0] else 0.0
