"""`relume info`: what a model is and what it needs, from its headers alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from relume.cli.options import ModelArgument, Refresh
from relume.cli.terminal import is_terminal, show_answer, show_log
from relume.loading.options import LoadOptions, format_size, parse_kv_precision
from relume.types.errors import ModelError
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.backends.backend import Backend
    from relume.backends.caches import CacheGroup
    from relume.formats.checkpoint import Checkpoint
    from relume.loading.encoder_plan import EncoderPlan
    from relume.loading.placement import Placement
    from relume.models.encoder import Task
    from relume.models.plan import ModelPlan
    from relume.models.stack import Stack
    from relume.sources.source import Source

_BLOCK = 32  # tokens; a back end gives the KV cache's size by the block


def info(
    model: ModelArgument,
    device: Annotated[str, Option(help="The device to run on.")] = "CPU",
    quantize: Annotated[str | None, Option(help="Show the model as quantised to q8_0, q4_k or q4_0.")] = None,
    max_context: Annotated[int | None, Option(help="Show the memory for this many tokens.", min=1)] = None,
    kv_cache_type: Annotated[str, Option(help="Show the memory for this KV cache.", metavar="f16|u8")] = "f16",
    precision: Annotated[
        str | None, Option(help="Show the instruction set for these products with BF16 weights.", metavar="f32|bf16")
    ] = None,
    refresh: Refresh = False,
) -> None:
    """Show a model's architecture, tensor types and memory needs, without loading or downloading its weights."""
    show_log(verbose=False)
    options = LoadOptions(
        device=device,
        quantize=quantize,
        max_context=max_context,
        kv_cache_type=parse_kv_precision(kv_cache_type),
        precision=precision,  # type: ignore[arg-type]  # LoadOptions checks it
        progress=is_terminal("stderr"),
        refresh=refresh,
    )
    for label, value in _facts(model, options):
        show_answer(f"{label + ':':14}{value}\n")


def _facts(model: str, options: LoadOptions) -> Iterator[tuple[str, str]]:
    """What is known comes before the error that says why a model cannot be run."""
    from relume.loading.tasks import retrieval_task
    from relume.loading.vetting import plan_decoder
    from relume.sources.resolve import resolve

    backend = options.open_backend()
    source = resolve(model, options.progress, refresh=options.refresh, download=False)
    metadata = source.read_metadata()  # of a file that is no model, there is nothing to say
    yield "Model", f"{source.name} ({source.kind})"
    if source.origin:
        yield "Files", _files(source)
    try:
        if task := retrieval_task(source, metadata):
            yield from _encoder_facts(source, task, backend, options).items()
            return
        checkpoint, plan = plan_decoder(source)
    except ModelError:
        if architecture := metadata.get("general.architecture") or metadata.get("model_type"):
            yield "Architecture", f"{architecture!s:.100}"
        raise
    yield from _plan_facts(source, plan, backend, options).items()
    if tables := [checkpoint.tensors[name] for ngrams in plan.config.stack.ngrams for name in ngrams.table]:
        size = format_size(sum(table.data.size for table in tables))
        yield "N-gram table", f"{size}, read from the model's files and not held in memory"
    yield "Tokenizer", _tokenizer(source, checkpoint)
    yield from _tower_facts(source, checkpoint, backend, options)
    yield from _head_facts(source, checkpoint, plan, backend, options)


def _files(source: "Source") -> str:
    from relume.sources.preview import Preview

    assert source.origin
    shards = source.map_weights()
    more = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    size = format_size(sum(shard.size for shard in shards))
    state = "not downloaded" if isinstance(source, Preview) else "downloaded"
    return f"{source.origin.first_file}{more}, {size}, {state}"


def _tokenizer(source: "Source", checkpoint: "Checkpoint") -> str:
    """A model whose own is of no use still runs with another, so that is no error here."""
    from relume.text.spec import read_tokenizer_spec

    try:
        has_template = read_tokenizer_spec(source, checkpoint).settings["chat_templates"].get("default")
    except ModelError as error:
        return f"not usable: {error}"
    return "with a chat template" if has_template else "without a chat template"


