"""Vectors for texts, and scores for a query's documents."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any, Literal, Self, TypeVar

from relume.engine.submission import Submission
from relume.models.encoder import PoolingMode, Task
from relume.prompts.retrieval import QUESTION_START
from relume.runtime.properties import Model, Properties, read_properties
from relume.runtime.retriever import Retriever
from relume.text.tokenizer import Tokenizer
from relume.types.errors import InputError, RelumeError
from relume.types.metrics import PipelineMetrics
from relume.types.retrieval_config import EmbeddingConfig, LengthConfig, PoolingType, RerankConfig
from relume.types.settings import brief, require, unknown_name

_Config = TypeVar("_Config", bound=LengthConfig)
_Role = Literal["query", "document"]

_MODES: dict[PoolingType | None, PoolingMode] = {
    PoolingType.CLS: "cls",
    PoolingType.MEAN: "mean",
    PoolingType.LAST_TOKEN: "lasttoken",
}
_USED_PROPERTIES = ("load", "tower", "graph_cache_capacity", "allow_control_tokens")


class _RetrievalPipeline:
    def _load(
        self, task: Task, kind: type[_Config], model: Model, device: str, config: object, keywords: dict[str, Any]
    ) -> _Config:
        """The config's fields may also be given among the properties."""
        if isinstance(config, Mapping):
            keywords, config = {**config, **keywords}, None
        is_valid = config is None or isinstance(config, kind)
        require(is_valid, f"config must be a {type(self).__name__}.Config, not {brief(config)}")
        own = config.copy() if isinstance(config, kind) else kind()
        for name in keywords.keys() & kind._defaults.keys():
            setattr(own, name, keywords.pop(name))
        for name in keywords:
            if close := get_close_matches(str(name), kind._defaults, n=1, cutoff=0.8):
                raise unknown_name("property", str(name), close)
        properties = read_properties(["device"], [device], keywords)
        _refuse_unused(properties)
        self._retriever = Retriever.load(model, properties, task)
        self._retriever.length_limit(own.max_length)
        self._started: dict[str, Future[Any]] = {}
        return own

    def get_tokenizer(self) -> Tokenizer:
        return self._retriever.tokenizer

    def get_metrics(self) -> PipelineMetrics:
        return self._retriever.engine.metrics()

    def close(self) -> None:
        """Free the model. A call that is under way fails."""
        self._retriever.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, name: str, work: Callable[[], Any]) -> None:
        if name in self._started:
            raise RelumeError(f"start_{name}_async has been called already; call wait_{name} first")
        worker = ThreadPoolExecutor(1, "relume-retrieval")
        self._started[name] = worker.submit(work)
        worker.shutdown(wait=False)

    def _wait(self, name: str) -> Any:
        if name not in self._started:
            raise RelumeError(f"there is nothing to wait for; call start_{name}_async first")
        return self._started.pop(name).result()


