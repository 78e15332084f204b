"""Saved chats. The format is in docs/cli.md, and every later release must read it."""

import base64
import io
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from relume.cli.chat.conversation import Conversation, Turn
from relume.cli.whole_files import whole_or_not_at_all
from relume.types.chat_history import Message
from relume.types.errors import InputError

VERSION = 1
MAX_BYTES = 1 << 29
_KEYS = {"role", "content", "reasoning_content"}
_PNG = "data:image/png;base64,"


class Stamp(NamedTuple):
    """Tells a file as this chat left it from one that another chat has written since."""

    path: Path
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        modified = path.stat().st_mtime_ns
        return cls(path.resolve(), modified)


def holds_a_chat(path: Path) -> bool:
    """False if there is nothing to lose. Raises for a file that saving must not replace."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return False
    try:
        _stored_messages(path)
    except InputError:
        raise InputError(f"{path} exists, and is no chat that this release saved; give another name") from None
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only; give another name")
    return True


def save(conversation: Conversation, path: Path) -> None:
    stored = {"relume_chat": VERSION, "messages": [_stored(message) for message in conversation.messages()]}
    data = f"{json.dumps(stored, ensure_ascii=False, indent=1)}\n".encode(errors="backslashreplace")
    if len(data) > MAX_BYTES:
        raise InputError(f"with its pictures, the chat takes over {MAX_BYTES >> 20} MiB, which is too much to save")
    with whole_or_not_at_all(path) as file:
        file.write(data)


def load(path: Path) -> Conversation:
    conversation, messages = Conversation(), _stored_messages(path)
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and (unknown := sorted(message.keys() - _KEYS)):  # the next save would lose it
            raise InputError(f"{path}, message {number}: a chat has no use for {unknown[0]!r:.50}; remove it")
    match messages:
        case [{"role": "system", "content": str(system)}, *_]:
            conversation.system, first = system, 1
        case _:
            first = 0
    read: list[Message] = []
    for index in range(first, len(messages)):
        try:
            read.append(_answer(messages[index]) if len(read) % 2 else _question(messages[index]))
        except InputError as error:
            raise InputError(f"{path}, message {index + 1}: {error}") from None
    if len(read) % 2:
        raise InputError(f"{path} ends with a question that has no answer; remove it")
    conversation.turns = list(map(Turn, read[::2], read[1::2]))
    return conversation


def _stored_messages(path: Path) -> list[Any]:
    size, advice = path.stat().st_size, "give a file that /save wrote"
    if not path.is_file() or size > MAX_BYTES:
        raise InputError(f"{path} is not a file of at most {MAX_BYTES >> 20} MiB; {advice}")
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error!s:.100}); {advice}") from None
    match stored:
        case {"relume_chat": int(version)} if version > VERSION:
            raise InputError(f"{path} has version {version} of the chat format; upgrade Relume to read it")
        case {"relume_chat": 1, "messages": list(messages)}:
            return messages
    raise InputError(f"{path} is not a saved chat; {advice}")


def _stored(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    return message | {
        "content": [part if part["type"] == "text" else _stored_picture(part) for part in message["content"]]
    }


def _stored_picture(part: dict[str, Any]) -> dict[str, Any]:
    """The pixels as the model got them, so the chat outlives the picture's file."""
    image = part["image"].image.copy()
    image.info.clear()  # a photograph's place and orientation stay behind
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return {"type": "image_url", "image_url": {"url": _PNG + base64.b64encode(png.getvalue()).decode()}}


def _question(message: Any) -> Message:
    match message:
        case {"role": "user", "content": str(text)}:
            return {"role": "user", "content": text}
        case {"role": "user", "content": [_, *_] as parts}:
            return {"role": "user", "content": _parts(parts)}
    raise InputError('it must be a question, with the role "user" and a content')


def _parts(stored: list[Any]) -> list[dict[str, Any]]:
    from relume.prompts.picture import PictureReader

    parts: list[dict[str, Any]] = []
    reader = PictureReader()
    for part in stored:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith(_PNG):
                try:
                    data = base64.b64decode(url.removeprefix(_PNG), validate=True)
                except ValueError:
                    raise InputError("a picture's base64 is damaged") from None
                parts.append({"type": "image", "image": reader.read(data)[0]})
            case _:
                raise InputError("each part must be a text, or a PNG picture in a data: address")
    return parts


def _answer(message: Any) -> Message:
    match message:
        case {"role": "assistant", "content": str(text), "reasoning_content": str(thought)}:
            return {"role": "assistant", "content": text, "reasoning_content": thought}
        case {"role": "assistant", "content": str(text)} if message.get("reasoning_content") is None:
            return {"role": "assistant", "content": text}
    raise InputError('it must be an answer, with the role "assistant" and text as its content')
