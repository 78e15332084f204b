"""What all pipelines offer: the tokenizer, chat, metrics and closing."""

from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Self

from relume.runtime.core import Core
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError
from relume.types.generation_config import GenerationConfig
from relume.types.metrics import PipelineMetrics
from relume.types.settings import brief, require

if TYPE_CHECKING:
    from relume.runtime.async_call import AsyncCall
    from relume.runtime.generate_call import GenerateCall


class Pipeline:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._chat: ChatHistory | None = None

    def get_tokenizer(self) -> Tokenizer:
        return self._core.tokenizer

    def get_generation_config(self) -> GenerationConfig:
        """A copy of the default config."""
        return self._core.default_config.copy()

    def set_generation_config(self, config: GenerationConfig) -> None:
        """Replace the default config. Stop tokens carry over unless `config` has its own."""
        self._core.default_config = self._core.config_for(config)

    def get_metrics(self) -> PipelineMetrics:
        return self._core.engine.metrics()

    def start_chat(self, system_message: str = "") -> None:
        """Begin a new chat: until `finish_chat`, each text is its next question."""
        if not isinstance(system_message, str):
            raise InputError(f"system_message must be a text, not {brief(system_message)}")
        self._chat = ChatHistory([{"role": "system", "content": system_message}] if system_message else [])

    def finish_chat(self) -> None:
        self._chat = None

    def set_chat_template(self, chat_template: str) -> None:
        require(self._chat is None, "the chat template cannot change during a chat; call finish_chat() first")
        self._core.tokenizer.set_chat_template(chat_template)

    def close(self) -> None:
        """Free the model and the KV cache. Unfinished requests end as cancelled, with their partial output."""
        self._core.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _async_call(self, prepare: "Callable[[], GenerateCall]") -> "AsyncCall":
        from relume.runtime.async_call import AsyncCall  # only its users pay for importing asyncio

        return AsyncCall(self._core, prepare)

    def _async_stream(self, prepare: "Callable[[], GenerateCall]") -> AsyncGenerator[str, None]:
        from relume.runtime.async_stream import AsyncStream

        return AsyncStream(self._async_call(prepare)).text_pieces()
