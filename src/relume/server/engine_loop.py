"""The thread that steps one model's engine."""

import logging
import threading
from typing import Protocol

from relume.engine.engine import Engine
from relume.engine.pooling_engine import PoolingEngine
from relume.engine.request import Request
from relume.engine.submission import Submission
from relume.types.generation_config import GenerationConfig
from relume.types.statuses import GenerationStatus

logger = logging.getLogger("relume")

_SECONDS_BETWEEN_PROBES = 5


class StepListener(Protocol):
    """It is called in the engine's thread."""

    def stepped(self) -> None: ...

    def failed(self, request: Request) -> None:
        """The back end cannot run this request."""


class EngineLoop:
    """Its methods are for any thread."""

    def __init__(self, engine: Engine | PoolingEngine, listener: StepListener) -> None:
        self._engine, self._listener = engine, listener
        self._work, self._closed = threading.Event(), False
        self._probe: Request | None = None
        self._broken = False
        self._thread = threading.Thread(target=self._run, name="relume-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and not self._broken

    def wake(self) -> None:
        """After a request has been submitted to the engine."""
        self._work.set()

    def close(self) -> None:
        """Wait for the running step, and end the thread."""
        self._closed = True
        self._work.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            if not self._work.wait(_SECONDS_BETWEEN_PROBES if self._broken else None):
                self._start_probe()
            self._work.clear()
            while self._engine.has_unfinished() and not self._closed:
                self._step()
                self._listener.stepped()

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:
            logger.exception("A step of the engine failed with %r", error)
            if guilty := self._engine.isolate():
                self._fail(guilty)
        else:
            if self._probe and self._probe.status == GenerationStatus.FINISHED:
                self._broken = False
            if self._broken:
                self._start_probe()

    def _fail(self, guilty: Request) -> None:
        self._listener.failed(guilty)
        guilty.cancel()
        self._engine.settle()
        if guilty is self._probe:
            self._broken = True
        else:
            self._start_probe()

    def _start_probe(self) -> None:
        """If even one token fails, the fault is the device's and not a request's."""
        if not self._probe or self._probe.done:
            self._probe = self._engine.submit(Submission([0], GenerationConfig(max_new_tokens=1), text=False))
