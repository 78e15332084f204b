"""An engine over a fake model and back end, and ways to drive any engine.

The fake keeps one number for each cached token, made from all that the token saw in its pages, and its logits
depend on those numbers. A wrong, stale or missing block therefore changes the log-probabilities.
"""

from types import SimpleNamespace

import numpy as np

from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.engine.submission import Submission
from relume.types.generation_config import GenerationConfig
from relume.types.metrics import LoadReport
from relume.types.scheduler_config import SchedulerConfig

VOCAB = 12
_TOKENIZER = SimpleNamespace(encode_ids=lambda text, special: [1])  # enough to pass for a draft model's own


class FakeModel:
    """Its own decoder and back end. `script(tokens)`, if given, makes the logits that follow `tokens`."""

    cache_groups = (None,)

    def __init__(self, vocab=VOCAB, context=256, noise=0.7, script=None, tokenizer=_TOKENIZER):
        self.name, self.tokenizer, self.report = "fake", tokenizer, LoadReport()
        self.decoder = self.backend = self.config = self
        self.vocab_size, self.context_length, self.script = vocab, context, script
        self.batches = []  # the cache indices of each pass
        self.before_pass = lambda: None
        self._bigrams = 2 * np.random.default_rng(0).standard_normal((vocab, vocab), np.float32)
        self._noise = noise * np.random.default_rng(1).standard_normal((1009, vocab), np.float32)

    def block_bytes(self, group, block_size):
        return 2**20

    def cache(self, group, blocks, block_size):
        return np.full((blocks, block_size, 2), -1, np.int64)  # a token, and a hash of what it saw

    def copy_blocks(self, cache, copies):
        for source, target in copies:
            cache[target] = cache[source]

    def run(self, forward, inputs):
        return forward(None, *inputs)

    def forward(self, ops, batch, caches):
        (cache,) = caches
        self.before_pass()
        self.batches.append(batch.cache_indices.tolist())
        size, wanted, logits = cache.shape[1], set(batch.logit_rows.tolist()), []
        for row, (token, index) in enumerate(zip(batch.tokens.tolist(), batch.cache_indices.tolist(), strict=True)):
            assert 0 <= token < self.vocab_size and index < self.context_length
            table = batch.tables[0][batch.table_starts[row] :][: index // size + 1]
            seen = cache[table].reshape(-1, 2)[:index]
            assert (seen[:, 0] >= 0).all(), "a slot was read that was never written"
            state = hash((*seen[:, 1].tolist(), token))
            cache[table[-1], index % size] = token, state
            if row in wanted:
                tokens = [*seen[:, 0].tolist(), token]
                logits.append(self.script(tokens) if self.script else self._bigrams[token] + self._noise[state % 1009])
        return np.array(logits, np.float32).reshape(len(logits), self.vocab_size)


def fake_engine(model=None, draft=None, prompt_lookup=False, **scheduling):
    config = SchedulerConfig(**{"num_kv_blocks": 512, "block_size": 4, **scheduling})
    return Engine(model or FakeModel(), config, GraphCache(0), draft, prompt_lookup)


def add(engine, prompt, *, text=False, trim=True, **fields):
    config = GenerationConfig(**{"max_new_tokens": 8, **fields})
    config.validate()
    return engine.submit(Submission(prompt, config, text=text, trim=trim))


def finish(engine, most_steps=5000):
    """Step until nothing is left, and return how many steps that took."""
    steps = 0
    while engine.has_unfinished():
        assert steps < most_steps, "the engine makes no progress"
        engine.step()
        steps += 1
    assert engine.metrics().cache_usage == 0
    return steps


def generate(engine, prompt, **fields):
    request = add(engine, prompt, **fields)
    finish(engine)
    return request
