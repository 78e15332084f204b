"""A model's vision tower, loaded when it is first needed: a program that sends only text pays nothing for it."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from relume.backends.backend import needs_warm_up
from relume.backends.devices import is_native
from relume.engine.engine import Engine
from relume.loading.loader import Loader
from relume.loading.model import LoadedModel
from relume.prompts.inputs import Input
from relume.runtime.properties import TowerOptions
from relume.types.chat_history import ChatHistory
from relume.types.errors import ConfigError, InputError, ModelError, RelumeError

if TYPE_CHECKING:
    from relume.models.towers.tower import Tower
    from relume.prompts.picture_prompts import PicturePrompter
    from relume.prompts.picture_tags import PictureBinder

logger = logging.getLogger("relume")


class TowerSlot:
    """Only the engine holds the tower."""

    def __init__(self, model: LoadedModel, engine: Engine, options: TowerOptions) -> None:
        self._text_part = model.name, model.source, model.decoder.config, model.tokenizer
        self._tokenizer, self._context_length = model.tokenizer, model.decoder.context_length
        self._report, self._engine, self._options = model.report, engine, options
        self._lock = threading.Lock()
        self._known_absent = self._failed = False
        self._binder: PictureBinder | None = None
        if options.required and not self._load():
            raise ModelError(self._no_tower())

    def prompter(self) -> "PicturePrompter":
        from relume.prompts.picture_prompts import PicturePrompter

        most = self._options.max_image_tokens
        return PicturePrompter(self._tokenizer, self._require_tower(), most, self._context_length)

    def warm_up(self) -> None:
        """On an accelerator, load it now and compile its kernels. A tower that fails must not stop the text."""
        load = self._options.load
        try:
            if not is_native(load.device) and needs_warm_up(load.open_backend()):
                self._tower()
                if encoder := self._engine.tile_encoder:
                    encoder.warm_up(self._options.max_image_tokens)
        except RelumeError as error:
            logger.warning("The vision tower of %s is not ready: %s", self._text_part[0], error)

    def bind(self, prompt: Input, images: Sequence[Any], open_chat: ChatHistory | None) -> Input:
        """The prompt with these pictures at their places."""
        from relume.prompts.picture_tags import PictureBinder

        if not (images or self._may_have_tags()):
            return prompt
        tag = self._require_tower().tag
        self._binder = self._binder or PictureBinder(tag)
        return self._binder.bind(prompt, images, open_chat)

    def _may_have_tags(self) -> bool:
        """For a prompt without pictures. A tower that nobody asked for must not stop it, nor be tried for each."""
        if self._failed and not self._engine.tile_encoder:
            return False
        try:
            return self._tower() is not None
        except InputError:
            return False

    def _require_tower(self) -> "Tower":
        if tower := self._tower():
            return tower
        raise InputError(self._no_tower())

    def _tower(self) -> "Tower | None":
        with self._lock:
            self._engine.require_open()
            if encoder := self._engine.tile_encoder:
                return encoder.tower
            try:
                return None if self._known_absent else self._load()
            except ModelError as error:  # the model still serves text, so only this request fails
                self._failed = True
                raise InputError(f"no picture can be read: {error}") from error

    def _load(self) -> "Tower | None":
        from relume.loading.vision import TextPart, load_tower

        options, most = self._options, self._options.max_image_tokens
        loader, backend = Loader(options.load), options.load.open_backend()
        if not (loaded := load_tower(loader, backend, TextPart(*self._text_part), options.mmproj)):
            self._known_absent = True
            return None
        fewest = loaded.tower.fewest_tokens
        if most is not None and most < fewest:
            raise ConfigError(f"max_image_tokens is {most}, but this model needs {fewest} for a picture; raise it")
        self._engine.attach_tower(loaded)
        self._options = replace(options, mmproj=None)  # which may be all of its weights, in memory
        self._report.add(loader.report(f"the vision tower of {self._text_part[0]}"))
        return loaded.tower

    def _no_tower(self) -> str:
        name, source, *_ = self._text_part
        advice = "" if source and not source.format.separate_tower else ", or give its tower as mmproj= (--mmproj)"
        return f"{name} has no vision tower, so it reads no pictures; use a vision-language model{advice}"
