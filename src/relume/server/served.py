"""A model that is loaded, and takes requests."""

from copy import copy
from dataclasses import replace
from typing import Self

from relume.answers.answer_format import AnswerFormat
from relume.engine.submission import Submission
from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.runtime.retriever import Retriever
from relume.server.cards import ModelCard
from relume.server.engine_loop import EngineLoop, StepListener
from relume.server.exchange import Exchange
from relume.types.adapters import AdapterConfig
from relume.types.errors import ConfigError
from relume.types.generation_config import GenerationConfig
from relume.types.structured_output import StructuredOutputConfig


class Served:
    def __init__(self, card: ModelCard, core: Core | Retriever, listener: StepListener) -> None:
        self.card, self.engine, self.tokenizer = card, core.engine, core.tokenizer
        core.tokenizer.warm_up()
        core.engine.warm_up()
        self.engine_loop = EngineLoop(core.engine, listener)
        self._adapters: AdapterConfig | None = None

    def adapted(self, card: ModelCard, adapters: AdapterConfig) -> Self:
        """The same engine under another name, whose requests use these adapters."""
        twin = copy(self)
        twin.card, twin._adapters = card, adapters
        return twin

    def submit(self, exchange: Exchange, submission: Submission) -> None:
        """For any thread."""
        if self._adapters:
            submission = replace(submission, config=submission.config.copy())
            submission.config.adapters = self._adapters
        exchange.requests.append(request := self.engine.submit(replace(submission, caller=exchange)))
        if exchange.failure:
            request.cancel()
        self.engine_loop.wake()

    def close(self) -> None:
        """Frees the weights and the KV cache. An answer that a client has yet to take needs only the tokenizer."""
        self.engine_loop.close()
        self.engine.close()


class ServedModel(Served):
    """One that generates."""

    def __init__(self, card: ModelCard, core: Core, listener: StepListener) -> None:
        self.core, self.form = core, AnswerFormat(core.tokenizer)
        _index_vocabulary(core)
        core.tower.warm_up()
        super().__init__(card, core, listener)


class ServedRetriever(Served):
    """An embedder or a reranker."""

    def __init__(self, card: ModelCard, retriever: Retriever, listener: StepListener, truncates: bool) -> None:
        self.retriever, self.truncates = retriever, truncates
        super().__init__(card, retriever, listener)


def _index_vocabulary(core: Core) -> None:
    """The first grammar does this, with the GIL held, so it had better come before any stream."""
    config = GenerationConfig(max_new_tokens=1, structured_output_config=StructuredOutputConfig(regex="."))
    try:
        core.engine.check(Prompt([0]).submission(config))
    except ConfigError:
        return  # only the requests that need a grammar have to hear of it
