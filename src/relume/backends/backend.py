"""What loading and the engine need from a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from relume.backends.adapters import AdapterSlots, PackedAdapter, Updates
from relume.backends.caches import CacheGroup
from relume.backends.ops import Cache, Matrix, Rows, Vector
from relume.formats.tensors import TensorType

# Rows may be packed in pieces of any multiple of this; the pieces, end to end, are the packed whole.
PACK_ROWS = 16

# What activations are rounded to before they meet BF16 weights.
Precision: TypeAlias = Literal["f32", "bf16"]

# Called as `forward(ops, *inputs)`, with each input array turned into `Rows`.
Forward: TypeAlias = Callable[..., Rows]
# int32 or float32, of one or two dimensions. A one-dimensional array is a column.
Inputs: TypeAlias = Sequence[NDArray[Any]]
Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True, slots=True)
class PackedRows:
    """Rows of a matrix, all of one type, in a back end's layout."""

    type: TensorType
    rows: int
    columns: int
    data: NDArray[np.uint8]


class Graph(Protocol[Result]):
    @property
    def bytes(self) -> int:
        """The memory of its own buffers, which dropping it frees."""

    def replay(self, inputs: Inputs) -> Result:
        """Run on inputs no longer than those captured. The result is valid until the next replay."""


class Executor(Protocol[Result]):
    def capture(self, forward: Forward, largest: Inputs) -> Graph[Result]:
        """Record `forward` for inputs of up to these shapes."""

    def run(self, forward: Forward, inputs: Inputs) -> Result:
        """Run `forward` op by op, with no graph."""


class Backend(Executor[NDArray[np.float32]], Protocol):
    layout: str  # names the packed form, in the model cache's keys
    prefers_bf16: bool  # whether an F16 matrix is to become BF16 if that changes no value

    def describe(self) -> str:
        """The device, for people: "CPU (avx2, 2 threads)"."""

    def packed_size(self, stored_as: TensorType, rows: int, columns: int) -> int:
        """The bytes that `pack` writes."""

    def pack(self, stored_as: TensorType, rows: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
        """Lay out `rows`, of shape (rows, bytes a row), in the flat `out`. Threads may call this at once."""

    def matrix(self, parts: Sequence[PackedRows]) -> Matrix:
        """One matrix of the parts' rows. Parts of one type that lie end to end in memory run as one."""

    def vector(self, values: NDArray[np.float32]) -> Vector:
        """Weights for a norm, a bias or a rope."""

    def adapter(self, updates: Updates) -> PackedAdapter:
        """A LoRA adapter's weights. Threads may call this at once."""

    def adapter_slots(self) -> AdapterSlots:
        """Empty ones, for the passes of one runner."""

    def block_bytes(self, group: CacheGroup, block_size: int) -> int:
        """The memory of one block, over all the group's layers."""

    def cache(self, group: CacheGroup, blocks: int, block_size: int) -> Cache:
        """One group's storage, which never moves."""

    def copy_block(self, cache: Cache, source: int, target: int) -> None:
        """Within the cache of a KV group. States are never copied."""

    def release_blocks(self, cache: Cache, blocks: range) -> None:
        """Give consecutive blocks' memory back to the system, and lose their content. A device keeps its own memory."""


@runtime_checkable
class Exact(Protocol):
    """What a back end adds if a block's bits depend on no schedule, so that another process can use them."""

    def arithmetic(self) -> str:
        """Names all that they do depend on, of the back end."""

    def block_content(self, cache: Cache, block: int) -> NDArray[np.uint8]:
        """The block's own memory, to read or to fill."""


class Draw(NamedTuple):
    """How to choose a token from a row of logits, as `sampling.draw` does. A temperature of 0 takes the best."""

    temperature: float = 0.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    point: float = 0.0  # in [0, 1)


class Drawn(NamedTuple):
    token: int
    log_prob: float


@runtime_checkable
class Accelerator(Protocol):
    """What a back end adds if its graphs have fixed shapes and its results are costly to fetch."""

    steps: Executor[Rows]  # leaves results on the device; of a graph's inputs, only flat block tables may be shorter
    needs_warm_up: bool  # whether kernels are compiled or loaded, or graphs captured, at their first use

    def needs_rectangular_table(self, group: CacheGroup) -> bool:
        """Whether a graph needs this group's block table with a row for each token."""

    def free_memory(self) -> int | None:
        """Bytes, or None if the device uses the host's memory."""

    def read_logits(self, logits: Rows, draws: Sequence[Draw | None]) -> Sequence[NDArray[np.float32] | Drawn]:
        """For each draw, its row's token. The row itself where there is no draw, or no finite best logit."""


def needs_warm_up(backend: Backend) -> bool:
    return isinstance(backend, Accelerator) and backend.needs_warm_up
