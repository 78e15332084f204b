"""The adapters of an engine's requests, each fitted to its model once."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from relume.backends.adapters import ADAPTER_SLOTS, PackedAdapter
from relume.loading.model import LoadedModel
from relume.types.adapters import AdapterConfig, AdapterWeights
from relume.types.errors import ModelError, RelumeError
from relume.types.settings import require


@dataclass(frozen=True, eq=False)
class FittedAdapter:
    digest: bytes
    packed: PackedAdapter


Blend: TypeAlias = tuple[tuple[FittedAdapter, float], ...]  # a request's adapters and their strengths, by digest


class AdapterShelf:
    """For any thread. What is fitted stays for as long as its `Adapter` or a request with it does."""

    def __init__(self, model: LoadedModel) -> None:
        self._model: LoadedModel | None = model
        self._held: WeakKeyDictionary[AdapterWeights, FittedAdapter] = WeakKeyDictionary()
        self._by_digest: WeakValueDictionary[bytes, FittedAdapter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def blend(self, config: AdapterConfig | None) -> Blend:
        """The same for any configs that add the same, whatever their order."""
        pairs = config.get_adapters_and_alphas() if config else []
        count = sum(alpha != 0 for _, alpha in pairs)
        require(count <= ADAPTER_SLOTS, f"a request can use {ADAPTER_SLOTS} adapters at once, not {count}")
        strengths: defaultdict[FittedAdapter, float] = defaultdict(float)
        for adapter, alpha in pairs:
            strengths[self.fit(adapter)] += alpha
        return tuple(sorted((pair for pair in strengths.items() if pair[1]), key=lambda pair: pair[0].digest))

    def fit(self, adapter: AdapterWeights) -> FittedAdapter:
        fitted = self._held.get(adapter) or self._by_digest.get(adapter.digest) or self._pack(adapter)
        with self._lock:  # another thread may have been quicker
            fitted = self._held[adapter] = self._by_digest.setdefault(adapter.digest, fitted)
        return fitted

    def close(self) -> None:
        self._model = None
        self._held.clear()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _pack(self, adapter: AdapterWeights) -> FittedAdapter:
        from relume.models.adapter_fit import fit_adapter

        if (model := self._model) is None:
            raise RelumeError("this pipeline is closed; make a new one")
        try:
            updates = fit_adapter(adapter, model.decoder.config)
        except ModelError as error:
            raise ModelError(f"The adapter {adapter.name} cannot be used with {model.name}: {error}") from None
        return FittedAdapter(adapter.digest, model.backend.adapter(updates))