def _plan_facts(source: "Source", plan: "ModelPlan", backend: "Backend", options: LoadOptions) -> dict[str, str]:
    from relume.backends.host_memory import total_memory
    from relume.loading.memory import warn_if_too_large
    from relume.loading.placement import place
    from relume.loading.vetting import context_length

    config, placement = plan.config, place(plan, backend, options.quantize)
    warn_if_too_large(source.name, placement.size)

    values = _values_by_type(plan, placement)
    context = context_length(config, options.max_context)
    stack = config.stack.within(context)
    cache_facts, context_bytes = _cache_facts(stack.cache_groups_in(options.kv_cache_type), backend, context)
    needed = placement.size + context_bytes
    return {
        "Architecture": f"{config.architecture}: {_shape(stack, config.width)}",
        "Parameters": f"{values.total():,}",
        "Vocabulary": f"{config.vocab_size:,} tokens",
        "Context": f"{context:,} tokens",
        "Tensor types": _shares(values),
        "Weights": format_size(placement.size),
        **cache_facts,
        "Memory": f"{format_size(needed)} for weights and one full context, of {format_size(total_memory())}",
        "Device": backend.describe(),
    }


def _encoder_facts(source: "Source", task: "Task", backend: "Backend", options: LoadOptions) -> dict[str, str]:
    from relume.loading.encoder_plan import plan_encoder
    from relume.loading.placement import place
    from relume.loading.vetting import plan_from_headers
    from relume.text.spec import read_tokenizer_spec

    checkpoint, plan = plan_from_headers(source, lambda checkpoint: plan_encoder(source, checkpoint, task))
    read_tokenizer_spec(source, checkpoint)
    config, settings, placement = plan.config, plan.settings, place(plan, backend, options.quantize)
    require(
        (limit := options.max_context or settings.max_length) <= config.context_length,
        f"--max-context is {limit}, but this model takes at most {config.context_length} tokens",
    )
    values = _values_by_type(plan, placement)
    vectors = f"embeddings of {settings.dimensions or config.output_width:,} values"
    facts = {
        "Architecture": f"{config.architecture}: {len(config.stack.layers)} layers, width {config.width}",
        "Task": "reranking" if task == "rerank" else vectors + ", normalised" * settings.normalize,
        "Pooling": " and ".join(config.pooling) or "not stated" if task == "embed" else "",
        "Prompts": ", ".join(f"{name} {text!r:.100}" for name, text in settings.prompts.items() if text),
        "Parameters": f"{values.total():,}",
        "Vocabulary": f"{config.vocab_size:,} tokens",
        "Context": f"{limit:,} tokens" + f", of at most {config.context_length:,}" * (limit < config.context_length),
        "Tensor types": _shares(values),
        "Weights": format_size(placement.size),
        "Device": backend.describe(),
    }
    return {label: value for label, value in facts.items() if value}


def _values_by_type(plan: "ModelPlan | EncoderPlan", placement: "Placement") -> Counter[str]:
    values = Counter[str]()
    for runs in placement.matrices.values():
        for run in runs:
            values[run.type] += run.rows * run.columns
    values["F32"] += sum(vector.size for name, vector in plan.vectors.items() if not name.startswith("ropes."))
    return values


def _shares(values: Counter[str]) -> str:
    return ", ".join(f"{kind} {_share(count / values.total())}" for kind, count in values.most_common())


