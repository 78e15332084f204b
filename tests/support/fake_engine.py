"""An engine over a fake model and back end, and ways to drive any engine.

For each cached token and each state, the fake keeps a number made from all that was seen on the way to it, and its
logits depend on those numbers. A wrong, stale or missing block therefore changes the log-probabilities.
"""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from relume.backends.caches import KVGroup, StateGroup
from relume.engine.engine import Engine
from relume.engine.graph_cache import GraphCache
from relume.engine.pictures import Pictures, Tile
from relume.engine.submission import Submission
from relume.types.generation_config import GenerationConfig
from relume.types.metrics import LoadReport
from relume.types.scheduler_config import SchedulerConfig

VOCAB = 12
MESSAGE_END = 11
_TOKENIZER = SimpleNamespace(encode_ids=lambda text, special: [1], stop_token_ids={MESSAGE_END})
FULL, STATE = KVGroup(1, 1, 1), StateGroup(1, (1,))
UNWRITTEN = -1


def window(tokens):
    return KVGroup(1, 1, 1, tokens)


class FakeModel:
    """Its own decoder and back end. `script(tokens)`, if given, makes the logits that follow `tokens`."""

    weight_bytes, routed, look_up_ngrams = 0, False, None

    def __init__(self, vocab=VOCAB, context=256, noise=0.7, script=None, tokenizer=_TOKENIZER, groups=(FULL,)):
        self.name, self.tokenizer, self.report = "fake", tokenizer, LoadReport()
        self.decoder = self.backend = self.config = self
        self.vocab_size, self.context_length, self.script, self.cache_groups = vocab, context, script, groups
        self.batches = []  # the cache indices of each pass
        self.caches = []
        self.before_pass = lambda: None
        self._bigrams = 2 * np.random.default_rng(0).standard_normal((vocab, vocab), np.float32)
        self._noise = noise * np.random.default_rng(1).standard_normal((1009, vocab), np.float32)

    def block_bytes(self, group, block_size):
        return 3 * 2**20 if isinstance(group, StateGroup) else 2**20

    def cache(self, group, blocks, block_size):
        """A token and a hash of what it saw, or a state's length and a hash of how it came about."""
        self.caches.append(np.full((blocks, 1 if isinstance(group, StateGroup) else block_size, 2), UNWRITTEN))
        return self.caches[-1]

    def adapter_slots(self):
        return None

    def copy_block(self, cache, source, target):
        cache[target] = cache[source]

    def release_blocks(self, cache, blocks):
        cache[blocks.start : blocks.stop] = UNWRITTEN

    def resident_blocks(self):
        """Of each group: those that were written to, and not given back since."""
        return [int((cache != UNWRITTEN).any(axis=(1, 2)).sum()) for cache in self.caches]

    def run(self, forward, inputs):
        return forward(None, *inputs)

    def forward(self, ops, batch, caches):
        self.before_pass()
        tokens, indices = batch.tokens.tolist(), batch.cache_indices.tolist()
        self.batches.append(indices)
        assert min(tokens) >= 0 and max(tokens) < self.vocab_size and max(indices) < self.context_length
        x = [(token, *position) for token, position in zip(tokens, batch.positions.tolist(), strict=True)]
        for row, embedding in (
            zip(batch.picture_rows, batch.pictures, strict=True) if batch.pictures is not None else ()
        ):
            x[row] += (int(embedding[0]),)
        x, histories = list(map(hash, x)), None
        for group, table, cache in zip(self.cache_groups, batch.tables, caches, strict=True):
            if isinstance(group, StateGroup):
                x = _recur(x, batch, table, cache)
            else:
                x, histories = _attend(x, batch, table, cache, group.window)
        logits = [
            self.script(histories[row]) if self.script else self._bigrams[tokens[row]] + self._noise[x[row] % 1009]
            for row in batch.logit_rows
        ]
        return np.array(logits, np.float32).reshape(len(logits), self.vocab_size)


def _attend(x, batch, table, cache, window):
    """Gives each row's result, and the tokens that it saw."""
    size = cache.shape[1]

    def slots(row, first, last):
        indices = np.arange(first, last + 1)
        blocks = table[batch.table_starts[row] + indices // size]
        assert (blocks >= 0).all(), "a block was needed that had been dropped"
        return blocks, indices % size

    for row, index in enumerate(batch.cache_indices):
        cache[slots(row, index, index)] = batch.tokens[row], x[row]
    firsts = np.maximum(0, batch.cache_indices - window + 1) if window else 0 * batch.cache_indices
    seen = [cache[slots(row, first, batch.last_visible[row])] for row, first in enumerate(firsts)]
    assert all((each[:, 0] != UNWRITTEN).all() for each in seen), "a slot was read that was never written"
    return [hash(tuple(each[:, 1].tolist())) for each in seen], [each[:, 0].tolist() for each in seen]


def _recur(x, batch, table, cache):
    results, owners = [], {}
    for sequence, target in zip(batch.table_starts.tolist(), table[:, 1].tolist(), strict=True):
        assert owners.setdefault(target, sequence) == sequence, "two sequences write to one slot"
    for row, (source, target) in enumerate(table.tolist()):
        assert owners.get(source) in (None, batch.table_starts[row]), "one sequence reads what another writes"
        length, state = cache[source, 0].tolist() if source >= 0 else (0, 0)
        assert length == batch.cache_indices[row], "a state was read that belongs to another position"
        cache[target, 0] = length + 1, hash((state, x[row]))
        results.append(hash((state, x[row])))
    return results


class FakeTileEncoder:
    """A tile's embeddings count up from its key."""

    def supply(self, pictures, wanted):
        wanted.rows = np.arange(wanted.end - wanted.start, dtype=np.float32)[:, None] + 100 * wanted.key
        return True


def fake_pictures(*tiles, **kinds):
    """Each tile is its first token's index, its grid and its number."""
    return Pictures([Tile(start, grid, ~number, None) for start, grid, number in tiles], **kinds)


def free_drafts():
    """An engine that is made within this checks every guess of prompt lookup, however poor, in any batch."""
    costs = SimpleNamespace(full_step=np.inf, least_ever=1e-9, least_chance=lambda rows, length: 0)
    return patch("relume.engine.engine.DraftCosts", lambda model, block_size: costs)


def fake_engine(model=None, draft=None, prompt_lookup=False, **scheduling):
    config = SchedulerConfig(**{"num_kv_blocks": 512, "block_size": 4, **scheduling})
    with free_drafts():
        engine = Engine(model or FakeModel(), config, GraphCache(0), draft, prompt_lookup)
    engine.tile_encoder = FakeTileEncoder()
    return engine


def add(engine, prompt, *, text=False, trim=True, pictures=None, boundaries=(), cache_salt="", caller=None, **fields):
    config = GenerationConfig(**{"max_new_tokens": 8, **fields})
    config.validate()
    given = {"pictures": pictures, "boundaries": boundaries, "cache_salt": cache_salt, "caller": caller}
    return engine.submit(Submission(prompt, config, text=text, trim=trim, **given))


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
