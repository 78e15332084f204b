"""Whole rows of logits for given tokens, one sequence at a time."""

from collections.abc import Iterator

from relume.backends.ops import LONGEST_NGRAM
from relume.engine.assembly import assemble
from relume.engine.graph_cache import GraphCache
from relume.engine.replay import Chunk
from relume.engine.runner import REPLAY_TOKENS
from relume.engine.sequence import Sequence
from relume.loading.model import LoadedModel
from relume.sampling.logits import Logits
from relume.types.errors import ConfigError
from relume.types.scheduler_config import SchedulerConfig

_STATES = 2  # a chunk may read one and write another


class Scorer:
    """The engine's runner and cache without its scheduler, so that a caller can take two models' rows in turn."""

    def __init__(self, model: LoadedModel) -> None:
        # Just one context: on a device, a cache of no set size would leave no room for a second model.
        blocks = -(-model.decoder.context_length // SchedulerConfig().block_size)
        config = SchedulerConfig(num_kv_blocks=blocks, num_linear_attention_blocks=_STATES)
        try:
            (self._runner,), self._cache, self._allowance = assemble([model], config, GraphCache(), replicas=1)
        except ConfigError as error:
            raise ConfigError(
                f"the memory cannot hold a context of {model.decoder.context_length:,} tokens; take a shorter one"
            ) from error

    def logits(self, tokens: list[int], count: int) -> Iterator[Logits]:
        """The rows that follow each of the last `count` tokens. A row is valid until the next is asked for."""
        sequence, cache = Sequence(tokens, []), self._cache
        cache.match(sequence, 0)
        try:
            for start in range(0, len(tokens), REPLAY_TOKENS):
                end = min(start + REPLAY_TOKENS, len(tokens))
                cache.begin_step([sequence])
                reserved = cache.reserve(sequence, end)
                assert reserved
                cache.promise(sequence, end)
                rows = max(0, end - max(start, len(tokens) - count))
                before = tokens[max(0, start - LONGEST_NGRAM) : start]
                yield from self._runner.run([Chunk(tokens[start:end], start, sequence.tables, rows, before=before)])
        finally:
            cache.release(sequence)

    def close(self) -> None:
        self._cache.close()
        self._allowance.close()
