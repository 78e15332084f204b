"""One call of `astream`: the text of an `AsyncCall`, and the ways in which its reader may leave."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from typing import Any

from relume.runtime.async_call import AsyncCall
from relume.types.errors import RelumeError


class AsyncStream:
    """A generator hears of neither a `break` nor a cancel in the body of `async for`, so this watches for both."""

    def __init__(self, call: AsyncCall) -> None:
        self._call = call
        self._drop_watch: weakref.ref[AsyncGenerator[str, None]] | None = None
        self._reader: asyncio.Task[Any] | None = None  # the task that is busy with a piece
        self._earlier_cancels = 0

    def text_pieces(self) -> AsyncGenerator[str, None]:
        pieces = self._read()
        # After a `break`, asyncio closes the generator only later, when the chat may have gone on.
        self._drop_watch = weakref.ref(pieces, lambda _: self._leave())
        return pieces

    async def _read(self) -> AsyncGenerator[str, None]:
        try:
            async with self._call as call:
                while output := await call.next_output():
                    if not output.text:
                        continue
                    self._watch(asyncio.current_task())
                    try:
                        yield output.text
                    except GeneratorExit:
                        if self._drop_watch:  # or else it was dropped, and nobody waits for this
                            self._leave()
                            await call.wait_until_ended()
                        raise
                    finally:
                        self._watch(None)
                    if call.is_abandoned():
                        raise RelumeError("this stream ended with the task, loop or process that read it; ask again")
        finally:
            self._drop_watch = None
        call.end_turn().raise_if_ignored()

    def _leave(self) -> None:
        """Takes no lock, and may run in any thread."""
        self._drop_watch, reader = None, self._reader
        if reader and reader.cancelling() > self._earlier_cancels:
            self._call.cancel()
        else:
            self._call.stop()

    def _watch(self, reader: asyncio.Task[Any] | None) -> None:
        if self._reader:
            self._reader.remove_done_callback(self._on_reader_done)
        self._reader = reader
        if reader:
            self._earlier_cancels = reader.cancelling()
            reader.add_done_callback(self._on_reader_done)

    def _on_reader_done(self, reader: asyncio.Task[Any]) -> None:
        """A variable or a traceback may keep the generator long after this."""
        if reader is self._reader:
            self._reader = None
            if reader.cancelled():
                self._call.cancel()
