"""The models that the operator has listed, and which of them are in memory."""

import gc
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic

from relume.runtime.core import Core
from relume.runtime.retriever import Retriever
from relume.server.cards import ModelCard, Task
from relume.server.engine_loop import StepListener
from relume.server.errors import ApiError
from relume.server.exchange import Exchange
from relume.server.served import Served, ServedModel, ServedRetriever
from relume.types.adapters import NamedAdapters
from relume.types.errors import RelumeError
from relume.types.settings import brief

logger = logging.getLogger("relume")

_SECONDS_BETWEEN_LOOKS = 0.2  # at whether a request that waits for its model has ended
_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Listed:
    card: ModelCard
    load: Callable[[], Core | Retriever]
    memory: int = 0  # the bytes that it counts for while it is loaded
    is_default: bool = False  # whether it answers to names that are not listed
    truncates: bool = False  # whether an embedder or a reranker cuts long inputs, where a request does not say
    named_adapters: NamedAdapters = field(default_factory=dict)  # each is listed as a model, and shares this one

    @property
    def cards(self) -> list[ModelCard]:
        return [self.card, *(replace(self.card, name=name, parent=self.card.name) for name in self.named_adapters)]

    def serve(self, listener: StepListener) -> Served:
        if isinstance(core := self.load(), Retriever):
            return ServedRetriever(self.card, core, listener, self.truncates)
        return ServedModel(self.card, core, listener)


@dataclass(eq=False)
class _Entry:
    listed: Listed
    model: Served | None = None
    users: set[Exchange] = field(default_factory=set)
    waiting: set[Exchange] = field(default_factory=set)  # they all become users at the moment it is loaded
    last_used: float = 0.0
    dismissed: bool = False  # it leaves when its users have, unless another comes


