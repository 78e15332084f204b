"""Jinja's sandbox, with every operation paid for before it is done."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import wraps
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace

from relume.text.sandbox import prices
from relume.text.sandbox.meter import ITEM, ITEM_STEPS, METER, Meter
from relume.text.sandbox.rewriting import with_meter

MAX_CHARACTERS = 1 << 19  # of a template's source
MAX_TOKENS = 1 << 14  # names, operators and so on; Gemma 4's template has 3,658
MAX_VARIABLES = 1 << 10
MAX_BLOCK_DEPTH = 32

_CALL_STEPS = 32
_DICT_ATTRIBUTES = frozenset(dir(dict))
_MAKERS_OF_BYTES = ("encode", "to_bytes")  # a chat has no use for them, and some codecs are quadratic
_Function = Callable[..., Any]


class TooLargeError(Exception):
    """A template's source would take too long to compile."""


class MeteredEnvironment(ImmutableSandboxedEnvironment):
    """Its templates run only while `METER` is set."""

    intercepted_binops = frozenset(prices.OPERATORS)

    def __init__(
        self,
        extensions: Sequence[type[Extension]],
        filters: Mapping[str, _Function],
        tests: Mapping[str, _Function],
        functions: Mapping[str, _Function],
    ) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        del self.globals["lipsum"]
        self.globals.update(functions)
        self._global_names = {id(function): name for name, function in self.globals.items()}
        self.filters = _all_priced({**self.filters, **filters}, prices.FREE_FILTERS) | _ADDED_FILTERS
        all_tests: dict[str, Any] = {**self.tests, **tests}
        self.tests = {**_all_priced(all_tests, prices.FREE_TESTS)}

    def compile_metered(self, source: str) -> jinja2.Template:
        if len(source) > MAX_CHARACTERS:
            raise TooLargeError(f"it has {len(source):,} characters, and the limit is {MAX_CHARACTERS:,}")
        if any(number >= MAX_TOKENS for number, _ in enumerate(self.lex(source))):
            raise TooLargeError(f"it has over {MAX_TOKENS:,} names, operators and other pieces")
        tree = self.parse(source)
        # Jinja copies its table of variables for every branch, and searches a block once for each one around it.
        if _nesting(tree) > MAX_BLOCK_DEPTH:
            raise TooLargeError(f"its blocks are nested more than {MAX_BLOCK_DEPTH} deep")
        if len({node.name for node in tree.find_all((nodes.Name, nodes.Macro))}) > MAX_VARIABLES:  # type: ignore[attr-defined]
            raise TooLargeError(f"it has over {MAX_VARIABLES:,} variables")
        with_meter(tree).set_environment(self)
        return self.from_string(tree)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Joins the output of the template, a macro or a block."""
        meter, kept, size = METER.get(), [], 0
        for piece in pieces:
            kept.append(piece)
            meter.allow(size := size + len(piece) + 1)
        return meter.hold("".join(kept))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = METER.get()
        prices.OPERATORS[operator](meter, left, right)
        return meter.hold(self.binop_table[operator](left, right))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]  # as Jinja would after an exception, which takes longer than all the metering
        if type(obj) is Namespace and not attribute.startswith("_") and attribute in (held := obj._Namespace__attrs):
            return held[attribute]
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is not int and not (type(argument) is str and len(argument) < ITEM):
            _key(argument)
        if isinstance(obj, type):  # `dict[str]` would be `dict` without its price
            return self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if attr in _MAKERS_OF_BYTES or isinstance(obj, type):  # `dict.get` would be a method without its price
            return False
        return super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formatter := super().wrap_str_format(value)) is None:
            return None

        def format_after_trial(*args: Any, **options: Any) -> str:
            fields = args[0] if value.__name__ == "format_map" and args else options
            _FormatTrial(self, value.__self__).vformat(value.__self__, args, fields)
            return formatter(*args, **options)

        return format_after_trial

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        meter = METER.get()
        meter.spend(_CALL_STEPS + ITEM_STEPS * (len(args) + len(options)))
        if isinstance(function, Macro | LoopContext | BlockReference):  # their bodies pay
            return super().call(context, function, *args, **options)
        args = tuple(map(_listed, args))
        own = {name: value for name, value in options.items() if name not in ("_loop_vars", "_block_vars")}
        if isinstance(function, BuiltinMethodType | MethodType):
            name = "str.join" if function.__name__ == "join" else function.__name__
            if name != "items":  # the method gives a view, and the filter goes through it
                prices.price_of(name)(meter, function.__self__, *args, **own)
        elif name := self._global_names.get(id(function), ""):
            if name == "namespace" and args:
                prices.price_of("dict")(meter, *args)
            prices.price_of(name)(meter, *args, **own)
        result = super().call(context, function, *args, **options)
        return result if getattr(function, "__name__", "") == "get" else _hold_with_items(meter, result)


class _FormatTrial(SandboxedFormatter):
    """Pays field by field, since a field's width can come from another field."""

    def __init__(self, environment: MeteredEnvironment, text: str) -> None:
        super().__init__(environment)
        self._meter, self._size = METER.get(), len(text)
        prices.write(self._meter, len(text))
        self._meter.spend(_CALL_STEPS * sum(map(text.count, "{.[")))

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        self._grow(self._meter.weigh(value))
        return super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._grow(sum(map(int, re.findall(r"\d{1,20}", format_spec))))
        return super().format_field(value, format_spec)

    def _grow(self, size: int) -> None:
        prices.write(self._meter, size)
        self._size += size
        self._meter.allow(self._size)


