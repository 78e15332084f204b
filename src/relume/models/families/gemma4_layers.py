"""What Gemma 4's layers are made of in either format."""

from dataclasses import replace

from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.layer_embeddings import LayerEmbeddings
from relume.models.conventions import Convention
from relume.models.decoder import DecoderConfig
from relume.models.families.gemma2 import as_gemma
from relume.models.metadata import Metadata
from relume.models.weights import Weights


def sharing_caches(
    attention: list[SelfAttention], settings: Metadata, key: str, weights: Weights, convention: Convention
) -> list[SelfAttention]:
    """`key` counts the last layers, each of which reads the cache of the last layer of its kind that has one."""
    storing = len(attention) - settings.count(key, len(attention) - 1, 0, least=0)
    sources = {block: index for index, block in enumerate(attention[:storing])}
    if not all(block in sources for block in attention):
        raise settings.invalid(key, "few enough that each kind of layer has one with a cache")
    for index in range(storing, len(attention)):  # published files hold these, though nothing reads them
        unused = (convention.spell(name) for name in ("attn_k", "attn_v", "attn_k_norm"))
        weights.discard_under(*(f"{convention.layer.format(index)}{name}." for name in unused))
    return attention[:storing] + [replace(block, cache_source=sources[block]) for block in attention[storing:]]


def as_gemma4(config: DecoderConfig, settings: Metadata, embeddings: LayerEmbeddings | None) -> DecoderConfig:
    config = as_gemma(config, settings)
    stack = config.stack.with_layers(embeddings=embeddings, scaled=True, norms_feed_forward=not config.stack.mixture)
    return replace(config, stack=stack)
