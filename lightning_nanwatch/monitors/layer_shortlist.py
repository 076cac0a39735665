"""Which layers get a curve of their own."""

import difflib
import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Literal

_WORST_EACH_TIME = 3

PerLayer = Literal["all", "tensorboard"]


def patterns(argument: str, value: object) -> tuple[str, ...] | None:
    """``include`` or ``exclude`` as a tuple. A single pattern may stand alone."""
    given = (value,) if isinstance(value, str) else value
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(pattern, str) for pattern in given):
        raise ValueError(f"{argument} must be a glob pattern, a list of them or None, but is {value!r}")
    return tuple(given)


def select(names: Sequence[str], include: Sequence[str] | None, exclude: Sequence[str] | None, owner: str) -> list[str]:
    """The names that the patterns let through. A pattern that matches a module also takes all inside it.

    >>> select(["a.x", "a.y", "b.x"], ["a"], ["*.y"], "Logger")
    ['a.x']
    """
    ancestors_of = {name: _ancestors(name) for name in names}
    known = list(dict.fromkeys(path for ancestors in ancestors_of.values() for path in ancestors))

    def matching(argument: str, given: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for pattern in given:
            matched = {path for path in known if path == pattern or fnmatch.fnmatchcase(path, pattern)}
            hits = {name for name in names if not matched.isdisjoint(ancestors_of[name])}
            if not hits:
                near = difflib.get_close_matches(pattern.replace("*", ""), known, cutoff=0)
                raise ValueError(
                    f"{owner}'s {argument} pattern {pattern!r} matches nothing in this model. "
                    f"The nearest names are {', '.join(map(repr, near))}."
                )
            found |= hits
        return found

    kept = (set(names) if include is None else matching("include", include)) - matching("exclude", exclude or ())
    return [name for name in names if name in kept]


class Shortlist:
    """At most about ``limit`` names over the whole run: some spread over the model, and the worst as they turn up."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._chosen: set[str] = set()

    def choose(self, badness: Mapping[str, float]) -> list[str]:
        """``badness`` is in model order, and in bits: one more is twice as bad."""
        if self._limit is None or len(self._chosen | badness.keys()) <= self._limit:
            self._chosen |= badness.keys()
            return list(badness)
        worst = sorted(badness, key=badness.__getitem__, reverse=True)
        if not self._chosen:
            third = max(self._limit // 3, 1)
            self._chosen = {*worst[:third], *list(badness)[:: math.ceil(len(badness) / third)][: self._limit - third]}
        for name in worst[:_WORST_EACH_TIME]:
            # Once the list is full, noise must not lengthen it: a newcomer has to be clearly the worst.
            listed = max((badness[other] for other in self._chosen if other in badness), default=-math.inf)
            if len(self._chosen) < self._limit or badness[name] > listed + 0.5:
                self._chosen.add(name)
        return [name for name in badness if name in self._chosen]


def bits(value: float) -> float:
    """A positive number as badness. NaN is the worst."""
    if math.isnan(value):
        return math.inf
    return math.log2(value) if value > 0 else -math.inf


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]
