"""Beam search, with groups that are pushed apart by a diversity penalty."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relume.sampling.answer import Answer
from relume.sampling.logits import Logits, likeliest
from relume.types.errors import ConfigError
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason
from relume.types.statuses import StopCriteria


class _Beam(NamedTuple):
    answer: Answer
    total: float  # the sum of its log-probabilities, with penalties
    parent: int = 0  # its place among the live beams of the step before


@dataclass(slots=True)
class _Group:
    live: Sequence[int]  # places in `BeamSearch._live`, best first
    finished: list[_Beam] = field(default_factory=list)  # best first


class BeamSearch:
    def __init__(self, root: Answer) -> None:
        self._rules, self._config = root.rules, root.rules.config
        self._width = self._config.num_beams // self._config.num_beam_groups
        self._live = [_Beam(root, 0.0)]
        self._groups = [_Group([0]) for _ in range(self._config.num_beam_groups)]

    def advance(self, log_probs: Sequence[Logits]) -> list[tuple[int, int]]:
        """From a row for each live beam, the next live beams as (parent, token). None are left at the end."""
        live: list[_Beam] = []
        chosen = Counter[int]()
        for group in self._groups:
            beams = self._extend(group, log_probs, chosen)
            chosen.update(beam.answer.tokens[-1] for beam in beams)
            for beam in beams:
                if beam.answer.finish_reason:
                    self._keep(group, beam)
            beams = [] if self._is_done(group) else [beam for beam in beams if not beam.answer.finish_reason]
            group.live = range(len(live), len(live) + len(beams))
            live += beams
        if not live and not any(group.finished for group in self._groups):
            raise ConfigError("no beam can go on; loosen the schema or grammar, no_repeat_ngram_size or logit_bias")
        self._live = live
        return [(beam.parent, beam.answer.tokens[-1]) for beam in live]

    def conclude(self, reason: Reason) -> list[GenerationOutput]:
        """The best sequences, best first. Beams that are still live end with `reason` and compete."""
        for beam in self._live:
            beam.answer.finish(reason)
        beams = [beam for group in self._groups for beam in group.finished] + self._live
        outputs = []
        for beam in sorted(beams, key=self._score, reverse=True)[: self._config.num_return_sequences]:
            if output := beam.answer.take():
                output.score = self._score(beam)
                outputs.append(output)
        return outputs

    def _extend(self, group: _Group, log_probs: Sequence[Logits], chosen: Counter[int]) -> list[_Beam]:
        """The group's best continuations that do not stop. Those that do, and rank high enough, are kept."""
        candidates = [
            (self._live[parent].total + value, parent, token, value)
            for parent in group.live
            for token, value in likeliest(self._adjust(parent, log_probs[parent], chosen), 2 * self._width).items()
            if value > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        beams: list[_Beam] = []
        for rank, (total, parent, token, value) in enumerate(candidates[: 2 * self._width]):
            answer, raw = self._live[parent].answer.copy(), log_probs[parent]
            if self._config.logprobs:
                answer.append(token, float(raw[token]), likeliest(raw, self._config.logprobs))
            else:
                answer.append(token, value)
            if answer.finish_reason != Reason.STOP:
                beams.append(_Beam(answer, total, parent))
            elif rank < self._width:
                self._keep(group, _Beam(answer, total))
            if len(beams) == self._width:
                break
        return beams

    def _adjust(self, parent: int, log_probs: Logits, chosen: Counter[int]) -> Logits:
        row, answer, size = log_probs.copy(), self._live[parent].answer, self._config.no_repeat_ngram_size
        for token, count in chosen.items():
            row[token] -= self._config.diversity_penalty * count
        if size <= len(self._rules.prompt) + len(answer.tokens):
            row[_repeating(self._rules.prompt + answer.tokens, size)] = -math.inf
        answer.restrict(row)
        return row

    def _keep(self, group: _Group, beam: _Beam) -> None:
        group.finished = sorted([*group.finished, beam], key=self._score, reverse=True)[: self._width]

    def _is_done(self, group: _Group) -> bool:
        """Judged by the best beam that was live before this step."""
        criteria = self._config.stop_criteria
        if len(group.finished) < self._width:
            return False
        if criteria == StopCriteria.EARLY or not group.live:
            return True
        best = self._live[group.live[0]]
        longest = criteria == StopCriteria.NEVER and self._config.length_penalty > 0
        return self._score(group.finished[-1]) >= self._score(best, self._rules.budget if longest else 0)

    def _score(self, beam: _Beam, length: int = 0) -> float:
        exponent = self._config.length_penalty * math.log(length or len(beam.answer.tokens) or 1)
        return beam.total * math.exp(min(-exponent, 700))  # total / length ** penalty, which could overflow


def _repeating(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram which `tokens` already holds."""
    if size == 1:
        return tokens
    tail = tokens[1 - size :]
    ends = range(size - 1, len(tokens))
    return [tokens[end] for end in ends if tokens[end - 1] == tail[-1] and tokens[end + 1 - size : end] == tail]
