"""Loads a draft head for a model: from the model's own files, from one beside them, or from its draft model's."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from relume.formats.checkpoint import Checkpoint
from relume.loading.loader import Loader
from relume.loading.model import LoadedModel, load_decoder
from relume.loading.options import LoadOptions
from relume.loading.placement import is_quantized
from relume.loading.recipe import Recipe
from relume.loading.step_bytes import StepBytes, step_bytes
from relume.loading.vetting import check_model, plan_from_headers
from relume.models.config_json import from_json, to_json
from relume.models.drafting import DraftingDecoder, OnlyAHeadError
from relume.sources.heads import find_head_beside
from relume.sources.hub import Fetching
from relume.sources.resolve import Source, resolve
from relume.types.errors import ConfigError, ModelError
from relume.types.metrics import LoadReport

if TYPE_CHECKING:
    from relume.models.plan import HeadPlan

log = logging.getLogger("relume")

_SHARED_OPTIONS = ("device", "threads", "precision", "kv_cache_type")


@dataclass(frozen=True)
class LoadedHead:
    decoder: DraftingDecoder
    report: LoadReport
    weight_bytes: int
    step_bytes: StepBytes  # of one draft
    weights_key: str | None  # as `LoadedPart.key`


def load_own_head(model: LoadedModel, options: LoadOptions, required: bool) -> LoadedHead | None:
    """A head that is not `required` is never downloaded, and never keeps its model from running."""
    try:
        if source := model.head_source or _find_beside(model, options, may_download=required):
            return _load_head(Loader(options), source, model, keep_quantized=True)
    except ModelError as error:
        if required:
            raise
        log.warning("Running without a draft head (mtp=False or --no-mtp tries none): %s", error)
    if required and model.takes_head:
        raise ConfigError(
            f"{model.name} has no MTP head, in it or as an mtp-*.gguf beside it; leave out mtp=True (--mtp), "
            "or give a head or an assistant as the draft model (--draft-model)"
        )
    if required:
        raise ConfigError(f"Relume runs no MTP head for the family of {model.name}; leave out mtp=True (--mtp)")
    return None


def load_draft(
    draft: str | os.PathLike[str] | bytes, options: LoadOptions, model: LoadedModel, model_options: LoadOptions
) -> LoadedModel | LoadedHead:
    """A whole model, or a head in a file of its own. A warm start reads no header to tell which."""

    def check(preview: Source) -> None:
        from relume.models.families import is_head_alone

        if is_head_alone(preview.open()):
            _check_head(preview, model)
        else:
            check_model(preview, options)

    loader, backend = Loader(options), options.open_backend()
    with loader.stages.timing("read"):
        source = resolve(draft, options.progress, check=check, refresh=options.refresh)
    if not loader.has_converted(source, "head", model.backend, _settings(source, model)):
        with suppress(OnlyAHeadError):
            return load_decoder(loader, source, backend)
    differing = [
        name
        for name in _SHARED_OPTIONS
        if str(getattr(options, name)).upper() != str(getattr(model_options, name)).upper()
    ]
    if differing := differing + ["max_context"] * bool(options.max_context):
        raise ConfigError(f"{source.name} runs inside the model, so it cannot have its own {differing[0]}")
    return _load_head(loader, source, model, keep_quantized=False)


def _find_beside(model: LoadedModel, options: LoadOptions, may_download: bool) -> Source | None:
    if not (model.takes_head and model.source):
        return None
    fetching = Fetching(options.progress, partial(_check_head, model=model), options.refresh)
    return find_head_beside(model.source, fetching, may_download)


def _check_head(preview: Source, model: LoadedModel) -> None:
    plan_from_headers(preview, lambda checkpoint: _plan(checkpoint, preview, model))


def _plan(checkpoint: Checkpoint, source: Source, model: LoadedModel) -> "HeadPlan":
    from relume.models.families import plan_head

    try:
        return plan_head(checkpoint, model.decoder.config)
    except ModelError as error:
        head = "its own head" if source is model.head_source else source.name
        raise ModelError(f"{model.name} cannot draft with {head}. {error}") from None


def _settings(source: Source, model: LoadedModel) -> dict[str, Any]:
    """A head takes its shapes from the decoder. A whole model stays one as a draft model, whatever is cached."""
    decoder = blake2b(json.dumps(to_json(model.decoder.config)).encode(), digest_size=16).hexdigest()
    return {"decoder": decoder, "apart": source is not model.head_source}


def _load_head(loader: Loader, source: Source, model: LoadedModel, keep_quantized: bool) -> LoadedHead:
    """It is an entry of its own in the model cache, so a model that runs without it maps none of it.

    `keep_quantized` says that `quantize` was meant for the model, and so is no error for a head that is quantised.
    """
    options = loader.options

    def read_recipe(checkpoint: Checkpoint) -> Recipe:
        plan = _plan(checkpoint, source, model)
        keep_types = keep_quantized and is_quantized(plan)
        read = step_bytes(plan, model.decoder.config.stack.mixture, None if keep_types else options.quantize)
        read = read._replace(output=read.output if "output" in plan.matrices else 0)
        return Recipe(plan, {"config": to_json(plan.head), "step_bytes": read}, keep_types=keep_types)

    part = loader.load(source, "head", read_recipe, model.backend, _settings(source, model))
    decoder = DraftingDecoder(model.decoder, from_json(part.details["config"]), part.weights, options.kv_cache_type)
    read = StepBytes(*part.details["step_bytes"])
    read = read._replace(output=read.output or model.step_bytes.output)
    return LoadedHead(decoder, loader.report(f"the draft head of {source.name}"), part.weight_bytes, read, part.key)