class Catalog:
    """For any thread. One thread of its own loads models in the order in which they were asked for.

    To make room it unloads the least recently used, idle ones first. A busy one finishes its answers, and takes no new
    request meanwhile, or it might never leave.
    """

    def __init__(self, listed: Sequence[Listed], memory_limit: float, listener: StepListener) -> None:
        self._entries = {each.card.name: _Entry(each) for each in listed}
        self._cards = {card.name: card for each in listed for card in each.cards}
        self._memory_limit, self._listener = memory_limit, listener
        self._changed = threading.Condition()
        self._wanted: deque[_Entry] = deque()
        self._leaving: _Entry | None = None
        self._closed = False
        if len(listed) == 1:
            self._load(*self._entries.values())
        threading.Thread(target=self._run, name="relume-loader", daemon=True).start()

    @property
    def cards(self) -> list[ModelCard]:
        return list(self._cards.values())

    @property
    def loaded(self) -> dict[str, Served]:
        return {name: model for name, entry in self._entries.items() if (model := entry.model)}

    def card(self, name: str, task: Task | None = None, exact: bool = False) -> ModelCard:
        """Refuses a model that is not for `task`. With `exact`, a model answers only to its own name."""
        card = self._find_card(name, task, exact)
        if task and card.task is not task:
            others = self._names(task)
            advice = f"this server has {others} for that" if others else "this server has no model for that"
            message = f"{card.name} is a model for {card.task.value}, not for {task.value}; {advice}"
            raise ApiError(message, 400, "model", "model_not_supported")
        return card

    def lease(self, name: str, exchange: Exchange) -> Served:
        """Waits until the model is loaded. It stays so until the exchange's `leases` are closed."""
        card = self.card(name)
        entry = self._entry_of(card)
        exchange.leases.callback(partial(self._leave, entry, exchange))
        with self._changed:
            entry.dismissed = False
            if entry.model and entry is not self._leaving:
                entry.users.add(exchange)
            else:
                entry.waiting.add(exchange)
                if entry not in self._wanted:
                    self._wanted.append(entry)
                self._changed.notify_all()
            while exchange in entry.waiting and not exchange.failure:
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            if not (entry.model and exchange in entry.users):
                message = f"{entry.listed.card.name} could not be loaded; the server's log has the cause"
                raise ApiError(message, 500, "model", "model_not_loaded")
            return entry.model.adapted(card, entry.listed.named_adapters[card.name]) if card.parent else entry.model

    def dismiss(self, name: str) -> None:
        """Unload a model as soon as it is idle."""
        entry = self._entry_of(self.card(name))
        with self._changed:
            entry.dismissed = entry.model is not None
            self._changed.notify_all()

    def is_ready(self, name: str) -> bool:
        """Whether `lease` would have no need to wait, just now."""
        entry = self._entry_of(self.card(name))
        return entry.model is not None and entry is not self._leaving

    def close(self) -> None:
        """A load under way is not waited for."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for model in self.loaded.values():
            model.close()

    def _entry_of(self, card: ModelCard) -> _Entry:
        return self._entries[card.parent or card.name]

    def _find_card(self, name: str, task: Task | None, exact: bool) -> ModelCard:
        """A name is only ever compared with the listed ones, never opened."""
        if name in self._cards:
            return self._cards[name]
        alike = [card for own, card in self._cards.items() if plain_name(own) == plain_name(name)]
        if len(found := alike or ([] if exact else self._stand_ins(task or Task.GENERATE))) == 1:
            return found[0]
        if not (names := self._names(task)):
            assert task
            raise ApiError(f"this server has no model for {task.value}", 400, "model", "model_not_supported")
        if not name:
            raise ApiError(f"model is missing; give one of {names}", 400, "model", "model_not_found")
        message = f"the model {brief(name):.200} is not found; this server has {names}"
        raise ApiError(message, 404, "model", "model_not_found")

    def _stand_ins(self, task: Task) -> list[ModelCard]:
        """Those that an unlisted name could mean. With adapters they are several, so a slip in a name is an error."""
        able = [entry for entry in self._entries.values() if entry.listed.card.task is task]
        defaults = [entry for entry in able or self._entries.values() if entry.listed.is_default]
        return [card for entry in defaults or able for card in entry.listed.cards]

    def _names(self, task: Task | None) -> str:
        names = [card.name for card in self.cards if task in (None, card.task)]
        return ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))

    def _leave(self, entry: _Entry, exchange: Exchange) -> None:
        with self._changed:
            if exchange in entry.users:
                entry.last_used = monotonic()
            entry.users.discard(exchange)
            entry.waiting.discard(exchange)
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                while not (self._closed or (task := self._next_task())):
                    self._changed.wait()
                if self._closed:
                    return
            assert task
            task()
            task = None  # it may hold a model

    def _next_task(self) -> Callable[[], None] | None:
        """A load or an unload, which is done without the lock. None if there is nothing to do yet."""
        while self._wanted and (self._wanted[0].model or not self._wanted[0].waiting):
            self._let_in(self._wanted.popleft())  # its clients have gone, or it did not have to leave after all
        for entry in self._entries.values():
            if entry.dismissed and not entry.users:
                return self._take_out(entry)
        if not self._wanted:
            self._leaving = None
            return None
        wanted, loaded = self._wanted[0], [entry for entry in self._entries.values() if entry.model]
        if not loaded or sum(entry.listed.memory for entry in [wanted, *loaded]) <= self._memory_limit:
            self._leaving = None
            return partial(self._try_to_load, wanted)
        if not (idle := [entry for entry in loaded if not entry.users]):
            self._leaving = self._leaving or min(loaded, key=lambda entry: entry.last_used)
            return None
        return self._take_out(min(idle, key=lambda entry: entry.last_used))

    def _take_out(self, entry: _Entry) -> Callable[[], None]:
        model, entry.model, entry.dismissed, self._leaving = entry.model, None, False, None
        assert model
        return partial(_unload, model)

    def _try_to_load(self, entry: _Entry) -> None:
        try:
            self._load(entry)
        except BaseException as error:  # a panic in a Rust library is no Exception
            known = isinstance(error, RelumeError)
            logger.error("%s could not be loaded: %s", entry.listed.card.name, error, exc_info=not known)
            with self._changed:
                entry.waiting.clear()
                self._changed.notify_all()

    def _load(self, entry: _Entry) -> None:
        model = entry.listed.serve(self._listener)
        with self._changed:
            entry.model, entry.last_used = model, monotonic()
            self._let_in(entry)

    def _let_in(self, entry: _Entry) -> None:
        entry.users |= entry.waiting
        entry.waiting.clear()
        self._changed.notify_all()


def _unload(model: Served) -> None:
    logger.info("Unloading %s", model.card.name)
    model.close()
    gc.collect()


def plain_name(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.lower().removesuffix(":latest").removesuffix(".gguf")
