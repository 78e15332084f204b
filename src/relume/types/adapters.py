"""LoRA adapters, and which of them a request uses."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from relume.types.errors import ConfigError
from relume.types.settings import brief, number, require

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class AdaptedModule(NamedTuple):
    """Adds `scale * up @ down` to one matrix of a model."""

    down: "NDArray[np.float32]"
    up: "NDArray[np.float32]"
    scale: float


class AdapterWeights:
    """What an `Adapter` has read. It never changes, and equals only itself."""

    name: str = ""
    modules: Mapping[str, AdaptedModule] = {}  # by their names in the file
    gguf_architecture: str | None = None  # None unless the names and the order of rows are llama.cpp's
    digest: bytes = b""  # of all that it adds

    def __bool__(self) -> bool:
        return bool(self.modules)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Adapter({self.name!r})" if self else "Adapter()"


class AdapterConfig:
    """Adapters, each with a weight, called alpha, on what it adds."""

    class Mode(IntEnum):
        """All run alike: adapters are never merged, so any request may choose others."""

        MODE_AUTO = 0
        MODE_DYNAMIC = 1
        MODE_STATIC_RANK = 2
        MODE_STATIC = 3
        MODE_FUSE = 4

    def __init__(
        self,
        adapter: "AdapterWeights | Sequence[AdapterWeights | tuple[AdapterWeights, float]] | Mode | None" = None,
        alpha: "float | Mode | None" = None,
        mode: Mode = Mode.MODE_AUTO,
        *,
        adapters: Sequence[AdapterWeights | tuple[AdapterWeights, float]] | None = None,
    ) -> None:
        """Takes `(adapter)`, `(adapter, alpha)` or a list of either, and then a mode."""
        require(isinstance(mode, self.Mode), f"mode must be an AdapterConfig.Mode, not {brief(mode)}")
        require(adapter is None or adapters is None, "give adapter or adapters, not both")
        first, weight = (None if isinstance(each, self.Mode) else each for each in (adapter, alpha))
        given: Any = first if adapters is None else adapters
        self._alphas: dict[AdapterWeights, float] = {}
        if given is None or isinstance(given, list | tuple):
            require(weight is None, "alpha goes with one adapter; for several, give a list of (adapter, alpha) pairs")
            pairs: Any = (each if isinstance(each, tuple | list) else (each, 1) for each in given or ())
            self.set_adapters_and_alphas(pairs)
        else:
            self.add(given, 1.0 if weight is None else weight)  # type: ignore[arg-type]

    def add(self, adapter: AdapterWeights, alpha: float = 1.0) -> Self:
        if not isinstance(adapter, AdapterWeights):
            raise ConfigError(f"expected an Adapter, as from Adapter(path), not {brief(adapter)}")
        require(adapter, "this Adapter is empty; make one with Adapter(path)")
        require(adapter not in self._alphas, f"{adapter!r} is in this AdapterConfig already; use set_alpha")
        self._alphas[adapter] = number("alpha", alpha)
        return self

    def remove(self, adapter: AdapterWeights) -> Self:
        del self._alphas[self._known(adapter)]
        return self

    def set_alpha(self, adapter: AdapterWeights, alpha: float) -> Self:
        self._alphas[self._known(adapter)] = number("alpha", alpha)
        return self

    def get_alpha(self, adapter: AdapterWeights) -> float:
        return self._alphas[self._known(adapter)]

    def get_adapters(self) -> list[AdapterWeights]:
        return list(self._alphas)

    def get_adapters_and_alphas(self) -> list[tuple[AdapterWeights, float]]:
        return list(self._alphas.items())

    def set_adapters_and_alphas(self, adapters: Iterable[tuple[AdapterWeights, float]]) -> None:
        fresh = object.__new__(AdapterConfig)
        fresh._alphas = {}
        for pair in adapters:
            require(isinstance(pair, tuple | list) and len(pair) == 2, f"expected (adapter, alpha), not {brief(pair)}")
            fresh.add(*pair)
        self._alphas = fresh._alphas

    def __copy__(self) -> "AdapterConfig":
        return AdapterConfig(self.get_adapters_and_alphas())

    def __bool__(self) -> bool:
        return bool(self._alphas)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdapterConfig) and self._alphas == other._alphas

    def __repr__(self) -> str:
        return f"AdapterConfig({self.get_adapters_and_alphas()})"

    def _known(self, adapter: AdapterWeights) -> AdapterWeights:
        is_known = isinstance(adapter, AdapterWeights) and adapter in self._alphas
        require(is_known, f"{brief(adapter)} is not in this AdapterConfig; add it first")
        return adapter


NamedAdapters: TypeAlias = Mapping[str, AdapterConfig]  # which a server lists as models
