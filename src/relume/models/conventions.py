"""How each format names and stores tensors, and the `Taker` through which blocks take theirs.

A block asks for a tensor by the name that GGUF gives it. A convention lists the names that differ.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from relume.formats.rows import SourceRows, deinterleave
from relume.formats.tensors import INPUT_SCALE
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Convention:
    layer: str  # the prefix of a layer's tensors, with {} for its index
    names: Mapping[str, str]  # whole, or less ".weight" and ".bias"; {} stands for an expert's index
    may_tie: bool = True  # whether the embedding stands in for an absent output matrix
    biases: frozenset[str] = frozenset()  # the blocks' matrices that must have one
    optional_biases: bool = False  # whether any other may
    interleaved: bool = False  # whether Q and K have their rope pairs in adjacent rows
    transposed: bool = False  # whether a layer's matrices are stored as (inputs, outputs)
    norm_offset: float = 0.0  # added to norm weights

    def with_names(self, names: Mapping[str, str]) -> Self:
        return replace(self, names={**self.names, **names})

    def spell(self, name: str) -> str:
        if name in self.names:
            return self.names[name]
        stem, expert, ending = re.split(r"(?:\.(\d+))?(?=\.|$)", name, maxsplit=1)
        if expert is None:
            return self.names.get(stem, stem) + ending
        return self.names.get(stem + ".{}", stem + ".{}").format(expert) + ending


GGUF = Convention("blk.{}.", {"ffn_gate_up": "ffn_up"}, optional_biases=True)
INTERLEAVED_GGUF = replace(GGUF, interleaved=True)

HF = Convention(
    "model.layers.{}.",
    {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_gate_up": "mlp.gate_up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate.{}": "mlp.experts.{}.gate_proj",
        "ffn_up.{}": "mlp.experts.{}.up_proj",
        "ffn_down.{}": "mlp.experts.{}.down_proj",
        "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_gate_exps.weight": "mlp.experts.gate_proj",
        "ffn_up_exps.weight": "mlp.experts.up_proj",
        "ffn_down_exps.weight": "mlp.experts.down_proj",
    },
)


def hf_convention(settings: Metadata) -> Convention:
    """`HF`, with the tying and the biases that a config.json asks for."""
    attention = ("qkv", "attention_output") if settings.flag("attention_bias", False) else ()
    feed_forward = ("gate_up", "down") if settings.flag("mlp_bias", False) else ()
    return replace(HF, may_tie=settings.flag("tie_word_embeddings", False), biases=frozenset(attention + feed_forward))


def take_decoder(config: DecoderConfig, weights: Weights, convention: Convention) -> DecoderConfig:
    """Take from `weights` all that a `Decoder` of `config` uses. Returns `config`."""
    config.take(Taker(weights, convention, config.width))
    return config


@dataclass(frozen=True, slots=True)
class Taker:
    """In each method, `name` is the block's own name for a weight, and `source` is GGUF's for a tensor."""

    weights: Weights
    convention: Convention
    width: int  # the model's
    prefix: str = ""  # of names
    source: str = ""  # the prefix of tensors in the file

    def layer(self, index: int) -> Self:
        return replace(self, prefix=f"layers.{index}.", source=self.convention.layer.format(index))

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def spell(self, source: str) -> str:
        return self.source + self.convention.spell(source)

    def has(self, source: str) -> bool:
        return self.spell(source) in self.weights

    def height(self, source: str) -> int:
        return self.weights.height(self.spell(source), MAX_WIDTH)

    def squeeze(self, source: str) -> None:
        """For a tensor that only some writers give dimensions of one."""
        self.weights.squeeze(self.spell(source))

    def rows(self, source: str, *shape: int) -> SourceRows:
        return self.weights.take_rows(self.spell(source), *shape)

    def values(self, source: str, *shape: int) -> NDArray[np.float32]:
        return self.weights.take_values(self.spell(source), *shape)

    def keep_matrix(self, name: str, parts: list[SourceRows]) -> None:
        self.weights.matrices[self.prefix + name] = parts

    def keep_vector(self, name: str, values: NDArray[np.float32]) -> None:
        self.weights.vectors[self.prefix + name] = values

    def linear(self, name: str, heights: Mapping[str, int], columns: int | None = None) -> None:
        """Keep one matrix, and its bias, made of sources with the given numbers of rows."""
        convention, columns = self.convention, columns or self.width
        transposed = convention.transposed and not self.weights.exported
        take = self.weights.take_transposed if transposed else self.weights.take_rows
        self.keep_matrix(name, [take(self.spell(each + ".weight"), rows, columns) for each, rows in heights.items()])
        if len(heights) == 1 and self.has(factors := f"{next(iter(heights))}.{INPUT_SCALE}"):
            self.keep_vector(f"{name}.{INPUT_SCALE}", self.values(factors, columns))
        # The exporter drops a bias of zeros.
        required = name in convention.biases and not self.weights.exported
        allowed = convention.optional_biases or name in convention.biases
        biased = {each for each in heights if required or (allowed and self.has(each + ".bias"))}
        if biased:
            biases = [
                self.values(each + ".bias", rows) if each in biased else np.zeros(rows, np.float32)
                for each, rows in heights.items()
            ]
            self.keep_vector(name + ".bias", np.concatenate(biases))

    def fused(self, name: str, whole: str, heights: Mapping[str, int]) -> None:
        """As `linear`, from the one source `whole` if the file has the parts merged."""
        self.linear(name, {whole: sum(heights.values())} if self.has(whole + ".weight") else heights)

    def reorder(self, name: str, runs: Iterable[tuple[int, int]]) -> None:
        """Make a kept matrix, and its bias, of these (first row, rows) runs. Rows move whole, so no bit changes."""
        name, runs = self.prefix + name, list(runs)
        parts = self.weights.matrices[name]
        self.weights.matrices[name] = [section for run in runs for section in _sections(parts, *run)]
        if (bias := self.weights.vectors.get(name + ".bias")) is not None:
            self.weights.vectors[name + ".bias"] = np.concatenate([bias[first : first + rows] for first, rows in runs])

    def deinterleave(self, name: str, rows: int, head_size: int) -> None:
        """In a kept matrix's first `rows` rows, move each head's rope pairs from adjacent rows to its halves."""
        parts = self.weights.matrices[self.prefix + name]
        moved = [part.deinterleaved(head_size) for part in _sections(parts, 0, rows)]
        parts[:] = [*moved, *_sections(parts, rows, sum(part.rows for part in parts) - rows)]
        if (bias := self.weights.vectors.get(f"{self.prefix}{name}.bias")) is not None:
            bias[:rows] = bias[deinterleave(rows, head_size)]


def _sections(parts: Iterable[SourceRows], first: int, rows: int) -> Iterator[SourceRows]:
    """A run of the rows of the matrix that `parts` make together."""
    for part in parts:
        start, end = max(first, 0), min(first + rows, part.rows)
        if start < end:
            yield part if end - start == part.rows else part.section(start, end - start)
        first -= part.rows
