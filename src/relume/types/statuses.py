"""The enums of the public API."""

from enum import IntEnum


class _Named(IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class GenerationStatus(_Named):
    RUNNING = 0
    FINISHED = 1
    IGNORED = 2  # the engine could not go on with it
    CANCEL = 3
    STOP = 4  # the caller stopped it
    DROPPED_BY_PIPELINE = CANCEL
    DROPPED_BY_HANDLE = STOP


class GenerationFinishReason(_Named):
    NONE = 0  # unfinished, cancelled or ignored
    STOP = 1
    LENGTH = 2
    TOOL_CALL = 3


class StreamingStatus(_Named):
    RUNNING = 0
    STOP = 1  # a chat keeps the question and the partial answer
    CANCEL = 2  # a chat forgets both
    TOOL_CALL_STOP = 3


class StopCriteria(_Named):
    """When a group of beams that holds enough finished hypotheses ends."""

    EARLY = 0
    HEURISTIC = 1
    NEVER = 2
