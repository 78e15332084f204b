"""Where each format keeps a decoder's tensors, and how they become the decoder's weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from relume.backends.backend import PACK_ROWS
from relume.models.config import DecoderConfig, Layer, Mixture
from relume.models.plan import SourceRows, deinterleave
from relume.models.settings import Settings
from relume.models.weights import Weights
from relume.types.errors import ModelError


@dataclass(frozen=True, slots=True)
class Layout:
    """Tensor names, less ".weight" and ".bias", and the ways in which their values are stored."""

    embedding: str
    positions: str
    output_norm: str
    output: str
    layer: str  # the prefix of all that follow, with {} for the layer's index
    attention_norm: str
    qkv: tuple[str, str, str]
    fused_qkv: str  # taken if the file has it
    head_norms: tuple[str, str]
    attention_output: str
    feed_forward_norm: str
    gate_up: tuple[str, str]
    fused_gate_up: str  # taken if the file has no gate
    down: str
    post_norms: tuple[str, str]
    router: str
    each_expert: tuple[str, str, str]  # gate, up and down, in full, with {} for the expert's index
    stacked_experts: tuple[str, ...]  # the same in 3-D tensors; if two, the first has each expert's gate, then up

    may_tie: bool = True  # whether the embedding stands in for an absent output matrix
    biases: frozenset[str] = frozenset()  # the decoder's matrices that must have one
    optional_biases: bool = False  # whether any other may
    interleaved: bool = False  # whether Q and K have their rope pairs in adjacent rows
    transposed: bool = False  # whether a layer's matrices are stored as (inputs, outputs)
    norm_offset: float = 0.0  # added to norm weights


GGUF = Layout(
    embedding="token_embd",
    positions="position_embd",
    output_norm="output_norm",
    output="output",
    layer="blk.{}.",
    attention_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    fused_qkv="attn_qkv",
    head_norms=("attn_q_norm", "attn_k_norm"),
    attention_output="attn_output",
    feed_forward_norm="ffn_norm",
    gate_up=("ffn_gate", "ffn_up"),
    fused_gate_up="ffn_up",
    down="ffn_down",
    post_norms=("post_attention_norm", "post_ffw_norm"),
    router="ffn_gate_inp",
    each_expert=("ffn_gate.{}.weight", "ffn_up.{}.weight", "ffn_down.{}.weight"),
    stacked_experts=("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"),
    optional_biases=True,
)
INTERLEAVED_GGUF = replace(GGUF, interleaved=True)

HF = Layout(
    embedding="model.embed_tokens",
    positions="model.embed_positions",
    output_norm="model.norm",
    output="lm_head",
    layer="model.layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    fused_qkv="self_attn.qkv_proj",
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    attention_output="self_attn.o_proj",
    feed_forward_norm="post_attention_layernorm",
    gate_up=("mlp.gate_proj", "mlp.up_proj"),
    fused_gate_up="mlp.gate_up_proj",
    down="mlp.down_proj",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    router="mlp.gate",
    each_expert=("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight", "mlp.experts.{}.down_proj.weight"),
    stacked_experts=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)


def hf_layout(settings: Settings) -> Layout:
    """`HF`, with the tying and the biases that a config.json asks for."""
    attention = ("qkv", "attention_output") if settings.flag("attention_bias", False) else ()
    feed_forward = ("gate_up", "down") if settings.flag("mlp_bias", False) else ()
    return replace(HF, may_tie=settings.flag("tie_word_embeddings", False), biases=frozenset(attention + feed_forward))


def take_decoder(config: DecoderConfig, weights: Weights, layout: Layout) -> DecoderConfig:
    """Take from `weights` all that a `Decoder` of `config` uses. Returns `config`."""
    _Taker(config, weights, layout).take_all()
    return config


@dataclass(frozen=True, slots=True)
class _Taker:
    """In each method, `name` is the decoder's name for a weight and `source` is the file's."""

    config: DecoderConfig
    weights: Weights
    layout: Layout

    def take_all(self) -> None:
        config, weights, layout = self.config, self.weights, self.layout
        weights.discard("rotary_emb.inv_freq")  # older transformers saved this buffer; the config gives it
        embedding, output = layout.embedding + ".weight", layout.output + ".weight"
        if layout.may_tie and embedding not in weights and output in weights:
            embedding = output  # of two tied tensors, a writer may keep either
        weights.matrices["embedding"] = [weights.take_rows(embedding, config.vocab_size, config.width)]
        if config.learned_positions:
            positions = weights.take_rows(layout.positions + ".weight", config.context_length, config.width)
            weights.matrices["positions"] = [positions]
        for index, layer in enumerate(config.layers):
            self._layer(layer, f"layers.{index}.", layout.layer.format(index))
        self._norm("output_norm", layout.output_norm, config.width)
        if output in weights or not layout.may_tie:
            weights.matrices["output"] = [weights.take_rows(output, config.vocab_size, config.width)]
        for index, rope in enumerate(config.ropes):
            for field in ("frequencies", "long_frequencies", "axes"):
                if values := getattr(rope, field):
                    weights.vectors[f"ropes.{index}.{field}"] = np.array(values, np.float32)

    def _layer(self, layer: Layer, name: str, source: str) -> None:
        config, layout, width, inner = self.config, self.layout, self.config.width, layer.inner_width
        self._norm(name + "attention_norm", source + layout.attention_norm, width)
        self._qkv(name + "qkv", source)
        if config.head_norms:
            self._norm(name + "q_norm", source + layout.head_norms[0], config.head_size)
            self._norm(name + "k_norm", source + layout.head_norms[1], config.head_size)
        self._linear(name + "attention_output", {source + layout.attention_output: width}, config.qkv_widths[0])
        self._norm(name + "feed_forward_norm", source + layout.feed_forward_norm, width)
        if config.post_norms:
            self._norm(name + "post_attention_norm", source + layout.post_norms[0], width)
            self._norm(name + "post_feed_forward_norm", source + layout.post_norms[1], width)
        if layer.mixture:
            self._experts(name, source, layer.mixture, inner)
            return
        gate, up, fused = (source + part for part in (*layout.gate_up, layout.fused_gate_up))
        if not config.gated:
            self._linear(name + "up", {up: inner}, width)
        elif self._has(fused) and not self._has(gate):
            self._linear(name + "gate_up", {fused: 2 * inner}, width)
        else:
            self._linear(name + "gate_up", {gate: inner, up: inner}, width)
        self._linear(name + "down", {source + layout.down: width}, inner)

    def _qkv(self, name: str, source: str) -> None:
        config, layout, widths = self.config, self.layout, self.config.qkv_widths
        if self._has(source + layout.fused_qkv):
            self._linear(name, {source + layout.fused_qkv: sum(widths)}, config.width)
        else:
            self._linear(
                name, {source + part: rows for part, rows in zip(layout.qkv, widths, strict=True)}, config.width
            )
        if layout.interleaved:
            self._deinterleave(name)

    def _deinterleave(self, name: str) -> None:
        """`Ops.rope` pairs a head's halves, so give Q and K back the row order that they had before GGUF."""
        head_size, widths = self.config.head_size, self.config.qkv_widths
        if any(2 * len(rope.frequencies) != head_size for rope in self.config.ropes):
            raise ModelError("The model's rope covers only part of a head, which Relume supports for Phi alone.")
        parts = self.weights.matrices[name]
        q, k, v = parts if len(parts) == len(widths) else _sections(parts[0], widths)
        parts[:] = replace(q, interleaved_head=head_size), replace(k, interleaved_head=head_size), v
        if (bias := self.weights.vectors.get(name + ".bias")) is not None:
            bias[: q.rows + k.rows] = bias[deinterleave(q.rows + k.rows, head_size)]

    def _experts(self, name: str, source: str, mixture: Mixture, inner: int) -> None:
        weights, layout, width, count = self.weights, self.layout, self.config.width, mixture.experts
        if inner % PACK_ROWS or width % PACK_ROWS:
            raise ModelError(f"The model's experts are {width} by {inner}; Relume runs only multiples of {PACK_ROWS}.")
        weights.matrices[name + "router"] = [weights.take_rows(f"{source}{layout.router}.weight", count, width)]
        shapes = (inner, width), (inner, width), (width, inner)
        stacked = [source + part for part in layout.stacked_experts]
        if source + layout.each_expert[0].format(0) in weights:
            matrices = [
                [weights.take_rows(source + part.format(expert), *shape) for expert in range(count)]
                for part, shape in zip(layout.each_expert, shapes, strict=True)
            ]
        elif len(stacked) == len(shapes):
            matrices = [[weights.take_rows(part, count, *shape)] for part, shape in zip(stacked, shapes, strict=True)]
        else:
            halves = _sections(weights.take_rows(stacked[0], count, 2 * inner, width), [inner] * 2 * count)
            matrices = [halves[0::2], halves[1::2], [weights.take_rows(stacked[1], count, width, inner)]]
        for role, parts in zip(("gate", "up", "down"), matrices, strict=True):
            if len({part.type for part in parts}) > 1:
                raise ModelError(
                    f"The {role} matrices of the experts in {source}* differ in type; convert the model again."
                )
            weights.matrices[f"{name}experts.{role}"] = parts

    def _linear(self, name: str, sources: dict[str, int], columns: int) -> None:
        """One matrix, and its bias, from tensors with the given numbers of rows."""
        weights, layout = self.weights, self.layout
        take = weights.take_transposed if layout.transposed else weights.take_rows
        weights.matrices[name] = [take(source + ".weight", rows, columns) for source, rows in sources.items()]
        required = name.rpartition(".")[2] in layout.biases
        biased = {source for source in sources if required or (layout.optional_biases and source + ".bias" in weights)}
        if biased:
            weights.vectors[name + ".bias"] = np.concatenate(
                [
                    weights.take_values(source + ".bias", rows) if source in biased else np.zeros(rows, np.float32)
                    for source, rows in sources.items()
                ]
            )

    def _norm(self, name: str, source: str, width: int) -> None:
        self.weights.vectors[name] = self.weights.take_values(source + ".weight", width) + self.layout.norm_offset
        if self.config.norm == "layer":
            self.weights.vectors[name + ".bias"] = self.weights.take_values(source + ".bias", width)

    def _has(self, source: str) -> bool:
        return source + ".weight" in self.weights


def _sections(matrix: SourceRows, heights: Sequence[int]) -> list[SourceRows]:
    return [matrix.section(end - rows, rows) for rows, end in zip(heights, accumulate(heights), strict=True)]
