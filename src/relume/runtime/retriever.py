"""A loaded embedder or reranker with its engine: what their pipelines, command and routes are built on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from relume.engine.graph_cache import GraphCache
from relume.engine.pooling_engine import PoolingEngine
from relume.engine.request import Request
from relume.engine.submission import Pooling, Submission
from relume.loading.encoder import LoadedEncoder, load_encoder
from relume.loading.tasks import USES
from relume.models.encoder import PoolingMode, Task, Text
from relume.prompts.retrieval import RetrievalPrompter
from relume.runtime.properties import Model, Properties
from relume.types.errors import ConfigError, ModelError, RelumeError
from relume.types.generation_config import GenerationConfig
from relume.types.settings import brief, require

logger = logging.getLogger("relume")

_NO_TOKENS = GenerationConfig(max_new_tokens=0)


class Retriever:
    """`embedding` and `pair` tokenise, in any thread. Each gives a submission for `engine`.

    When its request is done, `vector` or `score` reads the result. `run` does all that for a caller that may block.
    """

    def __init__(self, model: LoadedEncoder, properties: Properties) -> None:
        config, self.settings = model.encoder.config.pooled_by(properties.pooling), model.settings
        self.name, self.task, self.tokenizer, self.load_report = model.name, model.task, model.tokenizer, model.report
        self.dimensions = config.output_width
        self.context_length = config.context_length  # the most that `max_length` may be
        self.max_length = self.settings.max_length
        self.max_length = self.length_limit(properties.load.max_context, "max_context")
        self.pooling = config.pooling  # none if the model's files do not say
        self.asks_question = config.causal  # as a reranker, whether it is a decoder that answers yes or no
        self._warn_of_pooling = not config.pooling
        self._prompter = RetrievalPrompter(model.tokenizer, self.settings.lower_case, properties.allow_control_tokens)
        self.engine = PoolingEngine(model, GraphCache(properties.graph_cache_capacity))

    @classmethod
    def load(cls, model: Model, properties: Properties, task: Task | None = None) -> "Retriever":
        """Without `task`, it is the model's own. What `properties` says about generating is not read."""
        require(not properties.adapters, "LoRA adapters are for models that generate text; merge this one instead")
        return cls(load_encoder(model, properties.load, task), properties)

    def length_limit(self, asked: int | None, option: str = "max_length") -> int:
        if asked is not None and not 0 < asked <= self.context_length:
            raise ConfigError(f"{option} is {asked}, but this model takes 1 to {self.context_length} tokens")
        return asked or self.max_length

    def embedding(
        self,
        text: str | Sequence[int],
        role: Literal["query", "document"] | None = None,
        *,
        prompt: str | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        pooling: PoolingMode | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
    ) -> Submission:
        """Whatever is None follows the model. `role` chooses its prompt. Token ids are taken as they are, with none."""
        self._require("embed")
        limit, skipped = self.length_limit(max_length), 0
        is_valid = dimensions is None or 0 < dimensions <= self.dimensions
        require(is_valid, f"dimensions must be from 1 to {self.dimensions} for this model, not {brief(dimensions)}")
        if isinstance(text, list | tuple):
            tokens = self._prompter.given(text, limit, truncate).tokens
        else:
            prompt = self.settings.prompt_for(role) if prompt is None else prompt
            tokens = self._prompter.single(prompt, text, limit, truncate).tokens
            if prompt and not self.settings.pools_prompt:
                skipped = self._prompter.prompt_length(prompt, limit)
        normalize = self.settings.normalize if normalize is None else normalize
        dimensions = dimensions or self.settings.dimensions
        wanted = Pooling((pooling,) if pooling else self._own_pooling(), skipped, normalize, dimensions)
        return Submission(tokens, _NO_TOKENS, pooling=wanted)

    def pair(
        self,
        query: str,
        document: str,
        *,
        prompt: str | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        written_out: bool = False,
    ) -> Submission:
        """`prompt` goes before the query, or is the instruction in a decoder's question.

        With `written_out` the two texts, joined, are that whole question, with its control tokens.
        """
        self._require("rerank")
        limit, prompt = self.length_limit(max_length), self.settings.default_prompt if prompt is None else prompt
        text: Text
        if written_out:
            text = self._prompter.written_question(query, document, limit, truncate)
        elif self.asks_question:
            text = self._prompter.question(prompt, query, document, limit, truncate)
        else:
            text = self._prompter.pair(prompt, query, document, limit, truncate)
        return Submission(text.tokens, _NO_TOKENS, pooling=Pooling(second=text.second))

    def run(self, submissions: Sequence[Submission]) -> list[Request]:
        """Step the engine until all are done. Several threads may do so at once."""
        caller, requests = object(), list[Request]()
        try:
            for submission in submissions:
                requests.append(self.engine.submit(replace(submission, caller=caller)))
            for request in requests:
                while not request.done:
                    self.engine.step()
        except BaseException:
            for request in requests:
                request.cancel()
            self.engine.settle()
            raise
        return requests

    @staticmethod
    def vector(request: Request) -> NDArray[np.float32]:
        """Of a request that is done. A reranker's has its logits."""
        if request.vector is None:
            raise RelumeError(request.reason or "the request was cancelled")
        return request.vector

    @classmethod
    def score(cls, request: Request) -> float:
        """From 0 to 1: the sigmoid of a single logit, or else the softmax's share for the second label."""
        logits = cls.vector(request).astype(np.float64)
        logits = np.append(0.0, logits) if len(logits) == 1 else logits
        shares = np.exp(logits - logits.max())
        return float(shares[1] / shares.sum())

    def _own_pooling(self) -> tuple[PoolingMode, ...]:
        if self.pooling:
            return self.pooling
        mode: PoolingMode = "lasttoken" if self.asks_question else "cls"
        if self._warn_of_pooling:
            self._warn_of_pooling = False
            logger.warning(
                "%s does not say how to pool its tokens, so its %s token is taken. If its card asks for the mean, copy "
                "modules.json and 1_Pooling/ from the original model into its folder, or set pooling_type in a "
                "pipeline or --pooling in a command.",
                self.name,
                "last" if self.asks_question else "first",
            )
        return (mode,)

    def _require(self, task: Task) -> None:
        if task != self.task:
            raise ModelError(f"{self.name} is {USES[self.task]}.")
