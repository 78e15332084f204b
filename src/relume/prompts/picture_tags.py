"""Puts the pictures that a caller passes beside a prompt at their places in it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from relume.prompts.inputs import Illustrated, Input
from relume.prompts.picture import Picture, PictureReader
from relume.types.chat_history import ChatHistory, Message
from relume.types.errors import InputError
from relume.types.settings import brief, unsupported

_NUMBERED_TAG = re.compile(r"<ov_genai_image_([0-9]{1,9})>")
_VIDEO_TAG = re.compile(r"<ov_genai_video_[0-9]+>")
_PART_FORMS = "{'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"


class _BoundQuestion(NamedTuple):
    written: str  # its content as the caller wrote it: a question that has been changed since loses its pictures
    content: Illustrated


class PictureBinder:
    """A `ChatHistory` does not hold the pictures that were passed beside it, so they are kept here while it lives."""

    def __init__(self, own_tag: str) -> None:
        self._own_tag = own_tag
        # By a question's place in its history.
        self._kept: WeakKeyDictionary[ChatHistory, dict[int, _BoundQuestion]] = WeakKeyDictionary()

    def bind(self, prompt: Input, images: Sequence[Any], open_chat: ChatHistory | None) -> Input:
        pictures = PictureReader().read(*images)
        if isinstance(prompt, ChatHistory):
            return self._bind_chat(prompt, pictures)
        if not isinstance(prompt, str):
            raise InputError("pictures go with a text or a chat, not with token ids")
        return self._bind_text(prompt, pictures, _given(open_chat or ()))

    def _bind_chat(self, history: ChatHistory, pictures: list[Picture]) -> ChatHistory:
        messages = history.get_messages()
        questions = [index for index, message in enumerate(messages) if message.get("role") == "user"]
        if pictures and not questions:
            raise InputError("pictures belong to the chat's last user message, and it has none; add one")
        earlier, kept = dict(self._kept.get(history, {})), {}
        # The question that is being asked has only this call's pictures, whatever an earlier call gave it.
        if pictures or questions[-1:] == [len(messages) - 1]:
            earlier.pop(questions[-1], None)
        for index in questions:
            content = messages[index].get("content")
            if index in earlier and earlier[index].written == repr(content):
                bound = earlier[index].content
            else:
                own_pictures = pictures if index == questions[-1] else []
                bound = self._bind_content(content, own_pictures, _given(messages[:index]))
            messages[index]["content"] = bound
            if isinstance(bound, Illustrated):
                kept[index] = _BoundQuestion(repr(content), bound)
        self._kept[history] = kept
        return history.with_messages(messages)

    def _bind_content(self, content: Any, pictures: list[Picture], first: int) -> Any:
        """Tags count in a list of parts only if it needs them: it has no other place for the pictures."""
        if isinstance(content, str):
            return self._bind_text(content, pictures, first)
        if not pictures:
            return content
        if not isinstance(content, list | tuple):
            raise InputError(f"a message's content must be a text or a list of parts, not {brief(content)}")
        parts = read_parts(content, PictureReader())
        if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
            return self._bind_text("".join(texts), pictures, first)
        if (places := sum(part is None for part in parts)) != len(pictures):
            raise InputError(
                f"the question has {places} empty image parts for {len(pictures)} pictures; make them equal"
            )
        left = iter(pictures)
        return Illustrated([next(left) if part is None else part for part in parts], given=len(pictures))

    def _bind_text(self, text: str, pictures: list[Picture], first: int) -> str | Illustrated:
        """`first` is the number of the first of `pictures`."""
        if video := _VIDEO_TAG.search(text):
            raise unsupported(video[0], "video")
        numbered, own = _NUMBERED_TAG.split(text), text.split(self._own_tag)
        if len(numbered) > 1 and len(own) > 1:
            raise InputError(f"the prompt has both <ov_genai_image_N> and {self._own_tag} tags; use one kind")
        if len(numbered) > 1:
            texts, chosen = numbered[::2], [_numbered(int(number), pictures, first) for number in numbered[1::2]]
        elif len(own) == 1:
            return Illustrated([*pictures, text], given=len(pictures)) if pictures else text
        elif len(own) - 1 == len(pictures):
            texts, chosen = own, pictures
        else:
            raise InputError(
                f"the number of {self._own_tag} tags, {len(own) - 1}, is not that of the pictures, {len(pictures)}; "
                "give one picture for each tag"
            )
        parts: list[str | Picture] = [texts[0]]
        for picture, following in zip(chosen, texts[1:], strict=True):
            parts += [picture, following]
        return Illustrated(parts, tagged=True, given=len(pictures))


def read_parts(parts: Sequence[Any], reader: PictureReader) -> list[str | Picture | None]:
    """A message's texts and pictures, with None for an image part that holds no picture."""
    read: list[str | Picture | None] = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                read.append(text)
            case {"type": "image"} if part.keys() <= {"type", "image"}:
                read += [None] if part.get("image") is None else reader.read(part["image"])
            case {"type": "video" | "audio" as kind}:
                raise unsupported(f"a {kind} part", kind)
            case _:
                found = f"one with the keys {brief(list(part))}" if isinstance(part, Mapping) else brief(part)
                raise InputError(f"a message's part must be {_PART_FORMS}, not {found}")
    return read


def _given(messages: Iterable[Message]) -> int:
    return sum(content.given for message in messages if isinstance(content := message.get("content"), Illustrated))


def _numbered(number: int, pictures: list[Picture], first: int) -> Picture:
    if 0 <= number - first < len(pictures):
        return pictures[number - first]
    problem = "names a picture of an earlier turn" if number < first else "has no picture"
    now = f"this turn's are numbered {first} to {first + len(pictures) - 1}" if pictures else "pass it in images"
    raise InputError(f"<ov_genai_image_{number}> {problem}; {now}")
