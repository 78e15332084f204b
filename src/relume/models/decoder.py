"""The forward pass of every text model."""

from collections.abc import Mapping, Sequence

from relume.backends.ops import Attention, Batch, Cache, LayerCache, Matrix, Ops, Rows, Vector
from relume.models.config import DecoderConfig, Layer
from relume.types.errors import ConfigError


class Decoder:
    """A pre-norm transformer. `weights` has the names of a `ModelPlan`; a bias is used if it is there."""

    def __init__(self, config: DecoderConfig, weights: Mapping[str, Matrix | Vector], context_length: int) -> None:
        if config.learned_positions and context_length > config.context_length:
            raise ConfigError(
                f"This model has no positions past {config.context_length}; set max_context to that or less."
            )
        self.config = config
        self.context_length = context_length
        self.cache_groups = config.cache_groups
        self.weights = weights

    def forward(self, ops: Ops, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """The logits of `batch.logit_rows`."""
        config = self.config
        x = self._embed(ops, batch)
        tables = [self._rope_table(ops, batch, index) for index in range(len(config.ropes))]
        for index, layer in enumerate(config.layers):
            at = f"layers.{index}."
            cache = LayerCache(caches[0], index, batch.tables[0])
            attended = self._attend(ops, self._norm(ops, x, at + "attention_norm"), tables, batch, cache, index)
            if index == len(config.layers) - 1:
                # All keys and values are stored now, so only the rows that need logits go on.
                x, attended = ops.take_rows(x, batch.logit_rows), ops.take_rows(attended, batch.logit_rows)
            x = self._join(ops, x, self._linear(ops, attended, at + "attention_output"), at + "post_attention_norm")
            fed = self._feed_forward(ops, self._norm(ops, x, at + "feed_forward_norm"), layer, at)
            x = self._join(ops, x, fed, at + "post_feed_forward_norm")
        return self._logits(ops, x)

    def _embed(self, ops: Ops, batch: Batch) -> Rows:
        x = ops.embed(self.weights["embedding"], batch.tokens)
        if self.config.embedding_scale != 1:
            x = ops.scale(x, self.config.embedding_scale)
        if batch.picture_rows is not None:
            x = ops.put_rows(x, batch.picture_rows, batch.pictures)
        if self.config.learned_positions:
            x = ops.add(x, ops.embed(self.weights["positions"], batch.cache_indices))
        return x

    def _rope_table(self, ops: Ops, batch: Batch, index: int) -> Rows:
        rope, at = self.config.ropes[index], f"ropes.{index}."
        # Chosen by the context and not by a sequence's length, so that stored keys stay valid as it grows.
        long = rope.long_frequencies and self.context_length > rope.short_context
        frequencies = self.weights[at + ("long_frequencies" if long else "frequencies")]
        return ops.rope_table(batch.positions, frequencies, self.weights[at + "axes"], rope.scale)

    def _attend(self, ops: Ops, x: Rows, tables: list[Rows], batch: Batch, cache: LayerCache, index: int) -> Rows:
        config, layer, at = self.config, self.config.layers[index], f"layers.{index}."
        q, k, v = ops.split(self._linear(ops, x, at + "qkv"), config.qkv_widths)
        if config.head_norms:
            q, k = self._norm(ops, q, at + "q_norm"), self._norm(ops, k, at + "k_norm")
        if layer.rope is not None:
            q, k = ops.rope(q, tables[layer.rope], config.head_size), ops.rope(k, tables[layer.rope], config.head_size)
        attention = Attention(config.head_size, config.attention_scale, layer.window, config.attention_softcap)
        ops.store_kv(k, v, batch, cache)
        return ops.attend(q, attention, batch, cache)

    def _feed_forward(self, ops: Ops, x: Rows, layer: Layer, at: str) -> Rows:
        activation = self.config.activation
        if layer.mixture:
            gate, up, down = (self.weights[f"{at}experts.{name}"] for name in ("gate", "up", "down"))
            router = self._linear(ops, x, at + "router")
            choices, shares = ops.route(router, layer.mixture.used, layer.mixture.renormalise)
            inner = ops.activate(ops.routed_linear(x, gate, choices), activation, ops.routed_linear(x, up, choices))
            return ops.mix(ops.routed_linear(inner, down, choices), shares)
        if self.config.gated:
            gate, up = ops.split(self._linear(ops, x, at + "gate_up"), (layer.inner_width, layer.inner_width))
            inner = ops.activate(gate, activation, up)
        else:
            inner = ops.activate(self._linear(ops, x, at + "up"), activation)
        return self._linear(ops, inner, at + "down")

    def _logits(self, ops: Ops, x: Rows) -> Rows:
        head = self.weights["output" if "output" in self.weights else "embedding"]
        logits = ops.linear(self._norm(ops, x, "output_norm"), head)
        if self.config.logit_scale != 1:
            logits = ops.scale(logits, self.config.logit_scale)
        return ops.softcap(logits, self.config.logit_softcap) if self.config.logit_softcap else logits

    def _join(self, ops: Ops, x: Rows, branch: Rows, post_norm: str) -> Rows:
        if self.config.post_norms:
            branch = self._norm(ops, branch, post_norm)
        return ops.add(x, branch, self.config.residual_scale)

    def _linear(self, ops: Ops, x: Rows, name: str) -> Rows:
        return ops.linear(x, self.weights[name], self.weights.get(name + ".bias"))

    def _norm(self, ops: Ops, x: Rows, name: str) -> Rows:
        if self.config.norm == "layer":
            return ops.layer_norm(x, self.weights[name], self.weights[name + ".bias"], self.config.norm_epsilon)
        return ops.rms_norm(x, self.weights[name], self.config.norm_epsilon)
