"""From whatever names a model to a decoder that is ready to run."""

import os
from dataclasses import dataclass, field
from typing import Any

from relume.backends.backend import Backend
from relume.formats.checkpoint import Checkpoint
from relume.loading.generation_defaults import read_generation_defaults, with_stop_tokens
from relume.loading.loader import Loader
from relume.loading.options import LoadOptions
from relume.loading.placement import is_quantized
from relume.loading.recipe import Recipe
from relume.loading.step_bytes import StepBytes, step_bytes
from relume.loading.vetting import context_length, find_model
from relume.models.config_json import from_json, to_json
from relume.models.decoder import Decoder, DecoderConfig, NgramLookUp
from relume.sources.resolve import Source
from relume.text.spec import SPEC_VERSION, read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.metrics import LoadReport


@dataclass(frozen=True)
class LoadedModel:
    name: str
    decoder: Decoder
    backend: Backend
    tokenizer: Tokenizer
    generation_defaults: dict[str, Any]  # spelt as in generation_config.json; `eos_token_id` is a list, or absent
    report: LoadReport
    weight_bytes: int  # as converted
    step_bytes: StepBytes = field(default_factory=StepBytes)  # from which a draft head's worth is judged
    source: Source | None = None  # where a vision tower may be found; None for a model in memory
    takes_head: bool = False  # whether Relume runs draft heads for its family
    head_source: Source | None = None  # the model's files, if they hold a draft head
    weights_key: str | None = None  # as `LoadedPart.key`


def load_model(
    model: str | os.PathLike[str] | bytes | Source,
    options: LoadOptions,
    tokenizer: Tokenizer | None = None,
    with_tower: bool = False,
) -> LoadedModel:
    """Load a GGUF file or its bytes, a folder or a hub name. With `tokenizer`, the model's own is not read.

    `with_tower` says that a vision tower will follow, which `quantize` is meant for if the decoder is quantised.
    """
    loader = Loader(options)
    # First, so that a wrong device costs no download.
    backend = options.open_backend()
    with loader.stages.timing("read"):
        source = find_model(model, options, own_tokenizer=tokenizer is None, with_tower=with_tower)
    return load_decoder(loader, source, backend, tokenizer, with_tower)


def load_decoder(
    loader: Loader, source: Source, backend: Backend, tokenizer: Tokenizer | None = None, with_tower: bool = False
) -> LoadedModel:

    def read_recipe(checkpoint: Checkpoint) -> Recipe:
        from relume.loading.tasks import refuse_encoder
        from relume.models.families import holds_head, plan_model, takes_head

        refuse_encoder(source, checkpoint.metadata)
        plan = plan_model(checkpoint)
        context_length(plan.config, loader.options.max_context)  # refused before converting, not after
        keep_types = with_tower and is_quantized(plan)
        details = {
            "config": to_json(plan.config),
            "generation": read_generation_defaults(source, checkpoint.metadata),
            "takes_head": takes_head(plan.config),
            "holds_head": holds_head(checkpoint),
            "step_bytes": step_bytes(plan, plan.config.stack.mixture, None if keep_types else loader.options.quantize),
        }
        with loader.stages.timing("tokenizer"):
            indexed = bool(loader.options.cache_dir)
            spec = read_tokenizer_spec(source, checkpoint, indexed) if tokenizer is None else None
        return Recipe(plan, details, spec, keep_types)

    settings = {"tokenizer": SPEC_VERSION if tokenizer is None else None}
    if with_tower and loader.options.quantize and source.format.separate_tower:
        settings["with_tower"] = True
    part = loader.load(source, "decoder", read_recipe, backend, settings)
    loader.tune(backend, part.weights)
    config: DecoderConfig = from_json(part.details["config"])
    context = context_length(config, loader.options.max_context)
    with loader.stages.timing("map"):
        ngram_table = _open_ngram_table(source, config)
    decoder = Decoder(config, part.weights, context, loader.options.kv_cache_type, ngram_table)
    if tokenizer is None:
        assert part.tokenizer is not None
        tokenizer = Tokenizer.from_spec(part.tokenizer)
    defaults = with_stop_tokens(part.details["generation"], tokenizer.stop_token_ids, config.vocab_size)
    return LoadedModel(
        source.name,
        decoder,
        backend,
        tokenizer,
        defaults,
        loader.report(source.name),
        part.weight_bytes,
        StepBytes(*part.details["step_bytes"]),
        source=None if isinstance(source.files["weights.0"], bytes) else source,
        takes_head=part.details["takes_head"],
        head_source=source if part.details["holds_head"] else None,
        weights_key=part.key,
    )


def _open_ngram_table(source: Source, config: DecoderConfig) -> NgramLookUp | None:
    if not config.stack.ngrams:
        return None
    from relume.loading.ngram_table import NgramTable

    return NgramTable(source.open(), config.stack.ngrams)
