"""Runs a step's chunks through the decoder, in replays of bounded size."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, repeat
from typing import TypeAlias, cast, overload

import numpy as np
from numpy.typing import NDArray

from relume.backends.adapters import ADAPTER_SLOTS, AdapterSlots
from relume.backends.backend import Accelerator, Backend, Draw, Drawn, Exact, Inputs, needs_warm_up
from relume.backends.caches import KVGroup, StateGroup
from relume.backends.ops import Batch, Cache, Ops, Rows
from relume.engine.device_steps import PADDED_SIZES, DeviceSteps
from relume.engine.graph_cache import GraphCache
from relume.engine.replay import Chunk, Replay
from relume.engine.warm_up import decoding_passes, prompt_passes
from relume.models.decoder import Decoder
from relume.models.drafting import DraftingDecoder
from relume.sampling.logits import Logits

logger = logging.getLogger("relume")

STEP_TOKENS = 512
# On a CPU. Longer replays are no faster there, and their buffers take more memory.
REPLAY_TOKENS = 256
REPLAY_LOGIT_ROWS = 64

_Pass: TypeAlias = Callable[[Ops, Batch, Sequence[Cache]], Rows]


def _forward(
    model: _Pass, caches: Sequence[Cache], slots: AdapterSlots, present: Sequence[str], ops: Ops, *inputs: Rows
) -> Rows:
    batch = Batch.unflatten(present, inputs)
    return model(ops, batch if batch.strengths is None else batch._replace(adapters=slots), caches)


class GroupStorage:
    """The content of one cache group's blocks."""

    def __init__(self, backend: Backend, cache: Cache) -> None:
        self._backend, self.cache = backend, cache

    def copy(self, source: int, target: int) -> None:
        self._backend.copy_block(self.cache, source, target)

    def content(self, block: int) -> NDArray[np.uint8]:
        return cast(Exact, self._backend).block_content(self.cache, block)

    def give_back(self, blocks: range) -> None:
        self._backend.release_blocks(self.cache, blocks)


class Runner:
    """Owns a decoder's caches. Token and block ids must be in range: the engine checks them on entry."""

    def __init__(
        self, decoder: Decoder, backend: Backend, graphs: GraphCache, blocks: Sequence[int], block_size: int
    ) -> None:
        """`blocks` has a count for each of the decoder's cache groups."""
        self._backend, self._graphs, self.groups = backend, graphs, decoder.cache_groups
        device = backend if isinstance(backend, Accelerator) else None
        sized = list(zip(self.groups, blocks, strict=True))
        caches = [backend.cache(group, count + 1 if device else count, block_size) for group, count in sized]
        self.storages = [GroupStorage(backend, cache) for cache in caches]
        in_full = [count for group, count in sized if isinstance(group, KVGroup) and not group.window]
        self._longest_table = min([-(-decoder.context_length // block_size), *in_full])
        plain = decoder.plain if isinstance(decoder, DraftingDecoder) else decoder
        self._new_steps = device and partial(
            DeviceSteps,
            device,
            graphs,
            groups=sized,
            block_size=block_size,
            longest_table=self._longest_table,
            recurrent=any(isinstance(group, StateGroup) for group in plain.cache_groups),
        )
        limits = (STEP_TOKENS, PADDED_SIZES[-1]) if device else (REPLAY_TOKENS, REPLAY_LOGIT_ROWS)
        self._new_replay = partial(Replay, self.groups, block_size, *limits, decoder.look_up_ngrams)
        self._slots = backend.adapter_slots()
        self.can_draw = device is not None
        self._warm_up_sizes, self._takes_prompts = (sized, block_size, decoder.context_length), True
        self._use(decoder.forward, sees_own_token=True)

    def for_head(self, decoder: DraftingDecoder) -> "Runner":
        """A runner of the decoder's draft head, on the same caches."""
        runner = copy(self)
        runner._use(decoder.draft, sees_own_token=decoder.has_own_keys)
        runner._takes_prompts = False
        return runner

    def warm_up(self, most_tokens: int) -> None:
        """Run each shape of pass, if the device gains by that. They write only to the null blocks."""
        if not needs_warm_up(self._backend):
            return
        logger.info("Warming up %s", self._backend.describe())
        sizes = *self._warm_up_sizes, min(most_tokens, STEP_TOKENS)
        for chunks in chain(prompt_passes(*sizes) if self._takes_prompts else (), decoding_passes(*sizes)):
            list(self.run(chunks, chain([Draw(temperature=1.0, top_p=0.9)], repeat(Draw()))))

    def _use(self, model: _Pass, sees_own_token: bool) -> None:
        self._forward = partial(_forward, model, [storage.cache for storage in self.storages], self._slots)
        self._device = self._new_steps(self._forward) if self._new_steps else None
        self._sees_own_token = sees_own_token

    @overload
    def run(self, chunks: Sequence[Chunk]) -> Iterator[Logits]: ...
    @overload
    def run(self, chunks: Sequence[Chunk], draws: Iterable[Draw | None]) -> Iterator[Logits | Drawn]: ...
    def run(self, chunks: Sequence[Chunk], draws: Iterable[Draw | None] = ()) -> Iterator[Logits | Drawn]:
        """Yield every wanted row of logits, in order, computing them on the way.

        A row may be written to, and is valid until the next is asked for. Only an exhausted
        iterator has computed all chunks. A runner that `can_draw` yields only the token for a row that has a draw.
        """
        replay, pending = self._new_replay(), chain(draws, repeat(None))
        for chunk in chunks:
            done = 0
            while (done := replay.take(chunk, done)) < len(chunk.tokens):
                yield from self._replay(replay, pending)
                replay = self._new_replay()
        if replay.tokens:
            yield from self._replay(replay, pending)

    def _replay(self, replay: Replay, draws: Iterator[Draw | None]) -> Iterable[Logits | Drawn]:
        batch = replay.batch()
        if replay.adapters:
            self._slots.fill([adapter.packed for adapter in replay.adapters])
        if not self._sees_own_token:
            batch = batch._replace(last_visible=batch.cache_indices - 1)
        if self._device:
            return self._device.run(batch, [next(draws) for _ in replay.logit_rows])
        present, rows = batch.present(), replay.most_tokens
        key, forward = (self._forward, present, rows), partial(self._forward, present)
        return self._graphs.run(self._backend, key, forward, batch.flatten(), partial(self._largest, batch, rows))

    def _largest(self, like: Batch, rows: int) -> Inputs:
        """The inputs of the largest batch that has the same fields."""
        empty = partial(np.empty, dtype=np.int32)
        column = empty(rows)
        shapes = [rows * self._longest_table if isinstance(group, KVGroup) else (rows, 2) for group in self.groups]
        largest = Batch(
            tokens=column,
            positions=empty((rows, 3)),
            cache_indices=column,
            last_visible=column,
            logit_rows=empty(REPLAY_LOGIT_ROWS),
            table_starts=column,
            tables=[empty(shape) for shape in shapes],
        )
        if like.pictures is not None:
            pictures = np.empty((rows, like.pictures.shape[1]), np.float32)
            largest = largest._replace(picture_rows=column, pictures=pictures)
        if like.ngrams is not None:
            largest = largest._replace(ngrams=np.empty((rows, like.ngrams.shape[1]), np.float32))
        if like.strengths is not None:
            largest = largest._replace(strengths=np.empty((rows, ADAPTER_SLOTS), np.float32))
        return largest.flatten()
