"""Checks of constructor arguments, with errors that name the accepted values."""

from collections.abc import Collection
from numbers import Integral, Real


def one_of(name: str, value: object, accepted: Collection[str]) -> None:
    if not isinstance(value, str) or value not in accepted:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, accepted))}, but is {value!r}")


def boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, but is {value!r}")


def integer(name: str, value: object, *, least: int, optional: bool = False) -> None:
    is_valid = not isinstance(value, bool) and isinstance(value, Integral) and int(value) >= least
    if not is_valid and not (optional and value is None):
        raise ValueError(f"{name} must be an integer of at least {least}{_or_none(optional)}, but is {value!r}")


def number(name: str, value: object, *, least: float, optional: bool = False) -> None:
    is_valid = not isinstance(value, bool) and isinstance(value, Real) and float(value) >= least
    if not is_valid and not (optional and value is None):
        raise ValueError(f"{name} must be a number of at least {least:g}{_or_none(optional)}, but is {value!r}")


def _or_none(optional: bool) -> str:
    return " or None" if optional else ""
