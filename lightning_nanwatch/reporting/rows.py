"""Gather a step's numbers for the loggers that pay for each call, or that make a row of each."""

from collections.abc import Iterator, Mapping

from lightning_nanwatch.reporting.sink import Outlet


class Rows:
    def __init__(self) -> None:
        self._rows: dict[int, tuple[Outlet, int, dict[str, float]]] = {}

    @property
    def waiting(self) -> list[object]:
        """The loggers that have a row which may join the user's."""
        return [outlet.logger for outlet, _, _ in self._rows.values() if outlet.joins_rows]

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def is_of_another_step(self, step: int) -> bool:
        return any(own != step for _, own, _ in self._rows.values())

    def add(self, outlet: Outlet, values: Mapping[str, float], step: int) -> None:
        self._rows.setdefault(id(outlet.logger), (outlet, step, {}))[2].update(values)

    def take(self, logger: object, step: int | None) -> dict[str, float]:
        is_there = id(logger) in self._rows and self._rows[id(logger)][1] == step
        return self._rows.pop(id(logger))[2] if is_there else {}

    def take_all(self) -> Iterator[tuple[Outlet, int, dict[str, float]]]:
        while self._rows:
            yield self._rows.pop(next(iter(self._rows)))
