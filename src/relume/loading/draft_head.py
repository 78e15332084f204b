"""Loads a draft head for a model: from the model's own files, or from those that are given as its draft model."""

import json
import logging
import os
from dataclasses import dataclass
from hashlib import blake2b

from relume.formats.checkpoint import Checkpoint
from relume.loading.loader import Loader
from relume.loading.model import LoadedModel, load_decoder
from relume.loading.options import LoadOptions
from relume.loading.recipe import Recipe
from relume.loading.step_bytes import StepBytes, step_bytes
from relume.loading.vetting import check_model, plan_from_headers
from relume.models.config_json import from_json, to_json
from relume.models.drafting import DraftingDecoder
from relume.sources.resolve import Source, resolve
from relume.types.errors import ConfigError, ModelError
from relume.types.metrics import LoadReport

log = logging.getLogger("relume")

_SHARED_OPTIONS = ("device", "threads", "precision", "kv_cache_type")


@dataclass(frozen=True)
class LoadedHead:
    decoder: DraftingDecoder
    report: LoadReport
    weight_bytes: int
    step_bytes: StepBytes  # of one draft


def load_own_head(model: LoadedModel, options: LoadOptions, required: bool) -> LoadedHead | None:
    """A head that nobody asked for by name must not keep its model from running."""
    if model.head_source is None:
        if required:
            raise ConfigError(f"{model.name} has no MTP head that Relume runs; leave out mtp=True (--mtp)")
        return None
    try:
        return _load_head(Loader(options), model.head_source, model)
    except ModelError as error:
        if required:
            raise
        log.warning("Running without the MTP head of %s. %s", model.name, error)
        return None


def load_draft(
    draft: str | os.PathLike[str] | bytes, options: LoadOptions, model: LoadedModel, model_options: LoadOptions
) -> LoadedModel | LoadedHead:
    """A whole model, or a head in a file of its own."""
    from relume.models.families import is_head_alone, plan_head

    def check(preview: Source) -> None:
        if is_head_alone(preview.open()):
            plan_from_headers(preview, lambda checkpoint: plan_head(checkpoint, model.decoder.config))
        else:
            check_model(preview, options)

    loader, backend = Loader(options), options.open_backend()
    with loader.stages.timing("read"):
        source = resolve(draft, options.progress, check=check, refresh=options.refresh)
        is_head = is_head_alone(source.open())
    if not is_head:
        return load_decoder(loader, source, backend)
    differing = [
        name
        for name in _SHARED_OPTIONS
        if str(getattr(options, name)).upper() != str(getattr(model_options, name)).upper()
    ]
    if differing := differing + ["max_context"] * bool(options.max_context):
        raise ConfigError(f"{source.name} runs inside the model, so it cannot have its own {differing[0]}")
    try:
        return _load_head(loader, source, model)
    except ModelError as error:
        raise ModelError(f"{source.name} cannot draft for {model.name}. {error}") from None


def _load_head(loader: Loader, source: Source, model: LoadedModel) -> LoadedHead:
    """It is an entry of its own in the model cache, so a model that runs without it maps none of it."""
    config, options = model.decoder.config, loader.options

    def read_recipe(checkpoint: Checkpoint) -> Recipe:
        from relume.models.families import plan_head

        plan = plan_head(checkpoint, config)
        read = step_bytes(plan, config.stack.mixture, options.quantize)
        read = read._replace(output=read.output if "output" in plan.matrices else 0)
        return Recipe(plan, {"config": to_json(plan.head), "step_bytes": read})

    for_model = blake2b(json.dumps(to_json(config)).encode(), digest_size=16).hexdigest()
    part = loader.load(source, "head", read_recipe, model.backend, {"decoder": for_model})
    decoder = DraftingDecoder(model.decoder, from_json(part.details["config"]), part.weights, options.kv_cache_type)
    read = StepBytes(*part.details["step_bytes"])
    read = read._replace(output=read.output or model.step_bytes.output)
    return LoadedHead(decoder, loader.report(f"the draft head of {source.name}"), part.weight_bytes, read)
