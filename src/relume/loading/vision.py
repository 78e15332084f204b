"""Finds and loads the vision tower that belongs to a decoder."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relume.backends.backend import Backend
from relume.formats.checkpoint import Checkpoint
from relume.loading.loader import Loader
from relume.loading.recipe import Recipe
from relume.models.config_json import from_json, to_json
from relume.models.decoder import DecoderConfig
from relume.models.multimodal import has_tower, holds_own_tower
from relume.models.towers.config import TowerConfig
from relume.models.towers.families import TOWERS, plan_tower
from relume.models.towers.tower import Tower
from relume.sources.hub import HUB_NAME
from relume.sources.resolve import Source, resolve
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError

logger = logging.getLogger("relume")


@dataclass(frozen=True)
class LoadedTower:
    tower: Tower
    backend: Backend
    weight_bytes: int  # as converted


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
        if family.marker and len(self.tokenizer.encode_ids(family.marker, add_special_tokens=False)) != 1:
            return f"the model has no {family.marker} token"
        if family.grid_positions != any(any(rope.axes) for rope in self.config.stack.ropes):
            return "they place a picture's tokens in different ways"
        return None


def load_tower(
    loader: Loader, backend: Backend, text: TextPart, mmproj: str | os.PathLike[str] | bytes | None
) -> LoadedTower | None:
    """None if no `mmproj` is given and the model has no tower."""
    with loader.stages.timing("read"):
        source = _find(text, loader.options.progress) if mmproj is None else resolve(mmproj, loader.options.progress)
    if source is None:
        return None

    def check(config: TowerConfig) -> None:
        if reason := text.misfit(config):
            raise ModelError(f"The tower in {source.name} does not fit {text.name}: {reason}. Use the model's own.")

    def read_recipe(checkpoint: Checkpoint) -> Recipe:
        plan = plan_tower(checkpoint, image_settings(source))
        check(plan.config)  # refused before converting, not after
        return Recipe(plan, {"config": to_json(plan.config)})

    part = loader.load(source, "tower", read_recipe, backend)
    check(config := from_json(part.details["config"]))
    return LoadedTower(TOWERS[config.family](config, part.weights), backend, part.weight_bytes)


def image_settings(source: Source) -> dict[str, Any]:
    nested = source.read_json("processor_config.json").get("image_processor")  # as transformers 5 saves them
    return nested if isinstance(nested, dict) else source.read_json("preprocessor_config.json")


def _find(text: TextPart, progress: bool) -> Source | None:
    if text.source is None:
        return None
    if not text.source.format.separate_tower:
        return text.source if has_tower(text.source.read_metadata()) else None
    model = text.source.files["weights.0"]
    assert isinstance(model, Path)
    beside = [path for path in sorted(model.parent.glob("[!.]*")) if "mmproj" in path.name.lower() and path.is_file()]
    faults = {path: _fault(path, text) for path in beside}
    fitting = [path for path in beside if not faults[path]]
    if len(fitting) > 1:
        names = ", ".join(path.name for path in fitting)
        raise ModelError(f"Several mmproj files fit {text.name} ({names}). Choose one with mmproj= or --mmproj.")
    if fitting:
        return resolve(fitting[0])
    if holds_own_tower(text.source.read_metadata()):
        return text.source
    for path, fault in faults.items():
        logger.warning("%s cannot be the tower of %s: %s", path.name, text.name, fault)
    if not (hub_name := HUB_NAME.fullmatch(text.source.name)):
        return None
    try:
        return resolve(f"{hub_name['repository']}:mmproj", progress)
    except ModelError as error:
        raise ModelError(f"{text.name} needs one mmproj file, given as mmproj= or --mmproj: {error}") from error


def _fault(path: Path, text: TextPart) -> str | None:
    try:
        return text.misfit(plan_tower(resolve(path).open(), {}).config)
    except ModelError as error:
        return str(error)
