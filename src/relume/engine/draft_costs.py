"""When a drafted token is worth checking: it takes a row of the step, and saves a token's time only if it is right.

Times are rough, and in units of one step for a lone short sequence. They err towards drafting too little.
"""

from relume.backends.caches import KVGroup
from relume.loading.model import LoadedModel
from relume.loading.step_bytes import StepBytes

_DENSE_ROW = 0.25  # what each further row adds to a step, with its logits
_ROUTED_ROW = 0.6  # it mostly needs other experts, which must be read
_STATE_COPY = 0.1  # a drafted token writes its state to a slot of its own
_KV_BYTE = 2.5  # attention's time for a byte of the cache, beside that for a byte of weights
_DRAFTED_ATTENTION = 0.6  # of the attention for the sequence's own token, with which it shares the reading
_MARGIN = 0.1  # chances are estimates
_HOPELESS = 0.85  # if drafts must be surer than this, they gain less than looking for them costs


class DraftCosts:
    def __init__(self, model: LoadedModel, block_size: int, row: float = 0.0, margin: float = _MARGIN) -> None:
        decoder, self._margin = model.decoder, margin
        self._row = row or (_ROUTED_ROW if decoder.routed else _DENSE_ROW)
        attending = [group for group in decoder.cache_groups if isinstance(group, KVGroup)]
        self._drafted_row = self._row + _STATE_COPY * (len(attending) < len(decoder.cache_groups))
        byte_time = _KV_BYTE / model.weight_bytes
        # For each group, how many tokens it sees at most, and the time for each.
        self._attention = [
            (
                group.window or decoder.context_length,
                byte_time * model.backend.block_bytes(group, block_size) / block_size,
            )
            for group in attending
        ]
        self.full_step = 1  # from this many rows on, a step has no time to spare for drafts
        while self.least_chance(self.full_step, 0) < _HOPELESS:
            self.full_step += 1
        self.least_ever = self.least_chance(1, 0)

    def least_chance(self, rows: int, length: int) -> float:
        """From which on a draft pays, for a sequence of this length in a step of so many rows."""
        attention = sum(min(length, reach) * time for reach, time in self._attention)
        products = (1 + self._row * (rows - 1)) / rows  # a token's share of them
        cost, saving = self._drafted_row + _DRAFTED_ATTENTION * attention, products + attention
        return max(cost / saving, self._drafted_row / products) + self._margin  # never less for a longer sequence


class HeadCosts(DraftCosts):
    """A head's chances are measured in every step that it drafts, so they need no margin."""

    def __init__(self, model: LoadedModel, block_size: int, head: StepBytes) -> None:
        step = sum(model.step_bytes)
        routed_share = model.step_bytes.experts / step
        super().__init__(model, block_size, row=_DENSE_ROW * (1 - routed_share) + routed_share, margin=0.0)
        self.head_pass = sum(head) / step  # what one draft takes to make