class TextEmbeddingPipeline(_RetrievalPipeline):
    """Turns texts into vectors. On the CPU, a text's vector is the same bits whatever it is embedded with."""

    Config = EmbeddingConfig
    PoolingType = PoolingType

    def __init__(
        self, models_path: Model, device: str = "CPU", config: EmbeddingConfig | None = None, **kwargs: Any
    ) -> None:
        self._config = self._load("embed", EmbeddingConfig, models_path, device, config, kwargs)

    def embed_documents(self, texts: Sequence[str]) -> list[list[float]]:
        return self._vectors(self._prepare(texts, "document", self._config.embed_instruction))

    def embed_query(self, text: str) -> list[float]:
        return self._vectors(self._prepare([text], "query", self._config.query_instruction))[0]

    def embed(self, texts: Sequence[str], prompt: str | None = None) -> list[list[float]]:
        """As `embed_documents`, with `prompt` in place of their instruction."""
        prompt = self._config.embed_instruction if prompt is None else prompt
        return self._vectors(self._prepare(texts, "document", prompt))

    def start_embed_documents_async(self, texts: Sequence[str]) -> None:
        submissions = self._prepare(texts, "document", self._config.embed_instruction)
        self._start("embed_documents", lambda: self._vectors(submissions))

    def wait_embed_documents(self) -> list[list[float]]:
        vectors: list[list[float]] = self._wait("embed_documents")
        return vectors

    def start_embed_query_async(self, text: str) -> None:
        submissions = self._prepare([text], "query", self._config.query_instruction)
        self._start("embed_query", lambda: self._vectors(submissions)[0])

    def wait_embed_query(self) -> list[float]:
        vector: list[float] = self._wait("embed_query")
        return vector

    def _prepare(self, texts: Sequence[str], role: _Role, prompt: str | None) -> list[Submission]:
        config, texts = self._config, _listed(texts)
        if role == "document" and config.batch_size not in (None, len(texts)):
            raise InputError(f"batch_size is {config.batch_size}, but there are {len(texts)} texts; leave it out")
        options: dict[str, Any] = {
            "prompt": prompt,
            "truncate": config.cuts(),
            "max_length": config.max_length,
            "pooling": _MODES.get(config.pooling_type),
            "normalize": config.normalize,
            "dimensions": config.dimensions,
        }
        return _for_each(texts, lambda text: self._retriever.embedding(text, role, **options))

    def _vectors(self, submissions: list[Submission]) -> list[list[float]]:
        return [self._retriever.vector(request).tolist() for request in self._retriever.run(submissions)]


class TextRerankPipeline(_RetrievalPipeline):
    """Scores how well each of some texts answers a query."""

    Config = RerankConfig

    def __init__(
        self, models_path: Model, device: str = "CPU", config: RerankConfig | None = None, **kwargs: Any
    ) -> None:
        self._config = self._load("rerank", RerankConfig, models_path, device, config, kwargs)

    def rerank(self, query: str, texts: Sequence[str]) -> list[tuple[int, float]]:
        """The best `top_n` texts, the best first: each one's index, and its score from 0 to 1."""
        return self._ranking(self._prepare(query, texts))

    def start_rerank_async(self, query: str, texts: Sequence[str]) -> None:
        submissions = self._prepare(query, texts)
        self._start("rerank", lambda: self._ranking(submissions))

    def wait_rerank(self) -> list[tuple[int, float]]:
        ranking: list[tuple[int, float]] = self._wait("rerank")
        return ranking

    def _prepare(self, query: str, texts: Sequence[str]) -> list[Submission]:
        config, (query,) = self._config, _listed([query])
        options: dict[str, Any] = {
            "prompt": config.query_instruction,
            "truncate": config.cuts(),
            "max_length": config.max_length,
            # Programs for openvino_genai write Qwen3's template themselves.
            "written_out": self._retriever.asks_question and query.startswith(QUESTION_START),
        }
        return _for_each(_listed(texts), lambda text: self._retriever.pair(query, text, **options))

    def _ranking(self, submissions: list[Submission]) -> list[tuple[int, float]]:
        scores = map(self._retriever.score, self._retriever.run(submissions))
        return sorted(enumerate(scores), key=lambda each: -each[1])[: self._config.top_n]


def _listed(texts: Any) -> list[str]:
    if isinstance(texts, str | bytes | Mapping) or not hasattr(texts, "__len__"):
        raise InputError(f"texts must be a list of texts, not {brief(texts)}")
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"expected a text, not {brief(text)}")
    return list(texts)


def _for_each(texts: list[str], prepare: Callable[[str], Submission]) -> list[Submission]:
    submissions = []
    for index, text in enumerate(texts):
        try:
            submissions.append(prepare(text))
        except InputError as error:
            raise type(error)(f"text {index}: {error}" if len(texts) > 1 else str(error)) from None
    return submissions


def _refuse_unused(properties: Properties) -> None:
    plain = replace(Properties(), **{name: getattr(properties, name) for name in _USED_PROPERTIES})
    unused = [each.name for each in fields(plain) if getattr(plain, each.name) != getattr(properties, each.name)]
    unused += ["a vision tower's option"] * properties.tower.required
    unused += ["kv_cache_type"] * (properties.load.kv_cache_type != "f16")
    require(not unused, f"{' and '.join(unused)} is for pipelines that generate; leave it out")
