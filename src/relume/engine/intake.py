"""Checks a prompt and its config, and makes a job of them. This runs in the caller's thread."""

import os
from collections.abc import Callable, Collection
from operator import index
from time import perf_counter

from relume.engine.adapters import AdapterShelf
from relume.engine.cache.checkpoints import CheckpointPlanner, Checkpoints
from relume.engine.drafters import Drafter
from relume.engine.jobs.beams import BeamJob
from relume.engine.jobs.job import Job
from relume.engine.jobs.sampling import SamplingJob
from relume.engine.request import Request, RequestStats
from relume.engine.sequence import Sequence
from relume.engine.submission import Submission
from relume.loading.model import LoadedModel
from relume.sampling.answer import Answer
from relume.sampling.grammar import GrammarCompiler
from relume.sampling.rules import Rules
from relume.text.incremental import IncrementalDecoder
from relume.types.errors import ConfigError, InputError


class Intake:
    def __init__(
        self,
        model: LoadedModel,
        prefix_caching: bool,
        planner: CheckpointPlanner | None,
        on_end: Callable[[Request], None],
        suppressed_tokens: Collection[int] = (),
    ) -> None:
        self._vocab_size, self._context_length = model.decoder.config.vocab_size, model.decoder.context_length
        self._tokenizer, self._grammars = model.tokenizer, GrammarCompiler(model.tokenizer)
        self._prefix_caching, self._planner, self._on_end = prefix_caching, planner, on_end
        self.adapters = AdapterShelf(model)
        self._suppressed = [token for token in suppressed_tokens if token < self._vocab_size]

    def job(self, submission: Submission, drafter: Drafter | None) -> Job:
        prompt, config, pictures, text = submission.tokens, submission.config, submission.pictures, submission.text
        if submission.pooling:
            raise InputError("this model generates text; for vectors or scores, load an embedder or a reranker")
        stats = RequestStats(len(prompt))
        tokens = checked_tokens(prompt, self._vocab_size, self._context_length)
        if pictures and pictures.mutual and config.echo:
            raise ConfigError("echo cannot score a picture whose tokens see each other; leave it out for this model")
        config = config.copy()
        rules = Rules(config, tokens, self._vocab_size, self._context_length, submission.trim, self._suppressed)
        grammar = None
        if config.structured_output_config is not None:
            started = perf_counter()
            grammar = self._grammars.compile(config.structured_output_config)
            stats.grammar_compile = perf_counter() - started
        decoder = text if isinstance(text, IncrementalDecoder) else None
        if decoder is None and (text or config.stop_strings):
            decoder = IncrementalDecoder(self._tokenizer)
        single = config.num_beams == config.num_return_sequences == 1
        job = (BeamJob if config.is_beam_search() else SamplingJob)(
            Request(stats, config.num_return_sequences, self._on_end),
            Answer(rules, decoder, grammar),
            self._sequence(tokens, submission, single),
            drafter.limit(config) if drafter and single else 0,
        )
        if submission.caller is not None:
            job.caller = submission.caller
        return job

    def _sequence(self, tokens: list[int], submission: Submission, single: bool) -> Sequence:
        sequence = Sequence(
            tokens[:], [], pictures=submission.pictures, blend=self.adapters.blend(submission.config.adapters)
        )
        if self._prefix_caching:
            sequence.digests = [sequence.root(submission.cache_salt)]
            sequence.checkpoints = self._checkpoints(tokens, submission.boundaries)
        elif not single:  # the sequences of one request still find each other's blocks after a preemption
            sequence.digests = [os.urandom(16)]
            sequence.checkpoints = self._planner.none_yet() if self._planner else None
        return sequence

    def _checkpoints(self, tokens: list[int], boundaries: Collection[int]) -> Checkpoints | None:
        if not self._planner:
            return None
        # In most templates, what ends an answer ends every message. This finds them in a prompt of bare ids too.
        stop_ids = self._tokenizer.stop_token_ids
        message_ends = [position for position, token in enumerate(tokens, 1) if token in stop_ids]
        return self._planner.for_prompt(len(tokens), boundaries, message_ends, self._context_length)


def checked_tokens(prompt: Collection[int], vocab_size: int, context_length: int) -> list[int]:
    if not len(prompt):
        raise InputError("the prompt has no tokens; give at least one")
    if len(prompt) > context_length:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, but the context holds {context_length}; "
            "shorten the prompt, or raise max_context if the model allows more"
        )
    try:
        tokens = list(map(index, prompt))
    except TypeError as error:
        raise InputError(f"token ids must be whole numbers: {error}") from None
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise InputError(
                f"the token id {token} is outside the vocabulary of {vocab_size} tokens; "
                "encode the prompt with this model's tokenizer"
            )
    return tokens
