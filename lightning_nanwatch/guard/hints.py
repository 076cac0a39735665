"""Cheap guesses at a culprit's records, and how far they have been right."""

from collections.abc import Collection

from lightning_nanwatch.guard.roster import StepSamples
from lightning_nanwatch.replay import sample_subsets
from lightning_nanwatch.replay.sample_subsets import SamplePosition

PROVEN = 3
"""After a hint has been exactly right so many times running, it is taken as it is, and the retry is the trial."""
_BY_LOSS = -1
_ALL = (*sample_subsets.AXES, _BY_LOSS)


class Hints:
    """For one culprit. A hint is an axis of the result at its line, or the batches whose loss was not finite."""

    def __init__(self) -> None:
        self._trusted: tuple[int, ...] = _ALL
        self._streak = 0
        self._last: dict[int, set[SamplePosition]] = {}

    @property
    def are_proven(self) -> bool:
        return self._streak >= PROVEN

    def suspects(self, roster: StepSamples, bad_losses: Collection[int]) -> list[SamplePosition]:
        """The fewest that any hint gives. It holds collectives."""
        replay = roster.replay
        own: dict[int, set[SamplePosition]] = {hint: set() for hint in self._trusted}
        mine = [spot for spot in roster.spots if spot.rank == replay.rank]
        if _BY_LOSS in own and len(replay.batches) * replay.ranks.size > 1:
            own[_BY_LOSS] = {spot for spot in mine if spot.batch in bad_losses}
        if own.keys() & sample_subsets.AXES and not replay.loop.traits.shards_the_model:
            for at in sorted({spot.batch for spot in mine if spot.position}):
                found = sample_subsets.spot(replay, roster.incident, at) if at in bad_losses or not bad_losses else {}
                for axis in own.keys() & found:
                    own[axis].update(SamplePosition(replay.rank, at, position) for position in found[axis])
        everyone = replay.gather(own)
        self._last = {hint: set().union(*(each[hint] for each in everyone)) for hint in own}
        given = [sorted(spots) for spots in self._last.values() if spots]
        return min(given, key=len) if given else []

    def judge(self, guilty: Collection[SamplePosition]) -> None:
        right = tuple(hint for hint, spots in self._last.items() if spots and spots == set(guilty))
        self._trusted, self._streak, self._last = right or _ALL, self._streak + 1 if right else 0, {}
