"""Finds where a tool call ends while it arrives, so that it is parsed only once."""

from relume.answers.formats.base import ToolFormat


class CallEnd:
    """Follows the strings and brackets of one call. Whether it is valid is left to the format's `parse`."""

    def __init__(self, tool_format: ToolFormat, has_opener: bool) -> None:
        self._opener, self._closer_left = tool_format.opener, len(tool_format.closer)
        self._opener_left = len(self._opener) if has_opener else 0
        self._depth, self._recent = 0, ""
        self._in_string = self._escaped = self._has_object = self._closed = self._in_closer = False

    def reached(self, text: str) -> bool:
        """Whether, with this further text, the call is whole or can never be."""
        return any(map(self._ends_with, text))

    def _ends_with(self, character: str) -> bool:
        if self._opener_left:
            self._opener_left -= 1
        elif self._closed:
            self._in_closer = self._in_closer or not character.isspace()
            self._closer_left -= self._in_closer
        elif self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
        else:
            # JSON has neither of these between its strings. Giving up here keeps a row of broken calls linear.
            self._recent = (self._recent + character)[-len(self._opener) :]
            if character == "\\" or self._recent == self._opener:
                return True
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
            self._has_object = self._has_object or character == "{"  # `[ARGS]` closes too, and is no call
            self._closed = self._has_object and self._depth <= 0
        return self._closed and not self._closer_left
