"""Gemma 4's assistant, which drafts for one size of Gemma 4 and comes in files of its own."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.assistant_head import AssistantHead
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.conventions import GGUF, Convention, Taker, hf_convention
from relume.models.decoder import DecoderConfig
from relume.models.drafting import DraftHead, take_head
from relume.models.families import gemma4, gemma4_gguf
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.plan import HeadFamily
from relume.models.stack import Stack
from relume.models.weights import Weights
from relume.types.errors import ModelError

_NAMES = gemma4.NAMES | {f"nextn.{place}_projection.weight": f"{place}_projection.weight" for place in ("pre", "post")}
_FOR = ("gemma4",)
_ADVICE = "take the assistant that was published for this model"


def _from_hf(settings: Metadata, weights: Weights, decoder: DecoderConfig) -> DraftHead:
    _check_decoder(decoder, settings.count("backbone_hidden_size", MAX_WIDTH, 1536))
    window = 1024 if "unified" in settings.get("model_type") else 512
    text = settings.section("text_config").with_defaults(gemma4.DEFAULTS | {"sliding_window": window})
    text.refuse("hidden_size_per_layer_input", unless=0)
    for key in ("enable_moe_block", "use_double_wide_mlp"):
        text.refuse(key, unless=False)
    # These pick the tokens worth scoring. Like llama.cpp, Relume scores them all.
    weights.discard("masked_embedding.centroids.weight", "masked_embedding.token_ordering")
    convention = replace(hf_convention(text).with_names(_NAMES), may_tie=settings.flag("tie_word_embeddings", True))
    dense, width = hf_config.read_dense(text, "hidden_activation"), text.count("hidden_size", MAX_WIDTH)
    head = _head(gemma4.read_attention(text), dense, hf_config.read_norm(text), width, decoder)
    return _take(head, weights, convention, decoder)


def _from_gguf(keys: Metadata, weights: Weights, decoder: DecoderConfig) -> DraftHead:
    _check_decoder(decoder, keys.count("embedding_length_out", MAX_WIDTH))
    weights.discard_under("masked_embd_")
    attention = gemma4_gguf.read_attention(keys, weights, mutual_pictures=False)
    dense = [Dense(inner, "gelu_tanh") for inner in gguf_config.per_layer(keys, "feed_forward_length", MAX_WIDTH)]
    head = _head(attention, dense, gguf_config.read_norm(keys), keys.count("embedding_length", MAX_WIDTH), decoder)
    return _take(head, weights, GGUF, decoder)


def _check_decoder(decoder: DecoderConfig, width: int) -> None:
    if decoder.width != width:
        raise ModelError(f"The assistant is for a model of width {width}, not {decoder.width}; {_ADVICE}.")


def _head(
    attention: list[SelfAttention], dense: list[Dense], norm: Norm, width: int, decoder: DecoderConfig
) -> AssistantHead:
    stack = Stack.of([_reading(block, decoder) for block in attention], dense, norm)
    return AssistantHead(stack.with_layers(branch_norm=norm, scaled=True), norm, width, decoder.vocab_size)


def _reading(block: SelfAttention, decoder: DecoderConfig) -> SelfAttention:
    """It reads what the model's last layer of its kind reads, up to the key that the batch says."""
    for index, layer in reversed(list(enumerate(decoder.stack.layers))):
        if layer.mixer.cache_group == block.cache_group and block.window != 1:
            return replace(block, cache_source=index, sees_ahead=True)
    raise ModelError(f"The model has no layer with keys for the assistant's {block.describe()}; {_ADVICE}.")


def _take(head: AssistantHead, weights: Weights, convention: Convention, decoder: DecoderConfig) -> DraftHead:
    take_head(head, Taker(weights, convention, decoder.width), decoder.width)
    return head


def _always(settings: Metadata, weights: Weights) -> bool:
    return True


HEADS = dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), HeadFamily(_FOR, _always, _always, _from_hf))
HEADS["gemma4-assistant"] = HeadFamily(_FOR, _always, _always, _from_gguf)
