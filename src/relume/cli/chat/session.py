"""A chat's loop, and its commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from relume.cli.chat import saving
from relume.cli.chat.answering import Answerer
from relume.cli.chat.conversation import Conversation, Turn, excerpt
from relume.cli.chat.keyboard import FENCE, Keyboard, typed_path
from relume.cli.options import ChatOptions
from relume.cli.terminal import note
from relume.runtime.core import Core
from relume.types.errors import InputError, RelumeError

_HELP = (
    "/image PATH   add a picture to the next message",
    '/system TEXT  set the system message; alone, show it; with "", remove it',
    "/save PATH    write the chat to a file; alone, to the last one",
    "/load PATH    go on with a saved chat, in place of this one",
    "/clear        start a new chat, with the same system message",
    "/undo         forget the last question and its answer",
    "/exit         leave, as Ctrl-D does",
    f"{FENCE}           begin and end a message of several lines",
    "Ctrl-C ends an answer. Begin a message with // to send one that starts with a slash.",
)


class Session:
    def __init__(self, core: Core, options: ChatOptions, fields: dict[str, Any]) -> None:
        self._keyboard, self._given_system = Keyboard(), options.system or ""
        self._answerer = Answerer(core, replace(options, system=None), fields, self._keyboard.interactive)
        self._conversation = Conversation(self._given_system)
        self._pictures: list[dict[str, Any]] = []  # the parts that will open the next message
        self._file: saving.Stamp | None = None  # where this conversation was last saved, or loaded from
        self._saved_turns: list[Turn] = []  # what it held then
        self._failed = False
        self._commands: dict[str, Callable[[], None]] = {"/clear": self._clear, "/undo": self._undo, "/help": _help}
        self._file_commands = {"/save": self._save, "/load": self._load}

    def run(self) -> bool:
        """False if a piped command failed."""
        if self._keyboard.interactive:
            note("Type a message, or /help. Ctrl-C ends an answer, and Ctrl-D the chat.")
        with suppress(EOFError):
            while True:
                self._take_turn()
        if self._keyboard.interactive:
            print()
        return self._keyboard.interactive or not self._failed

    def _take_turn(self) -> None:
        try:
            self._handle(self._keyboard.line(">>> ").strip())
        except KeyboardInterrupt:
            if not self._keyboard.interactive:
                raise
            print()
        except RelumeError as error:
            if not self._keyboard.interactive:
                raise
            self._report(str(error))

    def _report(self, error: str) -> None:
        self._failed = True
        note(f"error: {error} (the chat is unchanged)", dim=False)

    def _handle(self, line: str) -> None:
        if not line:
            return
        word = line.split(maxsplit=1)[0]
        rest = line.removeprefix(word).strip()
        if line in ("/exit", "/quit", "/bye"):
            raise EOFError
        if line in self._commands:
            self._commands[line]()
        elif word in self._file_commands:
            with self._surviving_failure():
                self._file_commands[word](rest)
        elif word == "/image":
            self._add_picture(rest)
        elif word == "/system":
            self._system(rest)
        elif word.startswith("/") and word[1:].isalpha():
            note(f"There is no command {line}; see /help.", dim=False)
        else:
            self._ask(line[1:] if line.startswith("//") else self._keyboard.whole(line))

    def _ask(self, text: str) -> None:
        pictures, self._pictures = self._pictures, []  # one that the model refuses must not block later messages
        content = [*pictures, {"type": "text", "text": text}] if pictures else text
        try:
            turn = self._answerer.answer(self._conversation, {"role": "user", "content": content})
        except RelumeError as error:
            if pictures:
                raise InputError(f"{error}. To try again, add the pictures anew") from None
            raise
        self._conversation.turns.append(turn)
        if self._keyboard.interactive:
            print()

    def _add_picture(self, path: str) -> None:
        from relume.prompts.picture import PictureReader

        if not path:
            raise InputError("/image needs the path of a picture, as in /image cat.jpg")
        (picture,) = PictureReader().read(typed_path(path))
        self._pictures.append({"type": "image", "image": picture})
        note(f"The picture ({picture.image.width} x {picture.image.height}) goes with your next message.")

    def _system(self, text: str) -> None:
        if text:
            system = "" if text in ('""', "''") else self._keyboard.whole(text)
            self._answerer.room.check(Conversation(system))
            self._conversation.system = system
        self._show_system()

    def _show_system(self) -> None:
        system = self._conversation.system
        note(f"The system message is: {system}" if system else "There is no system message.")

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        """A file's failure does not end even a piped chat, which may yet be saved elsewhere."""
        try:
            yield
        except RelumeError as error:
            self._report(str(error))
        except OSError as error:
            self._report(f"{error.filename}: {error.strerror}" if error.filename else str(error))

    def _save(self, typed: str) -> None:
        if typed:
            path = Path(typed_path(typed))
        elif self._file:
            path = self._file.path
        else:
            raise InputError("/save needs a path, as in /save chat.json")
        replaces = saving.holds_a_chat(path) and saving.Stamp.of(path) != self._file
        if replaces and self._keyboard.interactive:
            if not self._keyboard.agrees("That file holds another chat. Replace it?"):
                note("Nothing was saved.")
                return
        elif replaces and self._failed:  # it may be the chat that the script could not load
            raise InputError(f"{path} holds another chat, and is kept because of the error before")
        saving.save(self._conversation, path)
        self._file, self._saved_turns = saving.Stamp.of(path), self._conversation.turns.copy()
        former = ", in place of the chat that it held" if replaces else ""
        note(f"Saved {self._conversation.length} to {path}{former}.")
        if self._pictures:
            note("The pictures that wait for your next message are not in it.")

    def _load(self, typed: str) -> None:
        if not typed:
            raise InputError("/load needs a path, as in /load chat.json")
        path = Path(typed_path(typed))
        stamp, loaded = saving.Stamp.of(path), saving.load(path)
        loaded.system = loaded.system or self._given_system
        self._answerer.room.check(loaded)
        would_lose = self._conversation.turns and self._conversation.turns != self._saved_turns
        if would_lose and self._keyboard.interactive and not self._keyboard.agrees("This chat is not saved. Drop it?"):
            note("Nothing was loaded.")
            return
        former = f", in place of this chat's {self._conversation.length}" if self._conversation.turns else ""
        self._conversation, self._file, self._saved_turns = loaded, stamp, loaded.turns.copy()
        note(f"Loaded {loaded.length} from {path}{former}.")
        self._show_system()
        if loaded.turns:
            note(f"You last asked {excerpt(loaded.turns[-1].question)}, and got {excerpt(loaded.turns[-1].answer)}.")

    def _clear(self) -> None:
        self._conversation, self._pictures = Conversation(self._conversation.system), []
        self._file = None
        self._answerer.room.reset()
        note("This is a new chat.")

    def _undo(self) -> None:
        note("Forgot the last question and its answer." if self._conversation.turns else "There is nothing to undo.")
        del self._conversation.turns[-1:]


def _help() -> None:
    for line in _HELP:
        note(line)
