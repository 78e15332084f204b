"""The bar that shows while pictures are encoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def tile_bar(tiles: int) -> Iterator[Callable[[int], None]]:
    columns = TextColumn("Encoding picture tiles"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bar:
        task = bar.add_task("", total=tiles)
        yield lambda done: bar.update(task, completed=done)
