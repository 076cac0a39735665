"""What the graph says beyond the culprit: the way to the symptom, and where the magnitudes first grew."""

import itertools

from lightning_nanwatch.diagnosis.graph import Origin, Value
from lightning_nanwatch.numerics.spans import number

_LONGEST_PATH = 7
_JUMP = 30.0
_COPIES = ("clone", "contiguous", "reshape", "flatten")


def carriers(origin: Origin, symptom: Value) -> list[Value]:
    """The values that held the origin's elements, from its birth to the symptom."""
    found = [symptom]
    while found[-1] is not origin.value:
        makers = [operand.maker for operand in found[-1].operands if operand.span.worst]
        carrying = [maker for maker in makers if origin.number in maker.origins] or makers
        found.append(carrying[0] if carrying else origin.value)
    return found[::-1]


def path(values: list[Value]) -> tuple[str, ...]:
    """A short account of ``values``: both ends, and the places where an infinity became NaN."""
    values = [values[0], *(value for value in values[1:] if _label(value) not in _COPIES)]
    steps = [(label, list(group)[-1].span.worst) for label, group in itertools.groupby(values, _label)]
    turns = [index for index in range(1, len(steps)) if steps[index][1] != steps[index - 1][1]]
    keep = range(len(steps)) if len(steps) <= _LONGEST_PATH else {0, 1, *turns[:3], len(steps) - 1}
    words: list[str] = []
    for index, (label, worst) in enumerate(steps):
        if index in keep:
            words.append(f"{label} ({worst})" if worst and (index == 0 or index in turns) else label)
        elif words[-1] != "...":
            words.append("...")
    return tuple(words)


def first_jump(culprit: Value) -> str | None:
    """Where the large values that reached the culprit came from, if not from the culprit itself."""
    value = max((operand.maker for operand in culprit.operands), key=lambda maker: maker.span.peak, default=None)
    if value is None or value.span.peak < _JUMP**2 / 10:
        return None
    floor, jump = value.span.peak / _JUMP, None
    while value.span.peak >= floor:
        if value.name is not None:
            large = value.span.peak > _JUMP**2
            return f"{value.name} already reaches {number(value.span.peak)}" if large else jump
        largest = max(value.operands, key=lambda operand: operand.span.peak, default=None)
        if largest is None:
            break
        if value.span.peak > _JUMP * largest.span.peak:
            before, after = number(largest.span.peak), number(value.span.peak)
            jump = f"the magnitude first jumped in {value.site}, from {before} to {after}"
        value = largest.maker
    return jump


def fields(value: Value) -> list[str]:
    """The tensors of the batch that a value descends from, nearest first."""
    found, seen = [value], {value}
    for each in found:
        fresh = dict.fromkeys(operand.maker for operand in each.operands if operand.maker not in seen)
        seen.update(fresh)
        found.extend(fresh)
    return list(dict.fromkeys(each.name for each in found if each.phase == "input" and each.name))


def _label(value: Value) -> str:
    if value.name is not None or value.site is None:
        return value.name or "unknown"
    return value.site.op + (" backward" if value.phase == "backward" else "")
