"""What the families of encoders share."""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import metadata as limits
from relume.models.blocks.packed_attention import PackedAttention
from relume.models.blocks.projection import Projection
from relume.models.conventions import Taker
from relume.models.encoder import EncoderConfig, PoolingMode
from relume.models.metadata import Metadata

LINEAR_BIASES = frozenset({"qkv", "attention_output", "up", "down"})


def plain_attention(settings: Metadata, width: int, heads_key: str) -> PackedAttention:
    """With heads that share the width evenly, and no rope."""
    heads = settings.count(heads_key, limits.MAX_HEADS)
    if width % heads or width // heads > limits.MAX_HEAD_SIZE:
        raise settings.invalid(heads_key, f"a count that divides {width} columns into heads of 1024 or fewer")
    return PackedAttention(heads, heads, width // heads, (width // heads) ** -0.5)


def require_pairs(settings: Metadata, attention: PackedAttention, heads_key: str) -> None:
    if attention.head_size % 2:
        raise settings.invalid(heads_key, "a count that gives heads of an even size, for rope")


def count_labels(take: Taker) -> int:
    name = take.spell("cls.output.weight")
    return take.height("cls.output.weight") if take.weights.rank(name) > 1 else 1


def with_classifier(
    config: EncoderConfig, take: Taker, pooling: PoolingMode, hidden: Sequence[Projection] = ()
) -> EncoderConfig:
    """The classifier is at most one hidden layer, and then a score for each label."""
    head = (*hidden, Projection(config.width, count_labels(take)))
    for index, (projection, source) in enumerate(zip(head, ("cls", "cls.output")[-len(head) :], strict=True)):
        projection.take(take, index, source)
    return replace(config, pooling=(pooling,), head=head)


def labels_named(name: str) -> dict[str, str]:
    """For a `Convention`: what a format calls the classifier's last layer."""
    return {f"cls.output.{part}": f"{name}.{part}" for part in ("weight", "bias")}
