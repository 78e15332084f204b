"""Chooses a GGUF's vision tower among the mmproj files beside it."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relume.models.towers.config import TowerConfig
from relume.models.towers.families import TowerPlan, plan_tower
from relume.sources import gguf_names
from relume.sources.resolve import resolve
from relume.types.errors import ModelError

_BF16_STEP = 2**-7  # relative; the coarsest rounding of a tower's vectors


class Search(NamedTuple):
    found: Path | None
    faults: dict[str, ModelError]  # why each of the others cannot be it


class _Candidate(NamedTuple):
    plan: TowerPlan
    title: object  # its general.name, which converters take from the model


def search_beside(model: Path, misfit: Callable[[TowerConfig], str | None]) -> Search:
    """Nothing binds a tower to a model, and that of a fine-tune fits its base. So names count, as well as the fit."""
    names = sorted(path.name for path in model.parent.glob("[!.]*") if path.is_file())
    fitting, faults = {}, {}
    for name in filter(gguf_names.is_tower, names):
        try:
            checkpoint = resolve(model.with_name(name)).open()
            plan = plan_tower(checkpoint, {})
            if reason := misfit(plan.config):
                raise ModelError(reason)
            fitting[name] = _Candidate(plan, checkpoint.metadata.get("general.name"))
        except ModelError as error:
            faults[name] = error
    models = gguf_names.models_among(gguf_names.first_shards(names))
    own = gguf_names.towers_for(model.name, fitting, models)
    own = [name for name in own if not _is_titled_for_another(name, fitting[name].title, model, models)]
    faults |= {name: ModelError("it is named after another model there") for name in fitting if name not in own}
    if not own:
        return Search(None, faults)
    best = gguf_names.one_of_copies(own, names, names)
    if not best or not all(_same_weights(fitting[best].plan, fitting[name].plan) for name in own):
        raise ModelError(
            f"Several mmproj files fit {model.name} ({', '.join(own)}), and they are not one tower in several types. "
            "Choose one with mmproj= or --mmproj."
        )
    return Search(model.with_name(best), faults)


def _is_titled_for_another(tower: str, title: object, model: Path, models: Collection[str]) -> bool:
    """For a file whose name, such as mmproj-F16.gguf, does not say."""
    if not title or gguf_names.subject(tower) or _title(model) == title:
        return False
    others = (name for name in models if gguf_names.subject(name) != gguf_names.subject(model.name))
    return any(_title(model.with_name(name)) == title for name in others)


def _title(model: Path) -> object:
    with suppress(ModelError):
        return resolve(model).read_metadata().get("general.name")
    return None


def _same_weights(one: TowerPlan, other: TowerPlan) -> bool:
    """By their norms and biases, which stay floats in every type."""
    return one.vectors.keys() == other.vectors.keys() and all(
        values.shape == other.vectors[name].shape and np.allclose(values, other.vectors[name], _BF16_STEP, atol=1e-6)
        for name, values in one.vectors.items()
    )