def _nesting(node: nodes.Node) -> int:
    inner = (_nesting(child) for child in node.iter_child_nodes() if isinstance(child, nodes.Stmt))
    return hasattr(node, "body") + max(inner, default=0)


def _all_priced(functions: Mapping[str, _Function], free: frozenset[str]) -> dict[str, _Function]:
    return {name: each if name in free else _priced(each, prices.price_of(name)) for name, each in functions.items()}


def _priced(function: _Function, price: prices.Price) -> _Function:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its context first

    @wraps(function)
    def priced(*args: Any, **options: Any) -> Any:
        meter = METER.get()
        meter.spend(_CALL_STEPS + ITEM_STEPS * len(options))
        given = [*map(_listed, args[skipped:])]
        price(meter, *given, **options)
        result = function(*args[:skipped], *given, **options)
        if type(result) is bool:
            return result
        if isinstance(result, Iterator):  # run now: chains of lazy filters could be of any depth and cost
            return (item for item in _hold_with_items(meter, list(result)))
        return _hold_with_items(meter, result)

    return priced


def _listed(value: Any) -> Any:
    if isinstance(value, LoopContext):
        raise TypeError("`loop` is not data")
    return list(value) if type(value) is GeneratorType else value


def _hold_with_items(meter: Meter, value: Any) -> Any:
    """The items may be new too, as those of `split` are, and may outlive their list."""
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, dict):
                meter.hold(item)
    return meter.hold(value)


def _text(value: Any) -> str:
    if type(value) is str:
        return value
    prices.write(meter := METER.get(), meter.weigh(value))
    return meter.hold("".join([str(value)]))


def _turns(items: Any, steps_each: int, only_looks: bool) -> Any:
    meter, items = METER.get(), _listed(items)
    if isinstance(items, Sized):  # anything else fails in the loop, with a better message
        (meter.spend_on_pairs if only_looks else meter.spend)(len(items) * steps_each)
    return items


def _contains(whole: Any, constant: Any) -> bool:
    """Mostly a key in a message, which needs no more than the steps of its syntax."""
    if type(whole) is not dict:
        prices.search(METER.get(), constant, whole := _listed(whole))
    return constant in whole


def _key(value: Any) -> Any:
    """What is about to be hashed or compared."""
    prices.compare(METER.get(), value)
    return value


_ADDED_FILTERS: dict[str, _Function] = {
    "metered steps": lambda steps: METER.get().spend(steps),
    "metered turns": _turns,
    "metered text": _text,
    "metered contains": _contains,
    "metered key": _key,
    "metered value": lambda value: METER.get().hold(value),
    "metered concat": lambda *values: MeteredEnvironment.concat(map(_text, values)),
}
