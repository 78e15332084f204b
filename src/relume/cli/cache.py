"""`relume cache`: see and tend the model cache and the prompt cache."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from relume.cli.options import CacheDir, cache_folder
from relume.cli.terminal import is_terminal, note, show_answer
from relume.loading.options import DEFAULT_CACHE_LIMIT, DEFAULT_PROMPT_CACHE_LIMIT, format_size, parse_size
from relume.types.errors import RelumeError

if TYPE_CHECKING:
    from relume.loading.store.cache import ModelCache
    from relume.loading.store.entry import Entry
    from relume.loading.store.prompt_files import PromptFiles
    from relume.loading.store.prompt_folder import PromptFolder

app = typer.Typer(help="See and tend the cache of converted models and of long prompts.")


@app.command("list")
def list_entries(cache_dir: CacheDir = None) -> None:
    """Show the cached models, and then the cached prompts of each, the most recently used first."""
    cache = _open(cache_dir)
    entries = cache.entries()
    if entries:
        _show_heading("ENTRY")
    for entry in entries:
        _show_row(_short_name(entry), entry.size(), entry.last_used(), _model(entry))
    print(f"{_summary([entry.size() for entry in entries])} in {cache.folder}")
    _list_prompts(_prompts(cache))


@app.command()
def verify(cache_dir: CacheDir = None) -> None:
    """Read every byte, and remove the entries and prompts' blocks that are damaged. Exits with 1 if there were any."""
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
    if _verify_prompts(_prompts(cache)) or damaged:
        raise typer.Exit(1)


@app.command()
def prune(
    cache_dir: CacheDir = None,
    cache_limit: Annotated[
        str, typer.Option(help="The most to keep.", envvar="RELUME_CACHE_LIMIT")
    ] = DEFAULT_CACHE_LIMIT,
    prompt_cache_limit: Annotated[
        str, typer.Option(help="The most to keep of prompts; 0 removes them all.", envvar="RELUME_PROMPT_CACHE_LIMIT")
    ] = DEFAULT_PROMPT_CACHE_LIMIT,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove every entry and prompt, and the timed settings.")
    ] = False,
) -> None:
    """Remove what interrupted loads left, then what is over a limit: outdated, then least recently used."""
    cache = _open(cache_dir)
    limit, prompt_limit = (0, 0) if everything else (parse_size(cache_limit), parse_size(prompt_cache_limit))
    removed = cache.prune(limit)
    if everything:
        from relume.loading.store.tunings import forget_tunings

        forget_tunings(cache.folder)
    left = [entry.size() for entry in cache.entries()]
    print(f"Removed {_summary(removed)}; {_summary(left)} left in {cache.folder}")
    _prune_prompts(_prompts(cache), prompt_limit)
    if sum(left) > limit:
        raise RelumeError("Some entries are being written or are not yours to remove. Try later, or as their owner.")


def _open(cache_dir: Path | None) -> "ModelCache":
    from relume.loading.store.cache import ModelCache

    return ModelCache(cache_folder(cache_dir))


def _prompts(cache: "ModelCache") -> "PromptFolder":
    from relume.loading.store.prompt_folder import PromptFolder

    return PromptFolder(cache.folder)


def _list_prompts(prompts: "PromptFolder") -> None:
    rows = [
        (max(each.last_used for each in stored) / 1e9, sum(each.size for each in stored), *_names(files))
        for files in prompts.models()
        if (stored := files.stored())
    ]
    if rows:
        print()
        _show_heading("PROMPTS")
        for last_used, size, name, model in sorted(rows, reverse=True):
            _show_row(name, size, last_used, model)
        print(f"{format_size(sum(size for _, size, *_ in rows))} of prompts in {prompts.path}")


def _verify_prompts(prompts: "PromptFolder") -> int:
    """Returns how many blocks were damaged."""
    total = 0
    for files in prompts.models():
        verdict = "not read"
        if files.is_this_format:
            total += (damaged := files.remove_damaged())
            verdict = (
                f"{damaged} {'block' if damaged == 1 else 'blocks'} damaged, and now removed" if damaged else "sound"
            )
        name, model = _names(files)
        show_answer(f"{name}  prompts of {model}: {verdict}\n")
    return total


def _prune_prompts(prompts: "PromptFolder", limit: int) -> None:
    if prompts.models():
        removed, left = prompts.prune(limit), prompts.size()
        print(f"Removed {format_size(removed)} of prompts; {format_size(left)} left in {prompts.path}")
        if left > limit:
            raise RelumeError(
                "Some prompts are being written or cannot be removed. End what writes them, and try again."
            )


def _names(files: "PromptFiles") -> tuple[str, str]:
    """The folder's short name, and its model's."""
    model = (files.label() or "(an unknown model)") if files.is_this_format else "(another release)"
    return files.folder.name.partition("-")[2][:8], model


def _show_heading(kind: str) -> None:
    print(f"{kind:8}  {'SIZE':>9}  {'LAST USED':16}  MODEL")


def _show_row(name: str, size: int, last_used: float, model: str) -> None:
    used = f"{datetime.fromtimestamp(last_used):%Y-%m-%d %H:%M}" if last_used else "never"
    show_answer(f"{name}  {format_size(size):>9}  {used:16}  {model}\n")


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
