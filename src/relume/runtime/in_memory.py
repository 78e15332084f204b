"""The pipelines' constructors for exported models in memory. Nothing of such a model is written to disk."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from relume.runtime.core import Core
from relume.runtime.properties import Properties, read_properties
from relume.sources import memory
from relume.types.settings import require

logger = logging.getLogger("relume")

DEFAULT_CONTEXT = 32768  # a graph does not say what its model was trained for
_NO_PROMPT_CACHE = "a model in memory has no prompt cache, since that is not encrypted; leave out prompt_cache"


def load_text_model(xml: object, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Core:
    given = _named(("weights", "tokenizer"), arguments, keywords)
    weights = given.pop("weights", None)
    properties = _read_properties(given)
    return Core.load(memory.text_model(xml, weights, properties.load.max_context or DEFAULT_CONTEXT), properties)


def load_vision_model(models: Mapping[str, Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Core:
    given = _named(("tokenizer", "config_dir_path"), arguments, keywords)
    folder = given.pop("config_dir_path", None)
    properties = _read_properties(given)
    require(properties.tower.mmproj is None, "a map of models has its own vision tower; leave out mmproj")
    decoder, tower = memory.vision_model(models, folder)
    return Core.load(decoder, replace(properties, tower=replace(properties.tower, mmproj=tower, required=True)))


def _named(first: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    names = (*first, "device", "generation_config")
    if len(arguments) > len(names):
        raise TypeError(f"expected at most these arguments after the model: {', '.join(names)}")
    given = dict(zip(names, arguments, strict=False))
    for name in given.keys() & keywords.keys():
        raise TypeError(f"{name} is given twice; keep one")
    return given | dict(keywords)


def _read_properties(given: dict[str, Any]) -> Properties:
    given.pop("CACHE_ENCRYPTION_CALLBACKS", None)  # there will be nothing to encrypt
    require(given.get("prompt_cache") is not True, _NO_PROMPT_CACHE)  # or the error would ask for a cache_dir
    properties = read_properties((), (), given)
    require(properties.prompt_cache is not True, _NO_PROMPT_CACHE)  # it may be in a dict of properties
    require(properties.tokenizer is not None, "a model in memory has no tokenizer of its own; give a Tokenizer")
    load, tower = properties.load, properties.tower
    if load.cache_dir or tower.load.cache_dir:
        logger.warning("An exported model in memory is not cached, since the model cache is not encrypted.")
    tower = replace(tower, load=replace(tower.load, cache_dir=None))
    return replace(properties, load=replace(load, cache_dir=None), tower=tower, prompt_cache=False)
