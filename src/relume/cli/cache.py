"""`relume cache`: see and tend the model cache."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from relume.cli.options import CacheDir, cache_folder
from relume.cli.terminal import is_terminal, note, show_answer
from relume.loading.options import DEFAULT_CACHE_LIMIT, format_size, parse_size
from relume.types.errors import RelumeError

if TYPE_CHECKING:
    from relume.loading.store.cache import ModelCache
    from relume.loading.store.entry import Entry

app = typer.Typer(help="See and tend the cache of converted models.")


@app.command("list")
def list_entries(cache_dir: CacheDir = None) -> None:
    """Show the cached models, the most recently used first."""
    cache = _open(cache_dir)
    entries = cache.entries()
    if entries:
        print(f"{'ENTRY':8}  {'SIZE':>9}  {'LAST USED':16}  MODEL")
    for entry in entries:
        used = f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M}" if (time := entry.last_used()) else "never"
        show_answer(f"{_short_name(entry)}  {format_size(entry.size()):>9}  {used:16}  {_model(entry)}\n")
    print(f"{_summary([entry.size() for entry in entries])} in {cache.folder}")


@app.command()
def verify(cache_dir: CacheDir = None) -> None:
    """Read every byte, and remove the entries that are damaged. Exits with 1 if there were any."""
    cache = _open(cache_dir)
    entries, damaged = cache.entries(), 0
    for entry in entries:
        if is_terminal("stderr"):
            note(f"Reading {format_size(entry.size())}...")
        model, verdict = _model(entry), "sound"
        if not entry.is_sound():
            try:
                with entry.locked(timeout=0):
                    if not entry.is_sound():  # its writer may just have finished
                        entry.remove()
                        verdict, damaged = "damaged, and now removed", damaged + 1
            except TimeoutError:
                verdict = "being written"
        show_answer(f"{_short_name(entry)}  {model}: {verdict}\n")
    print(f"{damaged} of {len(entries)} damaged in {cache.folder}")
    if damaged:
        raise typer.Exit(1)


@app.command()
def prune(
    cache_dir: CacheDir = None,
    cache_limit: Annotated[
        str, typer.Option(help="The most to keep.", envvar="RELUME_CACHE_LIMIT")
    ] = DEFAULT_CACHE_LIMIT,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry, and the timed settings.")] = False,
) -> None:
    """Remove what interrupted loads left, then entries over the limit: outdated, then least recently used."""
    cache = _open(cache_dir)
    limit = 0 if everything else parse_size(cache_limit)
    removed = cache.prune(limit)
    if everything:
        from relume.loading.store.tunings import forget_tunings

        forget_tunings(cache.folder)
    left = [entry.size() for entry in cache.entries()]
    print(f"Removed {_summary(removed)}; {_summary(left)} left in {cache.folder}")
    if sum(left) > limit:
        raise RelumeError("Some entries are being written or are not yours to remove. Try later, or as their owner.")


def _open(cache_dir: Path | None) -> "ModelCache":
    from relume.loading.store.cache import ModelCache

    return ModelCache(cache_folder(cache_dir))


def _short_name(entry: "Entry") -> str:
    return entry.folder.name.removeprefix("relume-")[:8]


def _model(entry: "Entry") -> str:
    if not (manifest := entry.manifest()):
        return "(unfinished or damaged)"
    settings = manifest["settings"]
    traits = [trait for trait in (settings["part"], settings["quantize"], settings["layout"]) if trait]
    traits += ["from an older release"] if entry.is_outdated() else []
    return f"{manifest['model']} ({', '.join(traits)})"


def _summary(sizes: list[int]) -> str:
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'} ({format_size(sum(sizes))})"
