"""Which tokens run next.

At each step, a sequence gets the next of its tokens that have not been computed, until the step's budget is
spent. That one rule covers reading a prompt in chunks, decoding, prefix hits, recomputing after a preemption
and checking drafts. What is left to decide is the order. A group that is decoding is called a stream, and any
other a prompt.
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from operator import attrgetter

from gemma_engine.cache.manager import Admission, CacheManager
from gemma_engine.core.budget import Budget, Pacer
from gemma_engine.core.giving_way import first_to_go, in_places, in_tokens, makes_way_for
from gemma_engine.core.sequence import Sequence, SequenceGroup
from gemma_engine.core.turns import Turns
from gemma_engine.types import SequenceId, StepPlan

LONG_STEPS = 4  # a prompt of more steps than this is long
LONG_PROMPT_SHARE = 1 / 2  # of what is left of a step, while a short prompt waits behind it
FLEX_STREAMS_SHARE = 1 / 4  # likewise, while an ordinary prompt wants the rest
OTHERS_STREAMS_SHARE = 3 / 4  # of a step, while an owner with no stream has a prompt to be read

Drafts = Mapping[SequenceId, list[int]]

_rank = attrgetter("rank")


@dataclass
class _Step:
    """A step while it is being planned."""

    budget: Budget
    drafts: Drafts = field(default_factory=dict)
    tokens: dict[Sequence, tuple[int, ...]] = field(default_factory=dict)  # that each is to compute
    is_closed: bool = False  # to waiting groups


class Scheduler:
    def __init__(
        self, cache: CacheManager, max_batch: int, step_tokens: int, pacer: Pacer | None = None
    ) -> None:
        self.waiting: list[SequenceGroup] = []  # both by rank, then oldest first
        self.running: list[SequenceGroup] = []
        self.preemptions = 0
        self._cache = cache
        self._max_batch = max_batch
        self._step_tokens = step_tokens
        self._pacer = pacer
        self._groups: dict[str, SequenceGroup] = {}
        self._unbegun: set[Sequence] = set()  # admitted behind another of their group, and not yet computed
        self._last_served: dict[SequenceGroup, int] = {}  # by the number of the step
        self._turns = Turns()  # by the work of their prompts
        self._num_steps = 0
        self._step = _Step(Budget(step_tokens))

    @property
    def work_planned(self) -> float:
        """In the latest step, as the pacer counts it."""
        return self._step.budget.spent

    def add(self, group: SequenceGroup) -> None:
        self._groups[group.id] = group
        self._last_served[group] = self._num_steps
        bisect.insort_right(self.waiting, group, key=_rank)

    def remove(self, id: str) -> SequenceGroup:
        group = self._groups.pop(id)
        del self._last_served[group]
        queue = self.running if group in self.running else self.waiting
        queue.remove(group)
        self._release(group)
        return group

    def schedule(self, drafts: Mapping[SequenceId, list[int]] = {}) -> StepPlan:
        """`drafts` are guesses at the next tokens of streams, for this step to check."""
        self._num_steps += 1
        self._cache.collect_loads()
        self._step = _Step(Budget(self._step_tokens, self._pacer), drafts)
        streams = self._streams_in_turn()
        self._serve_ordinary_streams(streams)
        self._serve_flex_streams(streams)
        self._serve_prompts(set(streams))
        return tuple(
            sequence.chunk(tokens, self._cache.page_tables(sequence))
            for sequence, tokens in self._step.tokens.items()
        )

    def update(self, plan: StepPlan, new_tokens: Mapping[str, list[int]]) -> None:
        """Call once the latest step has run, with the tokens that it gave each group."""
        for id, tokens in new_tokens.items():
            for sequence in self._groups[id].sequences:
                sequence.tokens.extend(tokens)
        for sequence, chunk in zip(self._step.tokens, plan, strict=True):
            # The newest token has not been computed: if the chunk went that far, it was with a wrong draft.
            has_newest = bool(new_tokens.get(chunk.sequence.request))
            valid = len(sequence.tokens) - 1 if has_newest else len(sequence.tokens)
            self._cache.advance(sequence, min(chunk.end, valid))
            sequence.output_from = max(sequence.output_from, sequence.computed)

    def _streams_in_turn(self) -> list[SequenceGroup]:
        """Streams nearly always fit in one step, because a prompt is read only in a step with room to spare.

        If they do not, those that were left out of the last step go first. Otherwise the cheapest do, since
        the last one may overspend.
        """
        streams = [group for group in self.running if group.is_decoding]
        return sorted(streams, key=lambda group: (self._last_served[group], group.cost))

    def _serve_ordinary_streams(self, streams: list[SequenceGroup]) -> None:
        """They will wait for the rest of the step, so that is then cut down to their pace."""
        ordinary = [group for group in streams if not group.flex]
        owners = {group.owner for group in chain(self.running, self.waiting) if not group.flex}
        is_contested = owners != {group.owner for group in ordinary}
        with self._step.budget.share(OTHERS_STREAMS_SHARE if is_contested else 1):
            for group in ordinary:
                self._serve(group)
        if self._step.tokens:
            self._step.budget.keep_pace()

    def _serve_flex_streams(self, streams: list[SequenceGroup]) -> None:
        flex_streams = [group for group in streams if group.flex]
        if not flex_streams:
            return
        ordinary = (group for group in chain(self.running, self.waiting) if not group.flex)
        is_contested = any(group not in streams for group in ordinary)
        with self._step.budget.share(FLEX_STREAMS_SHARE if is_contested else 1):
            for group in flex_streams:
                self._serve(group)

    def _serve_prompts(self, streams: set[SequenceGroup]) -> None:
        """Tier by tier, the owner who has had least goes first, and takes all that it can use."""
        prompts = [group for group in chain(self.running, self.waiting) if group not in streams]
        lanes: dict[tuple[bool, str], list[SequenceGroup]] = {}
        for group in sorted(prompts, key=_rank):
            lanes.setdefault((group.flex, group.owner), []).append(group)
        has_room = True  # for all the ordinary ones so far
        for flex, owner in sorted(lanes, key=lambda lane: (lane[0], self._turns.had(lane[1]))):
            if flex and not has_room:
                self._step.is_closed = True
            before = self._step.budget.spent
            has_room &= self._serve_lane(lanes[flex, owner]) or flex
            if work := self._step.budget.spent - before:
                self._turns.charge(owner, work)

    def _serve_lane(self, prompts: list[SequenceGroup]) -> bool:
        """One owner's, of one tier, admitting those that wait. Gives whether there was room for them."""
        step = self._step
        has_room = True
        for index, group in enumerate(prompts):
            if not step.budget:
                break
            # None of them overtakes one that lacks room, or a long prompt might never find any.
            if group not in self.running and has_room and not (step.is_closed or self._awaits_prefix(group)):
                has_room = self._admit(group) is not Admission.NO_ROOM
            if group in self.running:
                is_in_the_way = self._holds_others_up(group, prompts[index + 1 :])
                with step.budget.share(LONG_PROMPT_SHARE if is_in_the_way else 1):
                    self._serve(group)
        # Nor does anyone else's, if this owner has nothing running that could end and make that room.
        if not has_room and all(group.owner != prompts[0].owner for group in self.running):
            step.is_closed = True
        return has_room

    def _serve(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            if not self._step.budget or group not in self.running:
                return
            if sequence in self._unbegun:
                self._cache.catch_up(sequence)  # which spares it the prefix that it shares with its group
            if tokens := self._reserve_next(group, sequence):
                self._step.tokens[sequence] = tokens
                self._step.budget.spend(sequence, sequence.computed + len(tokens))
                self._unbegun.discard(sequence)
                self._last_served[group] = self._num_steps

    def _reserve_next(self, group: SequenceGroup, sequence: Sequence) -> tuple[int, ...]:
        """The tokens that it can compute in this step. Gives none if, for lack of pages, it was preempted."""
        start = sequence.computed
        reach = self._step.budget.reach(sequence)
        known = tuple(sequence.tokens[start : min(reach, sequence.frontier)])
        if not known:
            return ()
        # Drafts are not worth anyone's pages, so they never preempt.
        drafted = (*known, *self._step.drafts.get(sequence.id, ()))[: reach - start]
        if self._cache.reserve(sequence, start + len(drafted)):
            return drafted
        while not self._cache.reserve(sequence, start + len(known)):
            victim = first_to_go(self.running)
            self._preempt(victim)
            if victim is group:
                return ()
        return known

    def _admit(self, group: SequenceGroup) -> Admission:
        while True:
            has_place = len(self.running) < self._max_batch
            admission = self._cache.admit(group.sequences) if has_place else Admission.NO_ROOM
            if admission is Admission.STARTED:
                self.waiting.remove(group)
                bisect.insort_right(self.running, group, key=_rank)
                self._unbegun.update(group.sequences[1:])
            if admission is not Admission.NO_ROOM:
                return admission
            victim = makes_way_for(group, self.running, in_tokens if has_place else in_places)
            if victim is None:
                return admission
            self._preempt(victim)

    def _awaits_prefix(self, group: SequenceGroup) -> bool:
        """Prompts that arrive together compute their common prefix once. An ordinary one awaits no flex."""
        leading = (other for other in self.running if group.flex or not other.flex)
        leaders = [sequence for other in leading for sequence in other.sequences]
        return any(self._cache.awaits(sequence, leaders) for sequence in group.sequences)

    def _holds_others_up(self, ours: SequenceGroup, behind: list[SequenceGroup]) -> bool:
        """Whether that prompt is long, and a short one is behind it."""
        if not self._is_long(ours.cost):
            return False
        running = (group.cost for group in behind if group in self.running)
        waiting = (group for group in behind if group not in self.running)
        ready = filterfalse(self._awaits_prefix, waiting)
        return not all(map(self._is_long, chain(running, map(self._uncached_cost, ready))))

    def _uncached_cost(self, waiting: SequenceGroup) -> int:
        return sum(each.cost(len(each.tokens), self._cache.expected_hit(each)) for each in waiting.sequences)

    def _is_long(self, cost: int) -> bool:
        return cost > LONG_STEPS * self._step_tokens

    def _preempt(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        for sequence in group.sequences:
            self._step.tokens.pop(sequence, None)
        self._release(group)
        bisect.insort_left(self.waiting, group, key=_rank)
        self._step.is_closed = True  # pages are short, so a newcomer would only be preempted too
        self.preemptions += 1

    def _release(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self._cache.release(sequence)
            self._unbegun.discard(sequence)