def _tower_facts(
    source: "Source", checkpoint: "Checkpoint", backend: "Backend", options: LoadOptions
) -> Iterator[tuple[str, str]]:
    """A model whose tower is of no use still runs on text, so that is no error here."""
    from relume.loading.placement import place
    from relume.loading.vision import plan_preview
    from relume.models.multimodal import has_audio, has_other_tower, has_tower, holds_own_tower, tower_part
    from relume.sources.hub import Fetching, resolve_hub_tower
    from relume.sources.preview import Preview

    metadata, holder = checkpoint.metadata, None
    if has_other_tower(metadata):
        yield "Vision tower", "not usable: Relume does not run this family's"
    elif (has_tower(metadata) or holds_own_tower(metadata)) and tower_part(checkpoint).tensors:
        holder = source
    elif isinstance(source, Preview) and source.origin and source.format.separate_tower:
        with suppress(ModelError):  # most repositories have none
            holder = resolve_hub_tower(source.origin, Fetching(download=False))
    if holder:
        try:
            tower = plan_preview(holder)
        except ModelError as error:
            yield "Vision tower", f"not usable: {error}"
        else:
            layers = f"{count} layers" if (count := len(tower.config.stack.layers)) else "a projection alone"
            size = format_size(place(tower, backend, options.quantize and "q8_0").size)
            own = f"{layers}, width {tower.config.width}; {size} more with pictures"
            yield "Vision tower", own if holder is source else _files(holder)
    if has_audio(checkpoint):
        yield "Audio", "its weights are left unused"


def _head_facts(
    source: "Source", checkpoint: "Checkpoint", plan: "ModelPlan", backend: "Backend", options: LoadOptions
) -> Iterator[tuple[str, str]]:
    """A model whose head is of no use still runs without it, so that is no error here."""
    from relume.loading.placement import is_quantized, place
    from relume.loading.vetting import plan_from_headers
    from relume.models.families import holds_head, plan_head, takes_head
    from relume.sources.heads import preview_head_beside
    from relume.sources.preview import Preview

    if not takes_head(plan.config):
        return
    try:
        if not (holder := source if holds_head(checkpoint) else preview_head_beside(source)):
            return
        head = plan_from_headers(holder, lambda file: plan_head(file, plan.config))[1]
        size = format_size(place(head, backend, None if is_quantized(head) else options.quantize).size)
    except ModelError as error:
        yield "Draft head", f"not usable: {error}"
        return
    file = holder.origin.first_file if holder.origin else holder.name
    is_missing = holder is not source and isinstance(holder, Preview)
    when = "if it is downloaded with --mtp" if is_missing else "unless it is turned off with --no-mtp"
    yield "Draft head", f"{'in the model' if holder is source else file}; {size} more, {when}"


def _shape(stack: "Stack", width: int) -> str:
    mixers = Counter(layer.mixer.describe() for layer in stack.layers)
    parts = [f"{len(stack.layers)} layers", f"width {width}"]
    parts += [mixer if len(mixers) == 1 else f"{layers} with {mixer}" for mixer, layers in mixers.items()]
    if last := stack.mixture:
        parts.append(f"{last.used} of {last.count} experts a token" + (" and a shared one" if last.shared else ""))
    return ", ".join(parts)


def _cache_facts(groups: "list[CacheGroup]", backend: "Backend", context: int) -> tuple[dict[str, str], int]:
    """What a sequence keeps, and how many bytes that is at `context` tokens."""
    from relume.backends.caches import KVGroup

    state_bytes, token_bytes = 0, Counter[int]()  # the latter by window
    for group in groups:
        if isinstance(group, KVGroup):
            token_bytes[group.window] += backend.block_bytes(group, _BLOCK) // _BLOCK
        else:
            state_bytes += backend.block_bytes(group, _BLOCK)
    rates = [
        f"{format_size(size)} a token" + (f" for the last {window:,} tokens" if window else "")
        for window, size in sorted(token_bytes.items())
    ]
    facts = {"KV cache": " and ".join(rates) + ", taken as it is used"} if rates else {}
    if state_bytes:
        facts["State"] = f"{format_size(state_bytes)} a sequence, and as much for each snapshot of one"
    return facts, state_bytes + sum(size * (window or context) for window, size in token_bytes.items())


def _share(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.001 else "<0.1%"
