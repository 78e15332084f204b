"""Finds and loads the vision tower that belongs to a decoder."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relume.backends.backend import Backend
from relume.formats.checkpoint import Checkpoint
from relume.loading.loader import Loader
from relume.loading.options import LoadOptions
from relume.loading.recipe import Recipe
from relume.loading.tower_search import search_beside
from relume.loading.vetting import plan_from_headers
from relume.models.blocks.attention import SelfAttention
from relume.models.config_json import from_json, to_json
from relume.models.decoder import DecoderConfig
from relume.models.multimodal import has_audio, has_other_tower, has_tower, holds_own_tower
from relume.models.towers.config import TowerConfig
from relume.models.towers.families import TOWERS, TowerPlan, UnsupportedTowerError, plan_tower
from relume.models.towers.tower import Tower
from relume.sources.hub import Check, Fetching, resolve_hub_tower
from relume.sources.resolve import Source, resolve
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError

logger = logging.getLogger("relume")


@dataclass(frozen=True)
class LoadedTower:
    tower: Tower
    backend: Backend
    weight_bytes: int  # as converted
    weights_key: str | None  # as `LoadedPart.key`


@dataclass(frozen=True)
class TextPart:
    """What a tower must fit. It holds no weights."""

    name: str
    source: Source | None  # None for a model in memory
    config: DecoderConfig
    tokenizer: Tokenizer

    def misfit(self, config: TowerConfig) -> str | None:
        family = TOWERS[config.family]
        if config.output_width != self.config.width:
            return f"it makes embeddings of {config.output_width} values, and the model takes {self.config.width}"
        if len(config.taps) != self.config.deep_pictures:
            return f"it has {len(config.taps)} DeepStack layers, and the model takes {self.config.deep_pictures}"
        if family.marker and len(self.tokenizer.encode_ids(family.marker, add_special_tokens=False)) != 1:
            return f"the model has no {family.marker} token"
        if family.grid_positions != any(any(rope.axes) for rope in self.config.stack.ropes):
            return "they place a picture's tokens in different ways"
        return None

    @property
    def sees_ahead(self) -> bool:
        """Whether any layer would let a picture's tokens see each other."""
        return any(
            isinstance(layer.mixer, SelfAttention) and layer.mixer.sees_ahead for layer in self.config.stack.layers
        )


def load_tower(
    loader: Loader, backend: Backend, text: TextPart, mmproj: str | os.PathLike[str] | bytes | Source | None
) -> LoadedTower | None:
    """None if no `mmproj` is given and the model has no tower."""

    def check(source: Source, config: TowerConfig) -> None:
        if reason := text.misfit(config):
            raise ModelError(f"The tower in {source.name} does not fit {text.name}: {reason}. Use the model's own.")

    def check_preview(preview: Source) -> None:
        check(preview, plan_preview(preview).config)

    fetching = Fetching(loader.options.progress, check_preview, loader.options.refresh)
    with loader.stages.timing("read"):
        if mmproj is not None:
            source: Source | None = find_tower(mmproj, loader.options, check_preview)
        else:
            source = text.source and find_own_tower(text.source, text.misfit, fetching)
    if source is None:
        return None

    def read_recipe(checkpoint: Checkpoint) -> Recipe:
        plan = plan_tower(checkpoint, image_settings(source))
        check(source, plan.config)  # refused before converting, not after
        return Recipe(plan, {"config": to_json(plan.config), "audio": has_audio(checkpoint)})

    part = loader.load(source, "tower", read_recipe, backend)
    check(source, config := from_json(part.details["config"]))
    if part.details.get("audio"):
        logger.warning("%s also has weights for audio, which Relume leaves unused.", source.name)
    tower = TOWERS[config.family](config, part.weights)
    tower.mutual &= text.sees_ahead
    return LoadedTower(tower, backend, part.weight_bytes, part.key)


def image_settings(source: Source) -> dict[str, Any]:
    nested = source.read_json("processor_config.json").get("image_processor")  # as transformers 5 saves them
    return nested if isinstance(nested, dict) else source.read_json("preprocessor_config.json")


def find_tower(
    mmproj: str | os.PathLike[str] | bytes | Source, options: LoadOptions, check: Check | None = None
) -> Source:
    """As `resolve`, but downloads no file that is not a tower which Relume runs."""
    return resolve(mmproj, options.progress, check=check or plan_preview, refresh=options.refresh)


def plan_preview(preview: Source) -> TowerPlan:
    return plan_from_headers(preview, lambda checkpoint: plan_tower(checkpoint, image_settings(preview)))[1]


def find_own_tower(decoder: Source, misfit: Callable[[TowerConfig], str | None], fetching: Fetching) -> Source | None:
    """In the decoder's files, or beside them. `misfit` says why a tower is not its own."""
    metadata = decoder.read_metadata()
    if has_other_tower(metadata):
        raise UnsupportedTowerError(f"Relume does not run the vision tower of {decoder.name}; send it text alone.")
    if not decoder.format.separate_tower:
        return decoder if has_tower(metadata) else None
    if origin := decoder.origin:
        if holds_own_tower(metadata):
            return decoder
        try:
            return resolve_hub_tower(origin, fetching)
        except UnsupportedTowerError:
            raise
        except ModelError as error:
            raise ModelError(f"{decoder.name} needs one mmproj file, given as mmproj= or --mmproj: {error}") from error
    model = decoder.files["weights.0"]
    assert isinstance(model, Path)
    found, faults = search_beside(model, misfit)
    if found:
        return resolve(found)
    if holds_own_tower(metadata):
        return decoder
    if faults and all(isinstance(fault, UnsupportedTowerError) for fault in faults.values()):
        name, fault = next(iter(faults.items()))
        raise UnsupportedTowerError(f"{decoder.name} has no vision tower but {name}, beside it. {fault}")
    for name, fault in faults.items():
        logger.warning("%s cannot be the tower of %s: %s", name, decoder.name, fault)
    return None
