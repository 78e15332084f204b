"""What one run of a template may spend. It is counted and not timed, so a chat renders on every machine or on none.

Work is in steps, of which one is about what a node of a template's syntax takes. Size is in characters.
"""

import sys
from collections.abc import ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType, GeneratorType, NoneType
from typing import Any, NoReturn, TypeVar

from jinja2 import Undefined
from jinja2.utils import Namespace

from relume.types.abandonment import stop_if_abandoned
from relume.types.errors import InputError

BASE_STEPS = 1 << 23
STEPS_PER_CHARACTER = 8
STEPS_PER_PAIR = 32  # of messages: for each one, Gemma 4's template looks at all the others
BASE_SIZE = 1 << 22  # of one value
SIZE_PER_CHARACTER = 4
VALUES_HELD = 4  # how many of the largest size fit at once
MAX_BITS = 1 << 12  # of a number
MAX_DEPTH = 200

ITEM = 32  # the size of a place in a list or dict
ITEM_STEPS = 8  # for handling one in Python
COPIED_PER_STEP = 256  # characters

_COLLECTIONS = (list, tuple, range, set, KeysView, ValuesView, ItemsView)
_ATOMS = (float, complex, NoneType, Undefined, BuiltinMethodType, FunctionType, GeneratorType)
_Value = TypeVar("_Value")


class Meter:
    def __init__(self, chat_size: int, messages: int) -> None:
        self._most_steps = BASE_STEPS + STEPS_PER_CHARACTER * chat_size
        self._steps_left, self._pair_steps_left = self._most_steps, STEPS_PER_PAIR * messages**2
        self._most_size = BASE_SIZE + SIZE_PER_CHARACTER * chat_size
        self._made: dict[int, tuple[object, int]] = {}  # by id, with their sizes
        self._held = 0

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            _stop(f"takes over {self._most_steps:,} steps")

    def spend_on_pairs(self, steps: int) -> None:
        """For the searching and copying that real templates do anew for each message. Neither keeps any memory."""
        stop_if_abandoned()  # this allowance lasts for minutes in a long chat
        covered = min(steps, self._pair_steps_left)
        self._pair_steps_left -= covered
        self.spend(steps - covered)

    def allow(self, size: int) -> None:
        """Call it before making a value of this size."""
        if size > self._most_size:
            _stop(f"makes a text or list of over {self._most_size:,} characters")

    def allow_number(self, bits: int) -> None:
        if bits > MAX_BITS:
            _stop(f"makes a number of over {MAX_BITS:,} bits")
        self.spend(bits >> 3)

    def weigh(self, value: Any, depth: int = 0) -> int:
        """The size of a value written out in full. A list that holds another twice is small until it is printed."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3 + 1
        if isinstance(value, dict):
            value = [*value, *value.values()]
        elif isinstance(value, _ATOMS):
            return ITEM
        elif isinstance(value, Namespace):
            value = [value._Namespace__attrs]
        elif not isinstance(value, _COLLECTIONS):
            raise TypeError(f"a {type(value).__name__} is not data")
        if depth > MAX_DEPTH:
            _stop(f"nests values more than {MAX_DEPTH} deep")
        self.spend(ITEM_STEPS * (2 + len(value)))
        size = ITEM * len(value)
        for item in value:
            size += len(item) if type(item) is str else self.weigh(item, depth + 1)
        self.allow(size)
        return size

    def hold(self, value: _Value) -> _Value:
        """Count a new value for as long as the template keeps it."""
        if isinstance(value, str):
            size = len(value)
        elif isinstance(value, (list, tuple, dict, set)):
            size = ITEM * len(value)
        else:
            if isinstance(value, int):
                self.allow_number(value.bit_length())
            return value
        self.spend(ITEM_STEPS)
        if size >= COPIED_PER_STEP:
            self.spend_on_pairs(size // COPIED_PER_STEP)
        if size > ITEM and id(value) not in self._made:  # the steps bound the smaller ones
            self.allow(size)
            self._made[id(value)] = value, size + 4 * ITEM
            self._held += size + 4 * ITEM
            if self._held > VALUES_HELD * self._most_size:
                self._forget_dropped()
        return value

    def _forget_dropped(self) -> None:
        """A template that appends to one text makes far more than it holds. Strings take no weak references."""
        self.spend(len(self._made) * ITEM_STEPS)
        unused = _references((object(), 0))
        for key in reversed(list(self._made)):  # a list goes before what is in it
            if _references(self._made[key]) <= unused:
                self._held -= self._made.pop(key)[1]
        if self._held > VALUES_HELD * self._most_size:
            _stop(f"holds over {VALUES_HELD * self._most_size:,} characters at once")


# Unset while a template is compiled, so Jinja's attempts to work out constants fail, and it leaves them for the run.
METER: ContextVar[Meter] = ContextVar("meter")


def _references(entry: tuple[object, int]) -> int:
    return sys.getrefcount(entry[0])


class TemplateStoppedError(InputError):
    """The template has used up its budget, so trying it on another form of the chat would only cost as much again."""


def _stop(excess: str) -> NoReturn:
    raise TemplateStoppedError(
        f"the chat template was stopped, since it {excess} for this chat; "
        "supply another with set_chat_template() or --chat-template"
    )
