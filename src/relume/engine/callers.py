"""Who takes part in a step, and with how many of its tokens.

A caller is one call of `generate`, or one HTTP request, with all its prompts and samples. Callers that have started
share each step evenly. New ones start in order of arrival, but a short one does not wait for a long one.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice

from relume.engine.jobs.job import Job

_REVIEWS_A_STEP = 2


@dataclass(slots=True, eq=False)
class Caller:
    key: Hashable
    number: int  # in order of arrival
    jobs: int = 0  # running or waiting
    waiting: OrderedDict[Job, int] = field(default_factory=OrderedDict)  # each with an estimate of its debt
    waiting_debt: int = 0

    @property
    def next_job(self) -> Job:
        return next(iter(self.waiting))


class Callers:
    """No method's cost grows with the number of new callers, but for a search in a sorted list."""

    def __init__(self, estimate_debt: Callable[[Job], int]) -> None:
        self.started: dict[Caller, None] = {}
        self._estimate_debt, self._numbers = estimate_debt, count()
        self._by_key: dict[Hashable, Caller] = {}
        # The new callers: oldest first, shortest first, and by when their debts were last estimated.
        self._new: OrderedDict[Caller, None] = OrderedDict()
        self._by_debt: list[tuple[int, int, Caller]] = []  # debt and number decide the order
        self._to_review: OrderedDict[Caller, None] = OrderedDict()

    def of(self, job: Job) -> Caller:
        return self._by_key[job.caller]

    def add(self, job: Job) -> None:
        if not (caller := self._by_key.get(job.caller)):
            caller = self._by_key[job.caller] = Caller(job.caller, next(self._numbers))
            self._new[caller] = self._to_review[caller] = None
            insort(self._by_debt, (0, caller.number, caller))
        caller.jobs += 1
        self._set_debt(caller, job, self._estimate_debt(job))

    def remove(self, job: Job) -> None:
        caller = self.of(job)
        self.stop_waiting(job)
        caller.jobs -= 1
        if not caller.jobs:
            self.start(caller)
            del self.started[caller], self._by_key[caller.key]

    def start(self, caller: Caller) -> None:
        if caller in self._new:
            del self._new[caller], self._to_review[caller], self._by_debt[self._place_by_debt(caller)]
            self.started[caller] = None

    def stop_waiting(self, job: Job) -> None:
        self._set_debt(caller := self.of(job), job, 0)
        del caller.waiting[job]

    def put_back(self, job: Job) -> None:
        """A preempted job goes before its caller's others."""
        self._set_debt(caller := self.of(job), job, self._estimate_debt(job))
        caller.waiting.move_to_end(job, last=False)

    def waiting_debts(self) -> dict[Caller, int]:
        """Of the started callers that have jobs waiting."""
        return {caller: caller.waiting_debt for caller in self.started if caller.waiting}

    def in_order(self) -> Iterator[Job]:
        """The waiting jobs. Each must stop waiting before the next is asked for."""
        for caller in list(self.started):
            while caller.waiting:
                yield caller.next_job
        while self._new:
            self.start(caller := next(iter(self._new)))
            while caller.waiting:
                yield caller.next_job

    def start_some(self, prompt_debts: dict[Caller, int], budget: int, may_overtake: Callable[[Job], bool]) -> None:
        """`prompt_debts` has the started callers that are not just decoding, and gains those that start now."""
        self._review()
        while self._new and len(self.started) < budget:  # or else a stream would miss its token
            caller = next(iter(self._new))
            if any(other.number < caller.number for other in prompt_debts):
                *_, caller = self._by_debt[0]
                debts, room = list(prompt_debts.values()), budget - len(self.started)
                if not (_is_short(caller.waiting_debt, debts, room) and may_overtake(caller.next_job)):
                    return
            self.start(caller)
            prompt_debts[caller] = caller.waiting_debt

    def _review(self) -> None:
        """A debt shrinks when another request puts the same beginning in the prefix cache."""
        for _ in range(min(_REVIEWS_A_STEP, len(self._to_review))):
            self._to_review.move_to_end(caller := next(iter(self._to_review)))
            self._set_debt(caller, caller.next_job, self._estimate_debt(caller.next_job))

    def _set_debt(self, caller: Caller, job: Job, debt: int) -> None:
        if is_new := caller in self._new:
            del self._by_debt[self._place_by_debt(caller)]
        caller.waiting_debt += debt - caller.waiting.get(job, 0)
        caller.waiting[job] = debt
        if is_new:
            insort(self._by_debt, (caller.waiting_debt, caller.number, caller))

    def _place_by_debt(self, caller: Caller) -> int:
        return bisect_left(self._by_debt, (caller.waiting_debt, caller.number))


def share_evenly(budget: int, demands: Mapping[Caller, int]) -> dict[Caller, int]:
    """What a caller does not need goes to the others. If there are too many, the first get a token each."""
    if len(demands) >= budget:
        return dict.fromkeys(islice(demands, budget), 1)
    shares: dict[Caller, int] = {}
    for caller in sorted(demands, key=demands.__getitem__):
        shares[caller] = min(demands[caller], budget // (len(demands) - len(shares)))
        budget -= shares[caller]
    return shares


def _is_short(debt: int, others: list[int], room: int) -> bool:
    """Either test keeps the prompts under way few. Many at once would all end late."""
    small_ones = sum(other for other in others if other < room)
    return 2 * debt <= min(others) or 2 * (debt + small_ones) <= room
