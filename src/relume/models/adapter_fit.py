"""Finds where an adapter's modules lie in a decoder's matrices, which are joined and reordered as they are loaded.

The blocks take their tensors once more, from a stand-in whose rows hold only their own numbers. So an adapter follows
the same steps as the weights, and needs none of the model's files.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import NDArray

from relume.backends.adapters import LowRank
from relume.formats.checkpoint import Checkpoint
from relume.formats.files import quoted
from relume.formats.lora import MERGE
from relume.formats.rows import Bytes, SourceRows
from relume.formats.tensors import TensorType
from relume.models.adapter_names import INTERLEAVED, lacking_kind, meanings
from relume.models.blocks.delta_net import DeltaNet
from relume.models.conventions import GGUF, Convention, Taker
from relume.models.decoder import DecoderConfig
from relume.models.weights import Weights
from relume.types.adapters import AdaptedModule, AdapterWeights
from relume.types.errors import ModelError

_OTHER_MODEL = "it was made for another model"


def fit_adapter(adapter: AdapterWeights, config: DecoderConfig) -> dict[str, list[LowRank]]:
    """By the names of the decoder's matrices, in the order of a pass. Raises unless every module has a place."""
    architecture, layers = adapter.gguf_architecture, _layers_in_file(config)
    wanted: dict[str, tuple[str, AdaptedModule]] = {}  # by tensor
    for name, module in adapter.modules.items():
        place, sources = meanings(name, architecture)
        if not sources:
            raise _no_place(name)
        if place is not None and place >= len(layers):
            raise ModelError(f"{_OTHER_MODEL}: it adapts {quoted(name)}, and the model has {len(layers)} layers")
        if config.rescaled and sources[0].startswith(("ffn_up", "ffn_gate_up", "ffn_down")):
            raise ModelError(
                f"it adapts {quoted(name)}, which AWQ has rescaled in this export; "
                "export the model without --awq, or merge the adapter first"
            )
        mixer = None if place is None else config.stack.layers[layers[place]].mixer
        if mixer and mixer.cache_source is not None and sources[0] in ("attn_k", "attn_v"):
            continue  # the layer reads another's keys and values, in training too
        if isinstance(mixer, DeltaNet) and mixer.tiled != (architecture is not None):
            module = _in_order_of(mixer, sources[0], module)
        prefix = "" if place is None else GGUF.layer.format(layers[place])
        for source in sources:
            if wanted.setdefault(f"{prefix}{source}.weight", (name, module))[0] != name:
                raise ModelError(f"it adapts {quoted(name)} under two names; save one adapter alone")

    weights = _StandIn(wanted)
    taker = _NotingTaker(weights, Convention(GGUF.layer, {}, interleaved=architecture in INTERLEAVED), config.width)
    config.take(taker)
    updates, unplaced = defaultdict(list), dict.fromkeys(name for name, _ in wanted.values())
    for matrix in taker.linears:
        for tensor, shape, places, rows in weights.origins(matrix):
            name, module = wanted[tensor]
            if (own := (len(module.up), module.down.shape[1])) != shape:
                raise ModelError(f"{_OTHER_MODEL}: its {quoted(name)} has shape {own}, and the model's has {shape}")
            up = np.zeros((places[-1] + 1 - places[0], len(module.down)), np.float32)
            up[places - places[0]] = module.up[rows]
            updates[matrix].append(LowRank(module.down, up, module.scale, int(places[0])))
            unplaced.pop(name, None)
    for name in unplaced:
        raise _no_place(name)
    return dict(updates)


def _no_place(module: str) -> ModelError:
    if kind := lacking_kind(module):
        return ModelError(f"it adapts {kind} ({quoted(module)}), which Relume does not implement; {MERGE}")
    return ModelError(f"it adapts {quoted(module)}, which is no linear module of this model that Relume knows")


def _layers_in_file(config: DecoderConfig) -> list[int]:
    """For each of a file's layers, ours. Nemotron-H's files count a feed-forward as a layer."""
    apart = config.architecture.startswith("nemotron_h")
    counts = [1 + bool(apart and layer.feed_forward) for layer in config.stack.layers]
    return [index for index, count in enumerate(counts) for _ in range(count)]


def _in_order_of(mixer: DeltaNet, source: str, module: AdaptedModule) -> AdaptedModule:
    """With the value heads moved from GGUF's order to that of transformers, or back."""
    size = {"ssm_beta": 1, "ssm_alpha": 1}.get(source, mixer.value_size)
    if source not in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha", "ssm_out"):
        return module
    grid = (mixer.key_heads, -1, size) if mixer.tiled else (-1, mixer.key_heads, size)
    order = np.arange(mixer.value_heads * size).reshape(grid).swapaxes(0, 1).ravel()

    def moved(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        first = len(rows) - len(order)  # the values come last. A wrong shape is refused later
        return rows if first < 0 else np.concatenate([rows[:first], rows[first:][order]])

    return module._replace(down=moved(module.down.T).T) if source == "ssm_out" else module._replace(up=moved(module.up))


@dataclass(frozen=True, slots=True)
class _NumberedRows(SourceRows):
    """A row is two int32: its tensor's number, and its own."""

    number: int

    def _read(self, start: int, stop: int) -> Bytes:
        return np.stack([np.full(stop - start, self.number), np.arange(start, stop)], 1).astype(np.int32).view(np.uint8)

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return []


class _StandIn(Weights):
    """Gives whatever is asked for. Where a block looks for one of several forms, it has the adapter's."""

    def __init__(self, adapted: Collection[str]) -> None:
        super().__init__(Checkpoint("gguf", {}, {}))
        self._adapted = adapted
        self._taken: list[tuple[str, tuple[int, ...]]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._adapted

    def squeeze(self, name: str) -> None:
        pass

    def height(self, name: str, most: int, axis: int = 0) -> int:
        return 1

    def take_values(self, name: str, *shape: int) -> NDArray[np.float32]:
        return np.ones(shape, np.float32)

    def take_rows(self, name: str, *shape: int) -> SourceRows:
        self._taken.append((name, shape))
        return _NumberedRows(TensorType.F32, prod(shape[:-1]), shape[-1], len(self._taken) - 1)

    def origins(self, matrix: str) -> Iterator[tuple[str, tuple[int, ...], NDArray[np.intp], NDArray[np.int32]]]:
        """For each adapted tensor in a matrix: its name and shape, the rows that it fills, and its own in them."""
        numbers, rows = np.concatenate([part.read() for part in self.matrices[matrix]]).view(np.int32).T
        for number in np.unique(numbers):
            name, shape = self._taken[number]
            if name in self._adapted:
                places = np.flatnonzero(numbers == number)
                yield name, shape, places, rows[places]


@dataclass(frozen=True, slots=True)
class _NotingTaker(Taker):
    linears: list[str] = field(default_factory=list)  # the matrices that `Scope.linear` multiplies

    def linear(self, name: str, heights: Mapping[str, int], columns: int | None = None) -> None:
        Taker.linear(self, name, heights, columns)
        self.linears.append(self.prefix + name)
