"""`relume perplexity`: how well a model predicts a text, alone or beside a reference."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from relume.cli.documents import STANDARD_INPUT, read_all_input, read_file
from relume.cli.options import KVCacheType, LoadingOptions, ModelArgument, Precision, with_option_groups
from relume.cli.terminal import is_terminal, note
from relume.types.errors import InputError
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.cli.perplexity.measuring import Mean, Scores

DEFAULT_CONTEXT = 512
_FEWEST_TOKENS = 3  # the first may go unscored, and an error takes two


@with_option_groups
def perplexity(
    model: ModelArgument,
    text: Annotated[str, Argument(metavar="TEXT", help="A UTF-8 text file, or - for standard input.")],
    *,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="The reference to compare with, such as the unquantised model.")
    ] = None,
    context: Annotated[
        int | None, Option(help=f"The tokens in a window. Default: {DEFAULT_CONTEXT}.", min=2, show_default=False)
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="Read only this many of the text's tokens. Default: all.", min=_FEWEST_TOKENS)
    ] = None,
    loading: LoadingOptions,
    kv_cache_type: KVCacheType = "f16",
    precision: Precision = None,
) -> None:
    """Measure how well a model predicts a text, and how far it is from another model.

    --quantize, --kv-cache-type and --precision change MODEL alone, and the reference runs as it is stored.

    With either --precision, the reference runs in f32.

    This shows what quantising costs:

    relume perplexity NAME text.txt --quantize q4_k --against NAME
    """
    from relume.cli.perplexity.measuring import Windows, measure
    from relume.cli.perplexity.vetting import Candidate, encode_for_all
    from relume.loading.model import load_model
    from relume.runtime.properties import read_properties

    own = read_properties((), (), loading.properties() | {"kv_cache_type": kv_cache_type, "precision": precision}).load
    content = read_all_input() if text == STANDARD_INPUT else read_file(text, "TEXT")
    candidates = [Candidate.read(name, own) for name in (model, against) if name is not None]
    shortest = min(candidates, key=lambda each: each.context_length)
    size = context or min(DEFAULT_CONTEXT, shortest.context_length)
    require(
        size <= shortest.context_length,
        f"--context is {size:,}, but the context of {shortest.name} is {shortest.context_length:,} tokens; lower it",
    )
    tokens = encode_for_all(candidates, content, max_tokens)
    if len(tokens) < _FEWEST_TOKENS:
        raise InputError(
            f"the text is too short to measure; give at least {_FEWEST_TOKENS} tokens, or better thousands"
        )
    openings = [each.opening for each in candidates]
    if openings[0] != openings[-1]:
        note("warning: the models do not start a text with the same BOS token, which adds to the difference", dim=False)

    own = replace(own, max_context=size)
    # Where bf16 is the default, a reference left at it would hide what --precision bf16 costs.
    as_stored = replace(own, quantize=None, kv_cache_type="f16", precision="f32" if own.precision else None)
    models = [load_model(each.name, options) for each, options in zip(candidates, (own, as_stored), strict=False)]
    loading.report(next((each.report for each in models if each.report.cache == "miss"), models[0].report))
    windows = Windows(tokens, size, first=0 if all(openings) else 1)
    with _progress(windows.scored) as advance:
        scores = measure(models, openings, windows, advance)
    print(f"{'Tokens:':16}{windows.scored:,} scored, in windows of {size:,}")
    for label, value in _results(scores):
        print(f"{label + ':':16}{value}")


@contextmanager
def _progress(tokens: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    with Progress(
        "Scoring tokens",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not is_terminal("stderr"),
    ) as bar:
        task = bar.add_task("", total=tokens)
        yield lambda: bar.advance(task)


def _results(scores: "Scores") -> Iterator[tuple[str, str]]:
    yield "Perplexity", _exponential(scores.loss)
    if scores.reference_loss.count:
        yield "Reference", _exponential(scores.reference_loss)
        yield "Ratio", _exponential(scores.extra_loss)
        # Rounding can take a divergence of nearly nothing below 0.
        yield "KL divergence", f"{max(0.0, scores.divergence.value):.6f} ± {scores.divergence.error:.6f}"
        yield "Same top token", f"{scores.same_top.value:.2%} ± {scores.same_top.error:.2%}"


def _exponential(mean: "Mean") -> str:
    value = math.exp(mean.value) if mean.value < math.log(sys.float_info.max) else math.inf
    return f"{value:.4f} ± {value * mean.error:.4f}"
