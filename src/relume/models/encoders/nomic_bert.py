"""nomic-bert: BERT with rope in place of learned positions, a gated feed-forward and no biases."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.blocks.packed_attention import PackedAttention
from relume.models.blocks.projection import Projection
from relume.models.conventions import GGUF, HF, Convention, Taker
from relume.models.encoder import EncoderConfig
from relume.models.encoders.bert import EMBEDDING_NAMES, count_gguf_types
from relume.models.encoders.common import labels_named, with_classifier
from relume.models.metadata import MAX_CONTEXT, MAX_VOCABULARY, MAX_WIDTH, Metadata
from relume.models.post_norm_layer import PostNormLayer
from relume.models.stack import Stack
from relume.models.weights import Weights

# transformers' keys, each with the name that Nomic's own code has for it, and its default.
_KEYS = {
    "hidden_size": ("n_embd", 768),
    "intermediate_size": ("n_inner", 3072),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "max_position_embeddings": ("max_trained_positions", 2048),
    "layer_norm_eps": ("layer_norm_epsilon", 1e-12),
    "rope_theta": ("rotary_emb_base", 1000),
}
_FIXED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
    **dict.fromkeys(("prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
}
_SHARED_NAMES = EMBEDDING_NAMES | {"cls": "pooler.dense", **labels_named("classifier")}
_NOMIC_NAMES = {
    "token_embd_norm": "emb_ln",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
_NOMIC = Convention("encoder.layers.{}.", _SHARED_NAMES | _NOMIC_NAMES, optional_biases=True)
_NORM_NAMES = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
_TRANSFORMERS = replace(HF.with_names(_SHARED_NAMES | _NORM_NAMES), layer="layers.{}.")


def from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    for key, value in _FIXED.items():
        settings.refuse(key, unless=value)
    settings = settings.with_defaults({key: settings.get(*older) for key, older in _KEYS.items()})
    for prefix in ("nomic_bert.", "bert."):
        weights.rename(prefix, "")
    weights.discard("rotary_emb.inv_freq")
    weights.discard_under("cls.", *() if classifies else ["pooler."])
    norm = Norm(settings.number("layer_norm_eps"), centred=True)
    blocks = zip(hf_config.read_attention(settings), hf_config.read_dense(settings), strict=True)
    config = EncoderConfig(
        architecture="nomic_bert",
        vocab_size=weights.height("embeddings.word_embeddings.weight", MAX_VOCABULARY),
        width=settings.count("hidden_size", MAX_WIDTH),
        context_length=settings.count("max_position_embeddings", MAX_CONTEXT),
        stack=Stack(tuple(PostNormLayer(PackedAttention.like(each), dense, norm) for each, dense in blocks)),
        input_norm=norm,
        token_types=settings.count("type_vocab_size", MAX_WIDTH, 2, least=0),
    )
    return _take(config, weights, _NOMIC if "emb_ln.weight" in weights else _TRANSFORMERS, classifies)


def from_gguf(keys: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    keys.refuse("attention.causal", unless=False)
    norm = Norm(keys.number("attention.layer_norm_epsilon"), centred=True)
    dense = Dense(keys.count("feed_forward_length", MAX_WIDTH))
    attention = map(PackedAttention.like, gguf_config.read_attention(keys, weights))
    config = EncoderConfig(
        architecture="nomic_bert",
        vocab_size=weights.height("token_embd.weight", MAX_VOCABULARY),
        width=keys.count("embedding_length", MAX_WIDTH),
        context_length=keys.count("context_length", MAX_CONTEXT),
        stack=Stack(tuple(PostNormLayer(each, dense, norm) for each in attention)),
        input_norm=norm,
        token_types=count_gguf_types(weights),
    )
    return _take(config, weights, GGUF, classifies)


def _take(config: EncoderConfig, weights: Weights, convention: Convention, classifies: bool) -> EncoderConfig:
    config.take(take := Taker(weights, convention, config.width))
    hidden = Projection(config.width, config.width, "tanh")
    return with_classifier(config, take, "cls", [hidden]) if classifies else config
