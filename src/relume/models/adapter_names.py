"""From the name of an adapter's module to GGUF's names for the matrix that it may mean."""

import re

_LAYER = re.compile(
    r"(?:(?:model|language_model|text_model|transformer|backbone)\.)*(?:(?:layers|h|blk)\.(\d{1,4})\.)?(.+)"
)
_ROLES = ("gate", "up", "down")

# The linear modules of all families, within a layer. MLA's own are left out: it computes with other matrices.
_MEANINGS: dict[str, tuple[str, ...]] = {
    **{f"{block}.{role}_proj": (f"attn_{role}",) for block in ("self_attn", "mixer") for role in ("q", "k", "v")},
    **dict.fromkeys(("self_attn.qkv_proj", "attn.c_attn", "linear_attn.in_proj_qkv"), ("attn_qkv",)),
    **dict.fromkeys(("self_attn.o_proj", "self_attn.out_proj", "mixer.o_proj", "attn.c_proj"), ("attn_output",)),
    **{f"{block}.{role}_proj": (f"ffn_{role}",) for block in ("mlp", "mixer") for role in _ROLES},
    **{
        f"{block}.{role}_proj": (f"ffn_{role}_shexp",)
        for block in ("mlp.shared_expert", "mlp.shared_experts", "mixer.shared_experts")
        for role in _ROLES
    },
    **{f"feed_forward.w{number}": (f"ffn_{role}",) for number, role in zip("132", _ROLES, strict=True)},
    "mlp.gate_up_proj": ("ffn_gate_up",),
    "mlp.c_fc": ("ffn_up",),
    "mlp.c_proj": ("ffn_down",),
    "shared_mlp.input_linear": ("ffn_gate_up", "ffn_gate_up_shexp"),
    "shared_mlp.output_linear": ("ffn_down", "ffn_down_shexp"),
    "linear_attn.in_proj_z": ("attn_gate",),
    "linear_attn.in_proj_b": ("ssm_beta",),
    "linear_attn.in_proj_a": ("ssm_alpha",),
    **dict.fromkeys(("mamba.in_proj", "mixer.in_proj"), ("ssm_in",)),
    **dict.fromkeys(("mamba.out_proj", "mixer.out_proj", "linear_attn.out_proj"), ("ssm_out",)),
    "conv.in_proj": ("shortconv.in_proj",),
    "conv.out_proj": ("shortconv.out_proj",),
    "per_layer_input_gate": ("inp_gate",),
    "per_layer_projection": ("proj",),
    "per_layer_model_projection": ("per_layer_model_proj",),
}
_GGUF_NAMES = {name for names in _MEANINGS.values() for name in names}

# The architectures whose Q and K llama.cpp's converters reorder, in an adapter as in a model.
INTERLEAVED = ("llama", "granite", "granitehybrid", "granitemoe", "mistral3", "smollm3")

_LACKING = {
    r"vision|visual|connector|multi_modal|audio|^(v|a|mm)\.": "a vision or audio tower",
    r"embed_tokens|token_embd|wte|lm_head|^output$": "the embedding or the output matrix",
    r"\.experts\.|_exps|\.\d+$": "experts",
    r"router|gate_inp|\.gate$|expert_gate": "a router",
    r"(q|kv)_[ab]": "MLA's inner matrices",
}


def meanings(module: str, gguf_architecture: str | None) -> tuple[int | None, tuple[str, ...]]:
    """Its layer in the file, if it is in one, and the names. There are none for a module that cannot be adapted."""
    match = _LAYER.fullmatch(module)
    if not match:
        return None, ()
    layer, name = None if match[1] is None else int(match[1]), match[2]
    if gguf_architecture is None:
        return layer, _MEANINGS.get(name, ())
    if (gguf_architecture, name) == ("phi3", "ffn_up"):
        return layer, ("ffn_gate_up",)
    return layer, (name,) if name in _GGUF_NAMES else ()


def lacking_kind(module: str) -> str | None:
    """What a module is part of, if that is a kind which Relume does not adapt."""
    return next((kind for pattern, kind in _LACKING.items() if re.search(pattern, module)), None)
