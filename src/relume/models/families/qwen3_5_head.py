"""Qwen3.5's MTP head: in safetensors, as a GGUF's last block, in Ollama's older files, or in a GGUF of its own."""

from dataclasses import replace

from relume.models.blocks.attention import SelfAttention
from relume.models.conventions import Convention, Taker
from relume.models.decoder import DecoderConfig
from relume.models.drafting import DraftHead, take_head
from relume.models.families import qwen3_5, qwen3_5_gguf
from relume.models.metadata import MAX_LAYERS, Metadata
from relume.models.mtp_head import MTPHead
from relume.models.plan import HeadFamily
from relume.models.weights import Weights
from relume.types.errors import ModelError

_FOR = ("qwen3_5", "qwen3_5_moe")
_LAYER = "mtp.layers.0."
# What lies beside the layer in safetensors, by its name in a GGUF.
_BESIDE = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
    "embed_tokens": "embed_tokens",
    "shared_head_head": "shared_head.head",
}
_OLLAMAS_EXPERTS = {f"ffn_{role}.{{}}": f"mlp.experts.{{}}.{role}_proj" for role in ("gate", "up", "down")}


def _in_hf(settings: Metadata, weights: Weights) -> bool:
    return "mtp.fc.weight" in weights or "model.mtp.fc.weight" in weights


def _alone_in_hf(settings: Metadata, weights: Weights) -> bool:
    return _in_hf(settings, weights) and not weights.has_under("model.layers.", "model.language_model.layers.")


def _in_gguf(keys: Metadata, weights: Weights) -> bool:
    return "mtp.fc.weight" in weights or _last_block(keys) + "nextn.eh_proj.weight" in weights


def _alone_in_gguf(keys: Metadata, weights: Weights) -> bool:
    return _in_gguf(keys, weights) and not weights.has_under("blk.0.")


def _from_hf(settings: Metadata, weights: Weights, decoder: DecoderConfig) -> DraftHead:
    weights.rename("model.mtp.", "mtp.")
    weights.discard_under("model.", "lm_head.")
    return _take_under_mtp(weights, decoder, qwen3_5.convention(settings))


def _from_gguf(keys: Metadata, weights: Weights, decoder: DecoderConfig) -> DraftHead:
    keys.refuse("nextn_predict_layers", unless=1)
    block = _last_block(keys)
    as_a_block = block + "nextn.eh_proj.weight" in weights
    if as_a_block:
        weights.rename(block + "nextn.", "head.")
        weights.rename(block, "head.")
    # A head's own file repeats the model's embedding and output, which are already in memory.
    weights.discard_under("blk.", "v.", "token_embd.", "output.", "output_norm.", "rope_")
    if as_a_block:
        return _take(weights, decoder, qwen3_5_gguf.CONVENTION, "head.")
    ollamas = replace(qwen3_5_gguf.CONVENTION.with_names(_OLLAMAS_EXPERTS), norm_offset=1.0)
    return _take_under_mtp(weights, decoder, ollamas)


def _last_block(keys: Metadata) -> str:
    return f"blk.{keys.count('block_count', MAX_LAYERS) - 1}."


def _take_under_mtp(weights: Weights, decoder: DecoderConfig, convention: Convention) -> DraftHead:
    weights.rename("mtp.shared_head.norm.", "mtp.norm.")
    for name, spelt in _BESIDE.items():
        weights.rename(f"mtp.{spelt}.", f"{_LAYER}{name}.")
    return _take(weights, decoder, convention, _LAYER)


def _take(weights: Weights, decoder: DecoderConfig, convention: Convention, prefix: str) -> DraftHead:
    """The head's layer is shaped like the model's attention layers."""
    for layer in reversed(decoder.stack.layers):
        if isinstance(layer.mixer, SelfAttention):
            head = MTPHead(layer.mixer, layer.feed_forward, layer.norm, decoder.vocab_size)
            take_head(head, Taker(weights, convention, decoder.width, source=prefix), decoder.width)
            return head
    raise ModelError("The head is for a Qwen3.5 with attention layers, and this one has none.")


HEADS = dict.fromkeys(qwen3_5.MODEL_TYPES, HeadFamily(_FOR, _in_hf, _alone_in_hf, _from_hf))
HEADS |= dict.fromkeys(qwen3_5_gguf.ARCHITECTURES, HeadFamily(_FOR, _in_gguf, _alone_in_gguf, _from_gguf))
