"""Which running group is preempted when pages or places are short. The running ones are in order of rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from gemma_engine.core.sequence import SequenceGroup

Size = Callable[[SequenceGroup], int]


def in_tokens(group: SequenceGroup) -> int:
    return sum(len(sequence.tokens) for sequence in group.sequences)


def in_places(group: SequenceGroup) -> int:
    return 1


def first_to_go(running: Sequence[SequenceGroup]) -> SequenceGroup:
    """When one of them needs another page: in the lowest tier, the last of the owner who holds most."""
    tier = [group for group in running if group.flex == running[-1].flex]
    held = _held(tier, in_tokens)
    return max(reversed(tier), key=lambda group: held[group.owner])


def makes_way_for(
    newcomer: SequenceGroup, running: Sequence[SequenceGroup], size: Size
) -> SequenceGroup | None:
    """Flex work makes way for any other. Within a tier, an owner who holds more than its share does.

    Two owners must not preempt each other by turns. So each keeps its last group, and a newcomer whose owner
    has one running takes the place of another only if the loser still holds more.
    """
    if running and running[-1].flex and not newcomer.flex:
        return first_to_go(running)
    tier = [group for group in running if group.flex == newcomer.flex]
    held = _held(tier, size)
    others = (group for group in reversed(tier) if group.owner != newcomer.owner)
    victims = (group for group in others if size(group) < held[group.owner])
    victim = max(victims, key=lambda group: held[group.owner], default=None)
    if victim is None or newcomer.owner not in held:
        return victim
    is_still_ahead = held[victim.owner] - size(victim) >= held[newcomer.owner] + size(newcomer)
    return victim if is_still_ahead else None


def _held(groups: Iterable[SequenceGroup], size: Size) -> Counter[str]:
    held: Counter[str] = Counter()
    for group in groups:
        held[group.owner] += size(group)
    return held
