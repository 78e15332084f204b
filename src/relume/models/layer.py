"""One layer: its blocks, and how their results join the rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Rows
from relume.models.blocks.block import Context, FeedForward, Mixer, Scope
from relume.models.blocks.norm import Norm

if TYPE_CHECKING:
    from relume.models.blocks.layer_embeddings import LayerEmbeddings
    from relume.models.blocks.ngrams import Ngrams
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Layer:
    """Branches, each of which reads the normed rows and adds its result to them."""

    mixer: Mixer
    feed_forward: FeedForward | None
    norm: Norm
    branch_norm: Norm | None = None  # on each branch's result
    branch_scale: float = 1.0
    norms_feed_forward: bool = True  # or else that block has norms of its own
    embeddings: "LayerEmbeddings | None" = None
    ngrams: "Ngrams | None" = None  # only a `StreamLayer` has them
    scaled: bool = False  # whether it ends with a learned factor
    norms_mixer: bool = True  # or else the rows come normed

    def take(self, take: "Taker") -> None:
        if self.norms_mixer:
            self.norm.take(take, "mixer_norm", "attn_norm")
        self.mixer.take(take)
        if self.feed_forward:
            if self.norms_feed_forward:
                self.norm.take(take, "feed_forward_norm", "ffn_norm")
            self.feed_forward.take(take)
        if self.branch_norm:
            self.branch_norm.take(take, "post_mixer_norm", "post_attention_norm")
            self.branch_norm.take(take, "post_feed_forward_norm", "post_ffw_norm")
        if self.embeddings:
            self.embeddings.take(take)
        if self.scaled:
            take.keep_vector("factors", take.values("layer_output_scale.weight", 1).repeat(take.width))

    def forward(self, scope: Scope, x: Rows, context: Context) -> Rows:
        mixed = self.mixer.mix(scope, self.norm.forward(scope, x, "mixer_norm") if self.norms_mixer else x, context)
        x, mixed = context.going_on(scope.ops, x), context.going_on(scope.ops, mixed)
        scope = context.scope_going_on(scope)
        x = self._join(scope, x, self.mixer.project(scope, mixed), "post_mixer_norm")
        if self.feed_forward:
            fed = self.norm.forward(scope, x, "feed_forward_norm") if self.norms_feed_forward else x
            x = self._join(scope, x, self.feed_forward.forward(scope, fed), "post_feed_forward_norm")
        if self.embeddings:
            x = scope.ops.add(x, self.embeddings.forward(scope, x, context.going_on(scope.ops, context.own_input)))
        return scope.ops.scale_columns(x, scope.weight("factors")) if self.scaled else x

    def _join(self, scope: Scope, x: Rows, branch: Rows, norm_name: str) -> Rows:
        if self.branch_norm:
            branch = self.branch_norm.forward(scope, branch, norm_name)
        return scope.ops.add(x, branch, self.branch_scale)
