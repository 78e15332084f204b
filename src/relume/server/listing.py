"""From what the operator names to the models that the server lists."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from relume.backends.devices import is_native
from relume.backends.host_memory import total_memory
from relume.engine.cache.sizing import GIB
from relume.runtime.core import Core
from relume.runtime.properties import Model, Properties
from relume.runtime.retriever import Retriever
from relume.server.cards import ModelCard, Task, read_card
from relume.server.catalog import Listed, plain_name
from relume.sources import gguf_names
from relume.sources.folder import EXPORTED_GRAPHS
from relume.sources.resolve import resolve
from relume.types.adapters import NamedAdapters
from relume.types.errors import ConfigError, ModelError
from relume.types.settings import require

logger = logging.getLogger("relume")

_FOLDER_DEPTH = 3  # LM Studio keeps models as publisher/model/file
_MODELS_SHARE = 2 / 3  # of the machine's memory. KV caches take what they need of the rest


class Place(NamedTuple):
    """Where a model is."""

    model: str
    name: str = ""  # its path in a folder of models; empty for one that the operator named
    is_default: bool = False


def find_places(given: Sequence[str]) -> list[Place]:
    """A folder that holds other models stands for them all."""
    places = []
    for model in given:
        folder = Path(os.path.expanduser(model))  # noqa: PTH111 - Path.expanduser raises on an unknown user
        found = list(_models_in(folder, _FOLDER_DEPTH)) if model and os.path.isdir(folder) else []  # noqa: PTH112
        own = _own_file(folder) if found else None
        if not found or found == [folder] or (own and len(found) == 1):
            places.append(Place(model))
        else:
            # Named alone, a folder with one GGUF at its top serves that under any name, whatever lies deeper.
            default = own if len(given) == 1 else None
            places += [Place(str(path), path.relative_to(folder).as_posix(), path == default) for path in found]
    return places


def lone_model(
    core: Core | Retriever,
    model: Model,
    properties: Properties,
    reload: Callable[[], Core | Retriever],
    named: NamedAdapters | None = None,
) -> Listed:
    """One that is loaded already, and answers to any name. `reload` serves after a client has had it unloaded."""
    card = read_card(resolve(model, download=False), properties, core.tokenizer)
    if isinstance(core, Retriever):
        card = replace(card, context_length=core.max_length)  # --max-context may have raised it
    check_named_adapters(core, named or {})
    unused = [core]
    return Listed(
        replace(card, name=core.name),
        lambda: unused.pop() if unused else reload(),
        is_default=True,
        named_adapters=named or {},
    )


def check_named_adapters(core: Core | Retriever, named: NamedAdapters) -> None:
    """So that a mistake shows at the start."""
    names = [plain_name(name) for name in (core.name, *named)]
    for name, config in named.items():
        if not isinstance(core, Core):
            raise ConfigError(f"--lora-model is for a model that generates text, and {core.name} does not")
        require(names.count(plain_name(name)) == 1, f"two models are called {name}; give the adapter another name")
        core.engine.adapters.blend(config)


def several_models(places: Sequence[Place], properties: Properties) -> list[Listed]:
    """Reads their headers, so that a mistake shows at the start. In a folder, what cannot be run is left out."""
    listed: dict[str, Listed] = {}
    for place in places:
        try:
            card = read_card(resolve(place.model, refresh=properties.load.refresh, download=False), properties)
        except ModelError as error:
            if not place.name:
                raise
            logger.warning("%s is left out: %s", place.name, error)
            continue
        card = replace(card, name=place.name or card.name)
        if card.name in listed:
            raise ConfigError(f"two models are called {card.name}; rename one, or name the folder that holds both")
        cache_bytes = properties.scheduler_config.cache_size * GIB if properties.scheduler_config else 0
        generates = card.task is Task.GENERATE
        load = partial(Core.load if generates else Retriever.load, place.model, _fitted(properties, card))
        listed[card.name] = Listed(card, load, card.weight_bytes + cache_bytes * generates, place.is_default)
    if not listed:
        raise ModelError("none of these models can be run; the warnings above say why")
    embedders = sum(each.card.task is Task.EMBED for each in listed.values())
    require(embedders == 1 or not properties.pooling, f"--pooling goes with one embedder, not with {embedders}")
    return [replace(each, is_default=each.is_default or len(listed) == 1) for each in listed.values()]


def default_model_memory(properties: Properties) -> int:
    """On an accelerator, a model's KV cache takes all that is free, so one is loaded at a time."""
    return int(total_memory() * _MODELS_SHARE) if is_native(properties.load.device) else 0


def _fitted(properties: Properties, card: ModelCard) -> Properties:
    """Options that are given for all models hold for each as far as they can."""
    load = replace(
        properties.load,
        max_context=properties.load.max_context and card.context_length,
        quantize=None if card.is_quantized else properties.load.quantize,
    )
    tower = replace(properties.tower, required=properties.tower.required and card.reads_pictures)
    return replace(properties, load=load, tower=tower, pooling=properties.pooling if card.task is Task.EMBED else None)


def _models_in(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        files = [path.name for path in entries if path.is_file()]
        folders = [path for path in entries if path.is_dir()]
    except OSError as error:
        logger.warning("%s is left out: %s", folder, error.strerror)
        return
    if "config.json" in files and (gguf_names.first_shards(files, ".safetensors") or EXPORTED_GRAPHS & set(files)):
        yield folder
        return
    yield from (folder / name for name in gguf_names.models_among(gguf_names.first_shards(files)))
    for inner in folders if depth > 1 else ():
        yield from _models_in(inner, depth - 1)


def _own_file(folder: Path) -> Path | None:
    """The GGUF that the folder means to the other commands."""
    try:
        file = resolve(folder).files["weights.0"]
    except ModelError:
        return None
    return file if isinstance(file, Path) else None
