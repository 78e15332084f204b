"""A model that is loaded, and takes requests."""

from dataclasses import replace

from relume.answers.answer_format import AnswerFormat
from relume.engine.submission import Submission
from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.server.cards import ModelCard
from relume.server.engine_loop import EngineLoop, StepListener
from relume.server.exchange import Exchange
from relume.types.errors import ConfigError
from relume.types.generation_config import GenerationConfig
from relume.types.structured_output import StructuredOutputConfig


class ServedModel:
    def __init__(self, card: ModelCard, core: Core, listener: StepListener) -> None:
        self.card, self.core, self.form = card, core, AnswerFormat(core.tokenizer)
        core.tokenizer.warm_up()
        _index_vocabulary(core)
        self.engine_loop = EngineLoop(core.engine, listener)

    def submit(self, exchange: Exchange, submission: Submission) -> None:
        """For any thread."""
        exchange.requests.append(request := self.core.engine.submit(replace(submission, caller=exchange)))
        if exchange.failure:
            request.cancel()
        self.engine_loop.wake()

    def close(self) -> None:
        """Frees the weights and the KV cache. An answer that a client has yet to take needs only the tokenizer."""
        self.engine_loop.close()
        self.core.engine.close()


def _index_vocabulary(core: Core) -> None:
    """The first grammar does this, with the GIL held, so it had better come before any stream."""
    config = GenerationConfig(max_new_tokens=1, structured_output_config=StructuredOutputConfig(regex="."))
    try:
        core.engine.check(Prompt([0]).submission(config))
    except ConfigError:
        return  # only the requests that need a grammar have to hear of it
