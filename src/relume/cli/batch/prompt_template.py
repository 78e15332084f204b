"""`--template`: a prompt with the names of columns in braces."""

import re
from collections.abc import Mapping

from relume.types.errors import ConfigError

DOUBLE_BRACES = "write {{ and }} for braces that are text"
# Not `str.format`, which gives a meaning to the dots, colons, brackets and digits that columns have in their names.
_PIECE = re.compile(r"\{\{|\}\}|\{(?P<name>(?:[^{}]|\{[^{}]*\})+)\}|[{}]")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text, pieces = text, list(_PIECE.finditer(text))
        for piece in pieces:
            if len(piece[0]) == 1 or piece[0][1:-1].isspace():
                raise ConfigError(
                    f"the brace at character {piece.start() + 1} of --template encloses no name; {DOUBLE_BRACES}"
                )
        self.names = list(dict.fromkeys(piece["name"].strip() for piece in pieces if piece["name"]))
        if not self.names:
            raise ConfigError('--template names no column; put one in single braces, as in "Rate this: {Review}"')

    def fill(self, cells: Mapping[str, str]) -> str:
        """In one pass, so braces in a cell stay text."""
        return _PIECE.sub(lambda piece: cells[piece["name"].strip()] if piece["name"] else piece[0][0], self._text)
