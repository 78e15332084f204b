"""A layer of a model with several residual streams."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Rows
from relume.models.blocks.block import Context, FeedForward, Scope
from relume.models.blocks.streams import Streams
from relume.models.layer import Layer

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class StreamLayer(Layer):
    feed_forward: FeedForward
    norm: Streams
    first: bool = False  # whether it gets one stream, from which all start

    def take(self, take: "Taker") -> None:
        if self.ngrams:
            self.ngrams.take(take, self.norm)
        self.norm.take_branch(take, "mixer_streams", "hc_attn")
        self.mixer.take(take)
        self.norm.take_branch(take, "feed_forward_streams", "hc_ffn")
        self.feed_forward.take(take)

    def forward(self, scope: Scope, x: Rows, context: Context) -> Rows:
        streams = self.norm
        if self.first:
            x = streams.repeat(scope, x)
        if self.ngrams:
            x = scope.ops.add(x, self.ngrams.forward(scope, x, streams, context))
        read, shares = streams.read(scope, x, "mixer_streams")
        mixed = self.mixer.mix(scope, read, context)
        x, mixed, shares = (context.going_on(scope.ops, rows) for rows in (x, mixed, shares))
        scope = context.scope_going_on(scope)
        x = streams.write(scope, x, self.mixer.project(scope, mixed), shares)
        read, shares = streams.read(scope, x, "feed_forward_streams")
        return streams.write(scope, x, self.feed_forward.forward(scope, read), shares)
