"""Shows a person every model's thought in one way: between `<think>` and `</think>`."""

from relume.answers.answer_format import AnswerFormat
from relume.answers.formats.hermes import THINK


class PlainThoughts:
    """Rewrites one answer, as it arrives."""

    def __init__(self, form: AnswerFormat) -> None:
        self._reader = None if form.thought_format.opener == THINK.opener else form.reader(prompt=())
        self._thinking = False

    def rewrite(self, piece: str, final: bool = False) -> str:
        if self._reader is None:
            return piece
        parts, text = self._reader.read(piece, final), ""
        if parts.reasoning and not self._thinking:
            text, self._thinking = f"{THINK.opener}\n", True
        text += parts.reasoning
        if parts.content and self._thinking:
            text, self._thinking = f"{text}\n{THINK.closer}\n\n", False
        return text + parts.content
