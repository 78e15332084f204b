"""`relume info`: what a model is and what it needs, from its headers alone."""

from collections import Counter
from typing import Annotated

from typer import Option

from relume.cli.options import ModelArgument
from relume.cli.terminal import is_terminal, show_answer, show_log
from relume.loading.options import LoadOptions, format_size

_BLOCK = 32  # tokens; a back end gives the KV cache's size by the block


def info(
    model: ModelArgument,
    device: Annotated[str, Option(help="The device to run on.")] = "CPU",
    quantize: Annotated[str | None, Option(help="Show the model as quantised to q8_0 or q4_0.")] = None,
    max_context: Annotated[int | None, Option(help="Show the memory for this many tokens.", min=1)] = None,
) -> None:
    """Show a model's architecture, tensor types and memory needs, without loading its weights."""
    show_log(verbose=False)
    options = LoadOptions(device=device, quantize=quantize, max_context=max_context, progress=is_terminal("stderr"))
    for label, value in _facts(model, options).items():
        show_answer(f"{label + ':':14}{value}\n")


def _facts(model: str, options: LoadOptions) -> dict[str, str]:
    from relume.backends.devices import open_backend
    from relume.loading.memory import total_memory, warn_if_too_large
    from relume.loading.model import context_length, find_model
    from relume.loading.placement import place
    from relume.models.families import plan_model
    from relume.models.multimodal import has_tower

    backend = open_backend(options.device)
    source = find_model(model, options.progress)
    plan = plan_model(checkpoint := source.open())
    config, placement = plan.config, place(plan, backend, options.quantize)
    warn_if_too_large(source.name, placement.size)

    values = Counter[str]()
    for runs in placement.matrices.values():
        for run in runs:
            values[run.type] += run.rows * run.columns
    values["F32"] += sum(vector.size for name, vector in plan.vectors.items() if not name.startswith("ropes."))
    shape = f"{len(config.layers)} layers, width {config.width}, {config.heads} heads ({config.kv_heads} for KV)"
    if mixture := config.layers[-1].mixture:
        shape += f", {mixture.used} of {mixture.experts} experts a token"
    context = context_length(config, options.max_context)
    token_bytes = sum(backend.block_bytes(group, _BLOCK) for group in config.cache_groups) // _BLOCK
    needed = placement.size + context * token_bytes
    facts = {
        "Model": f"{source.name} ({source.kind})",
        "Architecture": f"{config.architecture}: {shape}",
        "Parameters": f"{values.total():,}",
        "Vocabulary": f"{config.vocab_size:,} tokens",
        "Context": f"{context:,} tokens",
        "Tensor types": ", ".join(f"{kind} {_share(count / values.total())}" for kind, count in values.most_common()),
        "Weights": format_size(placement.size),
        "KV cache": f"{format_size(token_bytes)} a token, taken as it is used",
        "Memory": f"{format_size(needed)} for weights and one full context, of {format_size(total_memory())}",
        "Device": backend.describe(),
    }
    if has_tower(checkpoint.metadata):
        from relume.loading.vision import image_settings
        from relume.models.vision.families import plan_tower

        tower = plan_tower(checkpoint, image_settings(source))
        size = format_size(place(tower, backend, options.quantize and "q8_0").size)
        facts["Vision tower"] = f"{tower.config.layers} layers, width {tower.config.width}; {size} more with pictures"
    return facts


def _share(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.001 else "<0.1%"
