"""What has been said in a chat, and how much of it the model still sees."""

from dataclasses import dataclass, field
from typing import NamedTuple

from relume.types.chat_history import Message

_EXCERPT = 50  # characters


class Turn(NamedTuple):
    question: Message
    answer: Message
    dropped: int = 0  # how many of the oldest turns the model did not see. It is kept here so that /undo restores it


@dataclass
class Conversation:
    system: str = ""
    turns: list[Turn] = field(default_factory=list)

    @property
    def dropped(self) -> int:
        return self.turns[-1].dropped if self.turns else 0

    @property
    def length(self) -> str:
        return "1 turn" if len(self.turns) == 1 else f"{len(self.turns)} turns"

    def messages(self, dropped: int = 0) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [message for turn in self.turns[dropped:] for message in (turn.question, turn.answer)]


def excerpt(message: Message) -> str:
    """Enough to know it by, in quotes."""
    content = message["content"]
    if not isinstance(content, str):
        content = " ".join(part.get("text", "[picture]") for part in content)
    words = " ".join(content.split())
    return f'"{words[:_EXCERPT]}..."' if len(words) > _EXCERPT else f'"{words}"'
