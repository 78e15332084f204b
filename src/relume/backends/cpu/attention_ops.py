"""The CPU's ops on the KV cache."""

from collections.abc import Sequence

import numpy as np

from relume.backends.caches import KVGroup
from relume.backends.cpu.calls import NO_ROWS, KernelCalls, require
from relume.backends.cpu.operands import CpuRows, CpuVector
from relume.backends.cpu.storage import CpuKVCache, kv_layer_bytes, sheet_kind
from relume.backends.ops import BIAS_MARGIN, Attention, Batch, LayerCache, Selection

Arguments = Sequence[int | CpuRows]
_DENSE = (*NO_ROWS, 1)


class AttentionOps(KernelCalls):
    def store_kv(self, k: CpuRows, v: CpuRows, batch: Batch, cache: LayerCache) -> None:
        group = cache.storage.group
        same_rows = self._same_rows(k, batch.cache_indices, batch.table_starts)
        require(same_rows and self._alike(k, v) and k.width == group.kv_heads * group.head_size, "store_kv")
        self._call(f"store_kv {sheet_kind(group)}", *self._pages(batch, cache), k, v, batch.cache_indices)

    def attend(
        self,
        q: CpuRows,
        attention: Attention,
        batch: Batch,
        cache: LayerCache,
        sinks: CpuVector | None = None,
        selection: Selection | None = None,
    ) -> CpuRows:
        group = cache.storage.group
        heads_fit = attention.head_size == group.head_size and q.width % (group.kv_heads * group.head_size) == 0
        within_reach = not group.window or 0 < attention.window <= group.window
        same_rows = self._same_rows(q, batch.cache_indices, batch.last_visible, batch.table_starts)
        require(heads_fit and within_reach and same_rows and group.value_size <= group.head_size, "attention")
        wanted = batch.logit_rows.words if attention.logit_rows_only else NO_ROWS
        # A choice covers no later token.
        last_visible = batch.cache_indices if selection else batch.last_visible
        rows = batch.cache_indices, self._recording.zeros, last_visible, *wanted
        chosen = (self._choose(selection, batch, cache), selection.group_size) if selection else _DENSE
        return self._attend(q, attention, group, self._pages(batch, cache), rows, sinks, chosen)

    def full_attention(
        self,
        q: CpuRows,
        k: CpuRows,
        v: CpuRows,
        attention: Attention,
        first: CpuRows,
        last: CpuRows,
        bias: CpuVector | None = None,
    ) -> CpuRows:
        """The rows lie in a cache of one block. A span gets the same bits wherever it lies among them."""
        rows, size, zeros = q.count.capacity, attention.head_size, self._recording.zeros
        heads_fit = k.width % size == 0 and q.width % k.width == 0
        require(heads_fit and self._alike(k, v) and self._same_rows(q, k, first, last), "attention")
        group = KVGroup(1, k.width // size, size)
        block = self._recording.allocate(kv_layer_bytes(group, rows))
        pages = (block.address, 0, rows, group.kv_heads, size, size, zeros, zeros)
        indices = self._recording.constant(np.arange(rows, dtype=np.int32))
        self._call("store_kv f16", *pages, k, v, indices)
        return self._attend(q, attention, group, pages, (indices, first, last, *NO_ROWS), bias=bias)

    def store_notes(self, notes: CpuRows, batch: Batch, cache: LayerCache, every: int = 1) -> None:
        fits = notes.width <= cache.storage.group.note_size and self._same_rows(notes, batch.cache_indices)
        require(fits and every > 0, "store_notes")
        self._call("store_notes", *self._notes(batch, cache), notes, batch.cache_indices, every)

    def read_notes(self, batch: Batch, cache: LayerCache, back: int) -> CpuRows:
        require(back >= 0, "read_notes")
        out = self._recording.rows(batch.cache_indices.count, cache.storage.group.note_size)
        self._call("read_notes", *self._notes(batch, cache), out, batch.cache_indices, back)
        return out

    def _choose(self, selection: Selection, batch: Batch, cache: LayerCache) -> CpuRows:
        """A bit for each group of tokens."""
        queries, size, group_size, count, context_length = selection
        heads_fit = 0 < size <= cache.storage.group.note_size and queries.width % size == 0
        require(heads_fit and min(group_size, count) > 0 and self._same_rows(queries, batch.cache_indices), "selection")
        bits = self._recording.rows(queries.count, context_length // group_size // 32 + 1)
        notes = self._notes(batch, cache)
        self._call("choose_groups", *notes, bits, queries, batch.cache_indices, size, group_size, count)
        return bits

    def _attend(
        self,
        q: CpuRows,
        attention: Attention,
        group: KVGroup,
        pages: Arguments,
        rows: Arguments,
        sinks: CpuVector | None = None,
        chosen: Arguments = _DENSE,
        bias: CpuVector | None = None,
    ) -> CpuRows:
        """`rows` are each one's cache index, the first and the last index that it sees, and those that are wanted."""
        require(0 <= attention.window < 2**31, "attention")
        heads = q.width // group.head_size
        out = self._recording.rows(q.count, heads * group.value_size)
        settings = attention.window, float(attention.scale), float(attention.softcap)
        reach = 0 if bias is None else len(bias) // (2 * heads)
        require(bias is None or reach >= BIAS_MARGIN, "attention")
        biases = self._address(bias, 2 * reach * heads, "attention"), reach
        sinks_at = self._address(sinks, heads, "attention")
        self._call(f"attention {sheet_kind(group)}", *pages, out, q, *rows, *settings, sinks_at, *chosen, *biases)
        return out

    def _pages(self, batch: Batch, cache: LayerCache) -> Arguments:
        return *self._storage(cache).layer_words(cache.layer), batch.table_starts, cache.table

    def _notes(self, batch: Batch, cache: LayerCache) -> Arguments:
        require(not cache.storage.group.window and self._same_rows(batch.cache_indices, batch.table_starts), "notes")
        return *self._storage(cache).note_words(cache.layer), batch.table_starts, cache.table

    def _storage(self, cache: LayerCache) -> CpuKVCache:
        storage: CpuKVCache = cache.storage
        require(0 <= cache.layer < storage.group.layers, "attention")
        self._recording.keep(storage)
        return storage
