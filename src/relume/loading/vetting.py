"""Finds a model, and refuses one from the hub that cannot be run before its weights are downloaded."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from relume.formats.checkpoint import Checkpoint
from relume.loading.generation_defaults import read_generation_defaults
from relume.loading.options import LoadOptions
from relume.loading.placement import is_quantized, place
from relume.sources.resolve import Source, resolve
from relume.text.spec import read_tokenizer_spec
from relume.types.errors import ConfigError, ModelError

if TYPE_CHECKING:
    from relume.models.decoder import DecoderConfig
    from relume.models.plan import ModelPlan

_Plan = TypeVar("_Plan")


def find_model(
    model: str | os.PathLike[str] | bytes | Source,
    options: LoadOptions,
    own_tokenizer: bool = True,
    with_tower: bool = False,
) -> Source:
    """As `resolve`. Without `own_tokenizer`, the model need have none. `with_tower` is `load_model`'s."""
    check = partial(check_model, options=options, own_tokenizer=own_tokenizer, with_tower=with_tower)
    return resolve(model, options.progress, check=check, refresh=options.refresh)


def check_model(preview: Source, options: LoadOptions, own_tokenizer: bool = True, with_tower: bool = False) -> None:
    checkpoint, plan = plan_decoder(preview)
    context_length(plan.config, options.max_context)
    if options.quantize and is_quantized(plan) and not with_tower:
        place(plan, options.open_backend(), options.quantize)  # refuses to quantise twice
    read_generation_defaults(preview, checkpoint.metadata)
    if own_tokenizer:
        read_tokenizer_spec(preview, checkpoint)


def plan_decoder(source: Source) -> tuple[Checkpoint, "ModelPlan"]:
    """Of a model on disk, or of one that is still on the hub."""
    from relume.loading.tasks import refuse_encoder
    from relume.models.families import CONFIG_CHECKS, plan_model

    metadata = source.read_metadata()
    refuse_encoder(source, metadata)
    if check := CONFIG_CHECKS.get(source.kind):  # needs no request for each shard
        check(metadata)
    return plan_from_headers(source, plan_model, worth_retrying=has_known_family)


def has_known_family(checkpoint: Checkpoint) -> bool:
    from relume.models.families import GGUF_FAMILIES

    return checkpoint.kind != "gguf" or str(checkpoint.metadata.get("general.architecture")) in GGUF_FAMILIES


def plan_from_headers(
    source: Source, plan: Callable[[Checkpoint], _Plan], worth_retrying: Callable[[Checkpoint], bool] = bool
) -> tuple[Checkpoint, _Plan]:
    """A family may check the values of a small tensor. So a refusal of a `Preview`'s zeros is not yet believed."""
    from relume.sources.preview import Preview

    checkpoint = source.open()
    if not isinstance(source, Preview):
        return checkpoint, plan(checkpoint)
    with np.errstate(all="ignore"):
        try:
            return checkpoint, plan(checkpoint)
        except (ModelError, ArithmeticError, ValueError):
            if not (worth_retrying(checkpoint) and source.fetch_small_tensors()):
                raise
        return (checkpoint := source.open()), plan(checkpoint)


def context_length(config: "DecoderConfig", max_context: int | None) -> int:
    if max_context is not None and max_context > config.context_length:
        raise ConfigError(
            f"max_context is {max_context}, but the model's context is {config.context_length} tokens. "
            "Lower it or leave it out."
        )
    return max_context or config.context_length
