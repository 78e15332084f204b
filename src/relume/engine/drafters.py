"""Speculation: guesses at the next tokens, which the model checks in the same pass as its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

from relume.engine.cache.index import shared_length
from relume.engine.jobs.job import Job
from relume.engine.replay import Chunk
from relume.engine.runner import Runner
from relume.engine.scheduler import StepPlan, Work
from relume.sampling.logits import Logits, log_softmax
from relume.types.errors import ConfigError
from relume.types.generation_config import GenerationConfig

DEFAULT_DRAFTS = 5
DEFAULT_NGRAM = 3
_MOST_CONFIDENT_DRAFTS = 16  # the limit under assistant_confidence_threshold
_WORTH_CHECKING = 0.4  # the chance of acceptance below which a drafted token costs more than it saves
_FORGETTING = 0.2  # the weight of the latest guess in the hit rate


class Drafter(Protocol):
    def limit(self, config: GenerationConfig) -> int:
        """The most tokens to draft in one step, for a request with one sequence."""

    def propose(self, plan: StepPlan) -> None:
        """Add drafts to the works that have room for them."""

    def review(self, plan: StepPlan) -> None:
        """Called when the plan has run."""


@dataclass(slots=True)
class _Lookup:
    text: str = ""  # a character for each token, so that `str.find` does the search
    guess: list[int] = field(default_factory=list)  # at what follows `text`
    hit_rate: float = 0.6


class PromptLookup:
    """Guesses that what followed the last few tokens before will follow them again.

    Every guess is scored, whether or not it was sent to the model, and only as much of it is sent as the
    recent hit rate justifies. Text that repeats nothing therefore costs only the search.
    """

    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Job, _Lookup] = WeakKeyDictionary()

    def limit(self, config: GenerationConfig) -> int:
        if config.assistant_confidence_threshold:
            raise ConfigError("assistant_confidence_threshold needs a draft model; set num_assistant_tokens instead")
        return config.num_assistant_tokens or DEFAULT_DRAFTS

    def propose(self, plan: StepPlan) -> None:
        for work in plan.works:
            if work.draft_room:
                lookup, tokens = self._lookups.setdefault(work.job, _Lookup()), work.sequence.tokens
                _catch_up(lookup, tokens[len(lookup.text) :])
                start = _after_match(lookup.text, work.job.rules.config.max_ngram_size or DEFAULT_NGRAM)
                found = tokens[start : start + work.draft_room]
                # A match near the end is a loop, which goes on.
                lookup.guess = (found * work.draft_room)[: work.draft_room]
                worth = math.log(_WORTH_CHECKING) / math.log(min(max(lookup.hit_rate, 0.01), 0.99))
                work.add_drafts(lookup.guess[: int(worth)])

    def review(self, plan: StepPlan) -> None:
        pass


def _catch_up(lookup: _Lookup, new: list[int]) -> None:
    hits = shared_length(lookup.guess, new)
    lookup.hit_rate = 1 - (1 - lookup.hit_rate) * (1 - _FORGETTING) ** hits
    if hits < min(len(lookup.guess), len(new)):
        lookup.hit_rate *= 1 - _FORGETTING
    lookup.text += "".join(map(chr, new))


def _after_match(text: str, longest: int) -> int:
    """Where the earliest other occurrence of the longest possible ending ends, or the end if there is none."""
    end = len(text)
    start = 0
    for size in range(1, min(longest, len(text) - 1) + 1):
        # A longer ending cannot end earlier than the shorter one did.
        if (start := text.find(text[-size:], max(0, start - 1), len(text) - 1)) < 0:
            break
        end = start + size
    return end


class ModelDrafter:
    """A smaller model, which computes every chunk too. Its cache groups are the last of a sequence's.

    Whatever the scheduler does with a sequence thus holds for both models.
    """

    def __init__(self, runner: Runner, vocab_size: int, context_length: int) -> None:
        self._runner, self._context_length = runner, context_length
        self._vocab_size = vocab_size  # the ids that both models have

    def limit(self, config: GenerationConfig) -> int:
        if config.max_ngram_size:
            raise ConfigError("max_ngram_size is for prompt_lookup, not for a draft model; leave it at 0")
        if config.assistant_confidence_threshold:
            return _MOST_CONFIDENT_DRAFTS
        return config.num_assistant_tokens or DEFAULT_DRAFTS

    def propose(self, plan: StepPlan) -> None:
        works = [work for work in plan.works if work.chunk.start < self._context_length]
        chunks = [self._tail(work, len(work.chunk.tokens), self._wants_more(work)) for work in works]
        while chunks:
            asking = [work for work, chunk in zip(works, chunks, strict=True) if chunk.logit_rows]
            rows = self._runner.run(chunks)
            works = [work for row, work in zip(rows, asking, strict=True) if self._draft(work, row)]
            chunks = [self._tail(work, 1, True) for work in works]

    def review(self, plan: StepPlan) -> None:
        """The last draft was never an input, so its keys and values are missing if it was accepted."""
        chunks = [self._tail(work, 1, False) for work in plan.works if work.drafted and work.accepted == work.drafted]
        for _ in self._runner.run(chunks):
            pass

    def _draft(self, work: Work, row: Logits) -> bool:
        """Add a draft, and tell whether to go on."""
        row = row[: self._vocab_size]
        token = int(row.argmax())
        if not math.isfinite(row[token]):
            return False
        work.add_drafts([token])
        threshold = work.job.rules.config.assistant_confidence_threshold
        return self._wants_more(work) and not (threshold and log_softmax(row)[token] < math.log(threshold))

    def _wants_more(self, work: Work) -> bool:
        return work.drafted < work.draft_room and work.chunk.start + len(work.chunk.tokens) < self._context_length

    def _tail(self, work: Work, count: int, wants_logits: bool) -> Chunk:
        """The work's last tokens, as far as the draft model can take them."""
        start = work.chunk.start + len(work.chunk.tokens) - count
        tokens: Sequence[int] = work.chunk.tokens[-count:][: self._context_length - start]
        known = [token if token < self._vocab_size else 0 for token in tokens]
        return Chunk(known, start, work.chunk.tables[-len(self._runner.groups) :], int(wants_logits))
