"""`relume chat`: a conversation in the terminal."""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from relume.cli.options import (
    ChatOptions,
    GenerationOptions,
    ModelArgument,
    ModelOptions,
    template_property,
    with_option_groups,
)
from relume.cli.terminal import is_terminal, note, show_answer, timings
from relume.types.errors import InputError, ModelError
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason, StreamingStatus

if TYPE_CHECKING:
    from relume.runtime.core import Core

_FENCE = '"""'
_HELP = (
    "/image PATH   add a picture to the next message",
    "/clear        start a new chat",
    "/undo         forget the last question and its answer",
    "/exit         leave, as Ctrl-D does",
    f"{_FENCE}           begin and end a message of several lines",
    "Ctrl-C ends an answer. Begin a message with // to send one that starts with a slash.",
)


@with_option_groups
def chat(
    model: ModelArgument, *, chat_options: ChatOptions, generation: GenerationOptions, options: ModelOptions
) -> None:
    """Talk with a model. Ctrl-C ends an answer, and Ctrl-D the chat."""
    from relume.engine.cache.disk.ending import written_before_the_end
    from relume.runtime.core import Core
    from relume.runtime.properties import read_properties

    fields = generation.fields()
    properties = options.properties(interactive=True) | template_property(chat_options.chat_template)
    core = Core.load(model, read_properties((), (), properties))
    options.report(core.load_report)
    if not core.tokenizer.chat_template:
        raise ModelError(
            f"{model} has no chat template; take an instruct model, give --chat-template FILE, "
            "or use `relume generate --raw`"
        )
    chat_options.check_template(core.tokenizer.chat_template)
    with written_before_the_end():
        _Chat(core, chat_options, fields).run()


class _Chat:
    def __init__(self, core: "Core", options: ChatOptions, fields: dict[str, Any]) -> None:
        self._core, self._options, self._fields = core, options, fields
        self._turns: list[dict[str, Any]] = []
        self._pictures: list[dict[str, Any]] = []  # the parts that will open the next message
        self._interactive = is_terminal("stdin")
        self._commands: dict[str, Callable[[], None]] = {"/clear": self._clear, "/undo": self._undo, "/help": _help}

    def run(self) -> None:
        if self._interactive:
            with suppress(ImportError):
                # Importing it gives `input` editing and history. Brackets keep a pasted text in one message.
                import_module("readline").parse_and_bind("set enable-bracketed-paste on")
            note("Type a message, or /help. Ctrl-C ends an answer, and Ctrl-D the chat.")
        else:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
        with suppress(EOFError):
            while True:
                self._take_turn()
        if self._interactive:
            print()

    def _take_turn(self) -> None:
        try:
            self._handle(self._read(">>> ").strip())
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            print()
        except InputError as error:
            if not self._interactive:
                raise
            note(f"error: {error} (/clear starts a new chat)", dim=False)

    def _read(self, prompt: str) -> str:
        try:
            return input(prompt if self._interactive else "")
        except UnicodeError:
            raise InputError("the input is not UTF-8 text; convert it to UTF-8") from None

    def _read_fenced(self, text: str) -> str:
        try:
            while len(text) < 2 * len(_FENCE) or not text.rstrip().endswith(_FENCE):
                text += "\n" + self._read("... ")
        except EOFError:
            if self._interactive:
                raise
            raise InputError(f"the input ends inside a message that began with {_FENCE}; close it") from None
        return text.rstrip()[len(_FENCE) : -len(_FENCE)].strip("\n")

    def _handle(self, line: str) -> None:
        if line in ("/exit", "/quit", "/bye"):
            raise EOFError
        if line.startswith(_FENCE):
            self._answer(self._read_fenced(line))
        elif line.split(maxsplit=1)[:1] == ["/image"]:
            self._add_picture(line.removeprefix("/image").strip())
        elif line in self._commands:
            self._commands[line]()
        elif line.startswith("/") and line.split()[0][1:].isalpha():
            note(f"There is no command {line}; see /help.", dim=False)
        elif line:
            self._answer(line[1:] if line.startswith("//") else line)

    def _add_picture(self, path: str) -> None:
        from relume.prompts.picture import PictureReader

        if not path:
            raise InputError("/image needs the path of a picture, as in /image cat.jpg")
        (picture,) = PictureReader().read(_unquoted(path))
        self._pictures.append({"type": "image", "image": picture})
        note(f"The picture ({picture.image.width} x {picture.image.height}) goes with your next message.")

    def _answer(self, text: str) -> None:
        from relume.answers.plain_thoughts import PlainThoughts
        from relume.runtime.generate_call import GenerateCall

        pictures, self._pictures = self._pictures, []  # one that the model refuses must not block later messages
        content = [*pictures, {"type": "text", "text": text}] if pictures else text
        question = {"role": "user", "content": content}
        # A question that is asked again gets new draws.
        self._fields["rng_seed"] = (self._fields["rng_seed"] + 1) % 2**64
        history, config = self._options.history([*self._turns, question]), self._core.config_for(None, self._fields)
        call, pieces = GenerateCall(self._core, [history], [config], None, streaming=True), []
        thoughts = PlainThoughts(self._core.answer_format)

        def show(output: GenerationOutput) -> StreamingStatus:
            if output.text:
                pieces.append(output.text)
                show_answer(thoughts.rewrite(output.text))
            return StreamingStatus.RUNNING

        try:
            call.run(show)
            call.raise_if_ignored()
            cut = call.requests[0].results()[0].finish_reason == GenerationFinishReason.LENGTH
            summary = timings(*call.metrics()) + (" (cut off at the length limit)" if cut else "")
        except KeyboardInterrupt:
            if not (pieces and self._interactive):
                raise
            summary = "stopped"
        self._turns += [question, call.as_message("".join(pieces))]
        show_answer(thoughts.rewrite("", final=True) + "\n")
        note(summary)
        if self._interactive:
            print()

    def _clear(self) -> None:
        self._turns.clear()
        self._pictures.clear()
        note("This is a new chat.")

    def _undo(self) -> None:
        note("Forgot the last question and its answer." if self._turns else "There is nothing to undo.")
        del self._turns[-2:]


def _unquoted(path: str) -> str:
    """A terminal quotes or escapes the path of a file that is dragged into it."""
    with suppress(ValueError):
        if not os.path.lexists(path) and len(words := shlex.split(path)) == 1:
            return words[0]
    return path


def _help() -> None:
    for line in _HELP:
        note(line)
