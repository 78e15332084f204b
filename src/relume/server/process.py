"""Running an application in this process, until a signal ends it."""

import asyncio
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from relume.server.connection import Connection
from relume.server.errors import ApiError
from relume.types.errors import ConfigError

_LAST_WORDS_SECONDS = 2  # after the grace, for clients to take their error events


def listen(host: str, port: int) -> socket.socket:
    """Before a model is loaded, so that a taken port costs no wait."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port} ({error}); choose another --host or --port") from None
    # Connections inherit this. asyncio would leave it off for such a socket, and small writes would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def share_the_gil() -> None:
    """Keep the threads that prepare requests from holding up the engine's."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # with this, the tokenizer lets go of the GIL
    sys.setswitchinterval(0.0002)  # a step asks for the GIL back dozens of times, and waits this long for each
    gc.freeze()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, grace: float, cancel_all: Callable[[ApiError], None]) -> None:
        super().__init__(config)
        self._grace, self._cancel_all = grace, cancel_all
        self._signalled: asyncio.Future[None] | None = None

    async def main_loop(self) -> None:
        """Sleeps until a signal comes. uvicorn's own wakes ten times a second, for that and for a Date header."""
        self._signalled = asyncio.get_running_loop().create_future()
        if self.should_exit:
            self._signalled.cancel()
        await asyncio.wait([self._signalled])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self._signalled and not self._signalled.done():
            self._signalled.get_loop().call_soon_threadsafe(self._signalled.cancel)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        failure = ApiError("the server is shutting down; send the request again", 503, code="shutting_down")
        asyncio.get_running_loop().call_later(self._grace, self._cancel_all, failure)
        await super().shutdown(sockets)


def run(
    app: ASGIApp,
    listener: socket.socket,
    grace: int,
    cancel_all: Callable[[ApiError], None],
    on_ready: Callable[[], None],
    log: bool,
) -> None:
    """On SIGTERM or Ctrl-C, running answers get `grace` seconds; then `cancel_all` must end them."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        http=Connection,
        log_level="info" if log else "warning",
        timeout_keep_alive=75,  # longer than clients keep an idle connection, or they would find it closed
        timeout_graceful_shutdown=grace + _LAST_WORDS_SECONDS,
    )
    server = _Server(config, grace, cancel_all)
    # uvicorn raises the signal again when it is done, and an orderly end is no failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    on_ready()
    server.run([listener])
