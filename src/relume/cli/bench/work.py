"""The bytes and arithmetic that a token takes, to set a rate against the machine's limits."""

from collections.abc import Iterator

from relume.backends.cpu.operands import CpuMatrix
from relume.loading.model import LoadedModel


def bytes_a_token(model: LoadedModel) -> float:
    return sum(matrix.bytes * share for _, matrix, share in _used_matrices(model))


def multiply_adds_a_token(model: LoadedModel) -> float:
    """Of a prompt's matrix products. Few of its tokens go through the last layers, so those are not counted."""
    counted = tuple(f"layers.{index}." for index in range(model.decoder.config.stack.last_storing))
    return sum(
        matrix.rows * matrix.columns * share
        for name, matrix, share in _used_matrices(model)
        if name.startswith(counted)
    )


def _used_matrices(model: LoadedModel) -> Iterator[tuple[str, CpuMatrix, float]]:
    """Those that a token is multiplied with, and how much of each."""
    weights, experts = model.decoder.weights, model.decoder.config.stack.mixture
    share_of_experts = experts.used / experts.count if experts else 1
    looked_up = {"positions", "layer_embedding", "embedding" if "output" in weights else None}
    for name, matrix in weights.items():
        if isinstance(matrix, CpuMatrix) and name not in looked_up:
            yield name, matrix, share_of_experts if ".experts." in name else 1
