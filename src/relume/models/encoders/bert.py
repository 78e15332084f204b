"""BERT: learned positions and norms after each branch. RoBERTa shifts the positions; MPNet adds a bias by distance."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from relume.backends.ops import BIAS_MARGIN
from relume.models import hf_config
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.blocks.packed_attention import DISTANCE_BIAS
from relume.models.blocks.projection import Projection
from relume.models.conventions import GGUF, Convention, Taker
from relume.models.encoder import EncoderConfig
from relume.models.encoders.common import LINEAR_BIASES, labels_named, plain_attention, with_classifier
from relume.models.metadata import MAX_CONTEXT, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, Metadata
from relume.models.post_norm_layer import PostNormLayer
from relume.models.stack import Stack
from relume.models.weights import Weights
from relume.types.errors import ModelError

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
EMBEDDING_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_NAMES = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_HF = Convention("encoder.layer.{}.", EMBEDDING_NAMES | _NAMES, biases=LINEAR_BIASES)
_BERT = _HF.with_names({"cls": "pooler.dense", **labels_named("classifier")})
_ROBERTA = _HF.with_names({"cls": "classifier.dense", **labels_named("classifier.out_proj")})
_MPNET = _ROBERTA.with_names(
    {f"attn_{role}": f"attention.attn.{role[0]}" for role in ("q", "k", "v", "output")}
    | {"attn_output_norm": "attention.LayerNorm"}
)
# transformers fixes these, whatever an MPNet's config says.
_BUCKETS, _FARTHEST, _MPNET_UNUSED_POSITIONS = 32, 128, 2


def bert_from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    weights.rename("bert.", "")
    weights.rename_endings({"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"})
    config = replace(_read_hf(settings, weights, 0), token_types=settings.count("type_vocab_size", MAX_WIDTH, 2))
    weights.discard_under("cls.", *() if classifies else ["pooler."])
    return _take(config, Taker(weights, _BERT, config.width), classifies)


def roberta_from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    weights.rename("roberta.", "")
    weights.discard_under("lm_head.", "pooler.")
    unused = settings.count("pad_token_id", MAX_CONTEXT, 1, least=0) + 1
    config = replace(_read_hf(settings, weights, unused), token_types=1)  # its tokenizers give no other
    return _take(config, Taker(weights, _ROBERTA, config.width), classifies, unused)


def mpnet_from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    weights.rename("mpnet.", "")
    weights.discard_under("lm_head.", "pooler.")
    settings.refuse("relative_attention_num_buckets", unless=_BUCKETS)
    config = _read_hf(settings, weights, _MPNET_UNUSED_POSITIONS, distance_bias=True)
    heads = settings.with_defaults(_DEFAULTS).count("num_attention_heads", MAX_WIDTH)
    by_bucket = weights.take_values("encoder.relative_attention_bias.weight", _BUCKETS, heads)
    weights.vectors[DISTANCE_BIAS] = np.ascontiguousarray(by_bucket[_buckets()].T)
    return _take(config, Taker(weights, _MPNET, config.width), classifies, _MPNET_UNUSED_POSITIONS)


def from_gguf(keys: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    """RoBERTa too: the converter has cut off its unused positions."""
    keys.refuse("attention.causal", unless=False)
    if classifies and "cls.weight" not in weights:
        raise ModelError(
            "This reranker lacks its pooler, which llama.cpp's converter drops from a BERT, so its scores would be "
            "wrong; use the model's safetensors."
        )
    width, norm = keys.count("embedding_length", MAX_WIDTH), Norm(keys.number("attention.layer_norm_epsilon"), True)
    dense = Dense(keys.count("feed_forward_length", MAX_WIDTH), "gelu", gated=False)
    layer = PostNormLayer(plain_attention(keys, width, "attention.head_count"), dense, norm)
    config = EncoderConfig(
        architecture="bert",
        vocab_size=weights.height("token_embd.weight", MAX_VOCABULARY),
        width=width,
        context_length=weights.height("position_embd.weight", MAX_CONTEXT),
        stack=Stack((layer,) * keys.count("block_count", MAX_LAYERS)),
        input_norm=norm,
        learned_positions=True,
        token_types=count_gguf_types(weights),
    )
    return _take(config, Taker(weights, replace(GGUF, biases=LINEAR_BIASES), width), classifies)


def count_gguf_types(weights: Weights) -> int:
    name = "token_types.weight"
    return 0 if name not in weights else weights.height(name, MAX_WIDTH) if weights.rank(name) > 1 else 1


def _read_hf(settings: Metadata, weights: Weights, unused_positions: int, distance_bias: bool = False) -> EncoderConfig:
    settings = settings.with_defaults(_DEFAULTS)
    settings.refuse("position_embedding_type", unless="absolute")
    settings.refuse("is_decoder", unless=False)
    weights.discard("embeddings.position_ids", "embeddings.token_type_ids")
    width, norm = settings.count("hidden_size", MAX_WIDTH), Norm(settings.number("layer_norm_eps", 1e-12), centred=True)
    attention = replace(plain_attention(settings, width, "num_attention_heads"), distance_bias=distance_bias)
    activation = settings.choice("hidden_act", hf_config.ACTIVATIONS, "gelu")
    layer = PostNormLayer(attention, Dense(settings.count("intermediate_size", MAX_WIDTH), activation, False), norm)
    positions = settings.count("max_position_embeddings", MAX_CONTEXT, least=unused_positions + 1)
    return EncoderConfig(
        architecture=settings.get("model_type"),
        vocab_size=weights.height("embeddings.word_embeddings.weight", MAX_VOCABULARY),
        width=width,
        context_length=positions - unused_positions,
        stack=Stack((layer,) * hf_config.count_layers(settings)),
        input_norm=norm,
        learned_positions=True,
    )


def _take(config: EncoderConfig, take: Taker, classifies: bool, unused_positions: int = 0) -> EncoderConfig:
    config.take(take, unused_positions)
    hidden = Projection(config.width, config.width, "tanh")
    return with_classifier(config, take, "cls", [hidden]) if classifies else config


def _buckets() -> NDArray[np.intp]:
    """T5's, for each distance of `Ops.full_attention`: half for each side, of which the nearest are exact."""
    offsets, exact = np.arange(-_FARTHEST - BIAS_MARGIN, _FARTHEST + BIAS_MARGIN), _BUCKETS // 4
    distances = np.abs(offsets)
    # Each bucket is the square root of two times as far as the last. In whole numbers, nothing is misrounded.
    far = exact + sum(distances**2 >= exact**2 << step for step in range(1, exact))
    buckets: NDArray[np.intp] = np.where(distances < exact, distances, far) + (offsets > 0) * (_BUCKETS // 2)
    return buckets
