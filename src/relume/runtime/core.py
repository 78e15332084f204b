"""A loaded model with its engine: what the pipelines, the batch command and the server are built on."""

import logging
from collections.abc import Hashable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.engine.request import Request
from relume.loading.draft_head import LoadedHead, load_draft, load_own_head
from relume.loading.model import LoadedModel, load_model
from relume.prompts.inputs import Input
from relume.prompts.prompt import Prompt
from relume.prompts.prompter import Prompter
from relume.runtime.properties import Model, Properties, default_scheduler_config
from relume.runtime.tower_slot import TowerSlot
from relume.sources.source import Source
from relume.text.incremental import IncrementalDecoder
from relume.types.errors import InputError
from relume.types.generation_config import GenerationConfig
from relume.types.metrics import LoadReport
from relume.types.settings import require, unsupported
from relume.types.structured_output import StructuredOutputConfig

if TYPE_CHECKING:
    from relume.answers.answer_format import AnswerFormat
    from relume.runtime.stepper import Stepper

logger = logging.getLogger("relume")


class Core:
    """Only the engine holds the weights, so closing it frees them.

    A request is `submit(encode(...), config_for(...))`.
    """

    def __init__(self, model: LoadedModel, properties: Properties, replicas: int = 1) -> None:
        """`replicas` is how many processes on this host run the same model."""
        if properties.chat_template is not None:
            model.tokenizer.set_chat_template(properties.chat_template)
        draft = _load_draft(model, properties)
        scheduler = properties.scheduler_config or default_scheduler_config()
        graphs = GraphCache(properties.graph_cache_capacity)
        suppressed = model.generation_defaults.get("suppress_tokens", ())
        lookup, prompt_cache = properties.prompt_lookup, properties.prompt_cache_options()
        self.engine = Engine(model, scheduler.copy(), graphs, draft, lookup, replicas, suppressed, prompt_cache)
        self.name, self.tokenizer, self.context_length = model.name, model.tokenizer, model.decoder.context_length
        self.load_report, self.progress = model.report, properties.load.progress
        self.tower = TowerSlot(model, self.engine, properties.tower)
        # None if the engine does not speculate.
        self.draft_report = draft.report if draft else LoadReport() if properties.prompt_lookup else None
        self._warn_of_drafts = self.draft_report is None
        self.prompter = Prompter(
            self.tokenizer,
            self.tower.prompter,
            properties.allow_control_tokens,
            self.engine.uses_boundaries,
            self.context_length,
        )
        self.default_config = GenerationConfig.from_model_defaults(model.generation_defaults)
        self.default_config.adapters = copy(properties.adapters)
        for adapter in properties.adapters.get_adapters() if properties.adapters else ():
            self.engine.adapters.fit(adapter)  # so that one of another model is refused now
        if properties.prompt_lookup:
            self.default_config.assistant_confidence_threshold = 0.0  # a model's own is for when it has a draft model
        if properties.generation_config:
            self.default_config = self.config_for(properties.generation_config)

    @classmethod
    def load(cls, model: Model | Source, properties: Properties, replicas: int = 1) -> "Core":
        loaded = load_model(model, properties.load, properties.tokenizer, properties.tower.required)
        return cls(loaded, properties, replicas)

    def config_for(self, config: GenerationConfig | None, fields: Mapping[str, Any] | None = None) -> GenerationConfig:
        """A validated copy of `config`, or else of the default, with `fields` on top.

        Stop tokens and adapters that it does not set are the default's.
        """
        require(
            isinstance(config, GenerationConfig | None),
            f"generation_config must be a GenerationConfig, not a {type(config).__name__}",
        )
        for name in (fields or {}).keys() & {"videos", "videos_metadata"}:
            raise unsupported(name, "video")
        if (fields or {}).keys() & {"image", "images"}:
            raise InputError("this pipeline takes no pictures; use VLMPipeline with a vision-language model")
        default = self.default_config
        config = (config or default).copy()
        config.update_generation_config(**fields or {})
        if config.adapters is None:
            config.adapters = copy(default.adapters)
        config.stop_token_ids = config.stop_token_ids or default.stop_token_ids
        config.set_eos_token_id(default.eos_token_id if config.eos_token_id == -1 else config.eos_token_id)
        config.validate()
        if self._warn_of_drafts and config.is_assisting_generation():
            self._warn_of_drafts = False  # no error, since programs compare pipelines with one config
            logger.warning(
                "num_assistant_tokens and assistant_confidence_threshold do nothing in this pipeline; "
                "make it with prompt_lookup=True, mtp=True or a draft_model"
            )
        return config

    @property
    def answer_format(self) -> "AnswerFormat":
        from relume.answers.answer_format import AnswerFormat  # only a chat pays for importing it

        return AnswerFormat(self.tokenizer)

    @cached_property
    def stepper(self) -> "Stepper":
        from relume.runtime.stepper import Stepper

        return Stepper(self.engine)

    def encode(self, prompt: Input, templated: bool) -> Prompt:
        return self.prompter.encode(prompt, templated)

    def submit(self, prompt: Prompt, config: GenerationConfig, text: bool = True, caller: Hashable = None) -> Request:
        """Without `text`, outputs need not carry any."""
        config, shown = self._with_tags_as_grammar(config)
        structure, mid_text = config.structured_output_config, False
        if structure and structure.grammar is None and prompt.templating is not None:  # a grammar may spell its own
            prompt = replace(prompt, tokens=prompt.tokens + self.answer_format.answer_header)
        if prompt.templating is None:
            mid_text = not config.echo  # the answer goes on from the prompt's last word
        elif text and (form := self.answer_format).opens_thought(prompt.tokens):
            # Were the thought's closer hidden as a control token, nothing would tell the thought from the answer.
            shown |= set(form.marker_tokens(with_tools=False))
        decoder: bool | IncrementalDecoder = text
        if (text or config.stop_strings) and (shown or mid_text):
            decoder = IncrementalDecoder(self.tokenizer, shown=shown, mid_text=mid_text)
        return self.engine.submit(replace(prompt.submission(config, text=decoder), caller=caller))

    def _with_tags_as_grammar(self, config: GenerationConfig) -> tuple[GenerationConfig, set[int]]:
        """And the special tokens that the tags spell, which the text must show to match them."""
        if (structure := config.structured_output_config) is None:
            return config, set()
        tags = (
            structure.compound_grammar if structure.structural_tags_config is None else structure.structural_tags_config
        )
        if tags is None:
            return config, set()
        from relume.answers.tags.grammar import tag_grammar

        grammar, config = tag_grammar(tags, self.tokenizer), config.copy()
        config.structured_output_config = StructuredOutputConfig(grammar=grammar.lark)
        return config, grammar.tokens - config.stop_token_ids


def _load_draft(model: LoadedModel, properties: Properties) -> LoadedModel | LoadedHead | None:
    if spec := properties.draft_model:
        return load_draft(spec.model, spec.load_options(properties.load), model, properties.load)
    return load_own_head(model, properties.load, required=properties.mtp is True) if properties.mtp else None
