"""Which tensor type each matrix gets from `quantize`."""

from relume.formats.tensors import TensorType
from relume.loading.recipe import PlannedWeights

# Four bits cost most in the tables that tokens enter and leave by.
_TABLES = ("embedding", "layer_embedding", "output")


def target_types(plan: PlannedWeights, matrix: str, quantize: str | None) -> list[TensorType]:
    """The type of each of a matrix's parts after conversion."""
    parts = plan.matrices[matrix]
    if quantize is None or stays_float(matrix) or parts[0].columns % 32:
        return [part.type for part in parts]
    if quantize != "q4_k":
        return [TensorType.Q8_0 if matrix in _TABLES else TensorType[quantize.upper()]] * len(parts)
    choices = [_q4_k_choice(plan, matrix, is_last=index == len(parts) - 1) for index in range(len(parts))]
    return [substitute if parts[0].columns % wanted.block_values else wanted for wanted, substitute in choices]


def _q4_k_choice(plan: PlannedWeights, matrix: str, is_last: bool) -> tuple[TensorType, TensorType]:
    """A part's type, and its substitute for rows that are no multiple of 256.

    A fifth bit takes away three quarters of the squared error, and a sixth only three sixteenths more. So every layer
    gets a fifth bit where errors hurt most: in attention's values, and in the way out of the feed-forward.
    """
    role = matrix.rpartition(".")[2]
    is_only_looked_up = matrix == "embedding" and "output" in plan.matrices
    if matrix in _TABLES and not is_only_looked_up:
        return TensorType.Q6_K, TensorType.Q8_0
    if role == "head_values":  # of MLA
        return TensorType.Q5_K, TensorType.Q8_0
    if role in ("qkv", "kv") and is_last:  # the values, all three as one tensor, or queries that stand alone
        return TensorType.Q5_K, TensorType.Q8_0 if len(plan.matrices[matrix]) > 1 else TensorType.Q5_0
    return TensorType.Q5_K if role == "down" else TensorType.Q4_K, TensorType.Q5_0


def count_substituted(plan: PlannedWeights) -> int:
    """How many matrices `q4_k` quantises to other types than its own, which have blocks of 256."""
    kinds = (target_types(plan, matrix, "q4_k")[0] for matrix in plan.matrices)
    return sum(kind in (TensorType.Q5_0, TensorType.Q8_0) for kind in kinds)


def stays_float(matrix: str) -> bool:
    """Rounding would cost these much, and save little."""
    return matrix.rpartition(".")[2] in (
        "router",
        "beta_alpha",
        "indexer",
        "positions",
        "types",
        "pooled",
        "patches",
        "class",
    )
