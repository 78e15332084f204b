"""Where a later chat is likely to part from this one.

Templates put a system prompt and tools anywhere, even inside a user's turn. So the chat is rendered as it might come
again, and the two texts are compared. Nothing is tokenised for this.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix

from relume.types.chat_history import SYSTEM_ROLES, Message
from relume.types.errors import InputError

_OTHER_TEXT = "31415926535897932384"  # digits pass unchanged through a template's filters


def boundary_offsets(text: str, messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> list[int]:
    """How much of `text` is shared by a new chat with the same system prompt, and by one with another last message.

    After a tool's result, also by the chat once its user has spoken again: templates then drop the turn's thoughts.
    """
    system = takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)
    new_chat = [*system, {"role": "user", "content": _OTHER_TEXT}]
    edited_chat = [*messages[:-1], messages[-1] | {"content": _OTHER_TEXT}]
    others = [new_chat] if new_chat == edited_chat else [new_chat, edited_chat]
    if messages[-1]["role"] == "tool":
        others.append([*messages, {"role": "assistant", "content": "."}, new_chat[-1]])
    offsets = []
    for other in others:
        with suppress(InputError):  # a chat that the template refuses will never come
            opening, shown, _ = render(other).partition(_OTHER_TEXT)
            if shown:
                # Blanks are tokenised together with what follows them.
                offsets.append(len(commonprefix([text, opening]).rstrip()))  # noqa: RUF071 - these are no paths
    return offsets
