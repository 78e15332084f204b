"""A model's files, opened: its settings and views of its tensors."""

import mmap
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from relume.formats.tensors import StoredTensor

Kind = Literal["gguf", "safetensors", "openvino"]


@dataclass
class Checkpoint:
    """`metadata` holds a GGUF's keys or the content of config.json.

    `other_tensors` gives the stored type of each safetensors entry that cannot be a weight, such as an integer mask.
    A family discards those that it knows and refuses the rest. `integers` has the values of the short I64 ones.
    """

    kind: Kind
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    other_tensors: dict[str, str] = field(default_factory=dict)
    mappings: list[mmap.mmap] = field(default_factory=list, repr=False)
    integers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    rescaled: bool = False  # whether AWQ may have moved factors between a feed-forward's matrices

    def release(self, data: NDArray[np.uint8]) -> None:
        """Drop the mapped pages behind `data` from resident memory. Reading it again brings them back."""
        if not hasattr(mmap, "MADV_DONTNEED") or data.size == 0:
            return
        low, high = byte_bounds(data)
        for mapping in self.mappings:
            base, end = byte_bounds(np.frombuffer(mapping, np.uint8))
            if base <= low < end:
                start = (low - base) // mmap.PAGESIZE * mmap.PAGESIZE
                mapping.madvise(mmap.MADV_DONTNEED, start, high - base - start)
