"""The `relume` command."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from relume import __version__
from relume.cli import cache
from relume.cli.batch.command import batch
from relume.cli.bench.command import bench
from relume.cli.chat.command import chat
from relume.cli.embed.command import embed
from relume.cli.generate import generate
from relume.cli.help_pages import finish_help
from relume.cli.info import info
from relume.cli.models import models
from relume.cli.perplexity.command import perplexity
from relume.cli.serve import serve
from relume.cli.terminal import note
from relume.cli.writing_errors import STANDARD_OUTPUT, NamedOutput
from relume.types.errors import RelumeError

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141  # the last two are what a shell reports for those signals

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for command in (generate, chat, batch, embed, serve, info, models, bench, perplexity):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"relume {__version__}")
        raise typer.Exit


@app.callback()
def _relume(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run language models on your own hardware."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A fault that is not Relume's own is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    if _is_our_process():  # a last search for garbage would be a tenth of a short run
        atexit.register(gc.freeze)
    given = list(sys.argv[1:] if arguments is None else arguments)
    output: Any = sys.stdout if sys.stdout is None or sys.stdout.isatty() else NamedOutput(sys.stdout)
    try:
        with redirect_stdout(output):
            status = _run(given or ["--help"])
            print(end="", flush=True)
    except (KeyboardInterrupt, typer.Abort):
        note("", dim=False)
        return INTERRUPTED
    except BrokenPipeError:
        _drop_output()
        return PIPE_CLOSED
    except typer.TyperException as error:
        path = misused.command_path if (misused := getattr(error, "ctx", None)) else "relume"
        return _fail(f"{error.format_message()} See `{path} --help`.", MISUSED)
    except RelumeError as error:
        return _fail(str(error))
    except OSError as error:
        if error.filename in (None, STANDARD_OUTPUT):
            _drop_output()
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    except MemoryError:
        return _fail("out of memory; take a smaller model, or try --quantize q4_k or --max-context")
    return status


def _run(arguments: list[str]) -> int:
    command = typer.main.get_command(app)
    if {"-h", "--help"} & set(arguments):
        finish_help(command)
    try:
        with command.make_context("relume", arguments) as context:
            command.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def _is_our_process() -> bool:
    """A program that calls `main` may count on the last search for garbage, to flush the files that it left open."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return (script.parent if script.stem == "__main__" else script).stem == "relume"


def _fail(message: str, status: int = FAILED) -> int:
    note(f"error: {message}", dim=False)
    return status


def _drop_output() -> None:
    """Python flushes standard output on exit, and would report the same failure again."""
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
