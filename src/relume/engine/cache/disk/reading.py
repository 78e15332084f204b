"""Brings a prompt's beginning from the disk into the prefix cache, where the scheduler then finds it."""

from time import perf_counter

from relume.engine.cache.checkpoints import Shelf
from relume.engine.cache.disk.pieces import Piece, Pieces
from relume.engine.cache.pool import BlockPool
from relume.loading.store.prompt_files import PromptFiles


class Reading:
    """It runs between steps, a little at a time, and holds no block while a step runs."""

    def __init__(self, files: PromptFiles, pieces: Pieces, in_memory: int, most: int) -> None:
        """It looks for a beginning of more than `in_memory` blocks, and of at most `most`."""
        self._files, self._pieces, self._in_memory, self._most = files, pieces, in_memory, most
        self._on_disk: dict[Piece, bool] = {}
        self._wanted = self._look_up()
        self._reads_left = 2 * len(self._wanted)  # running requests may push out what was read, but not for ever

    @property
    def is_finished(self) -> bool:
        return not self._wanted

    def advance(self, deadline: float) -> None:
        """Read until `deadline`, but at least one block."""
        held: list[tuple[BlockPool, int]] = []
        try:
            self._read_some(held, deadline)
        finally:
            for pool, block in reversed(held):  # so that a tail is evicted before its head
                pool.drop(block)

    def _read_some(self, held: list[tuple[BlockPool, int]], deadline: float) -> None:
        missing = []
        for piece in self._wanted:
            pool = piece.group.pool
            if piece.group.keeps_all:
                pool.widen(Shelf.LASTING, piece.place + 1)
            if (block := piece.in_memory()) is None:
                missing.append(piece)
            else:
                pool.hold(block)
                held.append((pool, block))
        for number, piece in enumerate(missing):
            pool = piece.group.pool
            if number and perf_counter() > deadline:
                return
            if not (self._reads_left and pool.can_allocate()):
                break
            self._reads_left -= 1
            held.append((pool, block := pool.allocate()))
            if not self._files.read(piece.name, pool.storage.content(block).data):
                self._on_disk[piece] = False
                self._wanted = self._look_up()
                return
            pool.index.add(piece.prefix, piece.content, block)
            pool.shelve(block, Shelf.LASTING)
        self._wanted = []

    def _look_up(self) -> list[Piece]:
        """The pieces of the longest beginning that every group can serve."""
        pieces, reach = self._pieces, self._in_memory
        while reach < self._most and self._has(pieces.in_full_groups(range(reach, reach + 1))):
            reach += 1
        length = reach
        while length > self._in_memory and not (
            self._has(pieces.last_of_checkpoint(length)) and self._has(pieces.of_checkpoint(length))
        ):
            length -= 1
        if checkpoints := pieces.sequence.checkpoints:
            # Where this prompt parts from an earlier one, a third may too. And what is read counts as used.
            checkpoints.add(each * pieces.block_size for each in (reach, length) if each > self._in_memory)
        if length == self._in_memory:
            return []
        return [*pieces.in_full_groups(range(length)), *pieces.of_checkpoint(length)]

    def _has(self, pieces: list[Piece]) -> bool:
        return all(piece.in_memory() is not None or self._is_on_disk(piece) for piece in pieces)

    def _is_on_disk(self, piece: Piece) -> bool:
        if piece not in self._on_disk:
            self._on_disk[piece] = self._files.last_used(piece.name, piece.size) is not None
        return self._on_disk[piece]
