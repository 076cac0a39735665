"""Lose only the bad records, and not their steps."""

import functools
from collections.abc import Mapping
from typing import Any

from lightning_nanwatch.base import arguments
from lightning_nanwatch.base.text import is_absolute_path
from lightning_nanwatch.callbacks.base import StatefulCallback
from lightning_nanwatch.data.sample_id import rank_of
from lightning_nanwatch.guard.account import Account
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.remedies.filter import Filtered, LeaveOut, RecentShare
from lightning_nanwatch.remedies.screen import Screen
from lightning_nanwatch.remedies.skip import Skip, Skips


class SampleFilter(StatefulCallback):
    """When a culprit recurs and the step is finite without some records, take the step without them.

    Known records are then left out before their step. In a fit's validation, bad records are left out at once.

    Args:
        max_share: Give up when more than this share of the recent records is guilty.
        id_key: The field of the batch that identifies a record: a key, an attribute, or a position in a tuple. By
            default a record is known by its index in the dataset, which an iterable dataset does not have.

    Attributes:
        filtered_records: How often a record has been left out of a training step, resumed runs included.
    """

    _KEPT_IN_STATE = ("_filtered",)

    def __init__(self, max_share: float = 0.25, id_key: str | int | None = None) -> None:
        arguments.number("max_share", max_share, least=0)
        if max_share > 1:
            raise ValueError(f"max_share must be between 0 and 1, such as 0.25 for a quarter, but is {max_share!r}")
        if isinstance(id_key, bool) or not isinstance(id_key, str | int | None):
            raise ValueError(f"id_key must be the name or position of a field of the batch, or None, but is {id_key!r}")
        self.max_share, self.id_key = max_share, id_key
        self._forget()

    @property
    def records(self) -> list[int | str]:
        """The training records that were bad when they were last seen, sorted. Their fault is their own."""
        return sorted({record.value for record in self._filtered.guilty.records}, key=rank_of)

    @property
    def filtered_records(self) -> int:
        return self._filtered.count

    def _why_not(self, session: Setup) -> str | None:
        traits = session.loop.traits
        if traits.keeps_update:
            return f"{traits.name} keeps its update to itself, so no step can be taken again. Skipping still works"
        return None

    def _begin_anew(self) -> None:
        self._forget()

    def _bring(self, session: Setup) -> None:
        session.rescues = True
        self._filtered.is_screening = False
        session.id_key = self.id_key

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        filtered, recent, reporter = self._filtered, RecentShare(self.max_share), guard.reporter
        guard.search.guilty["train"] = filtered.guilty
        guard.crew.add(LeaveOut(guard.loop, reporter, filtered, recent, fits=stage == "fit"))
        guard.crew.add(Screen(guard.loop, reporter, filtered, recent, guard.announcer.screened))
        if asked_for:  # whoever has taken StepSkipper out of NanWatch wants no skips
            guard.crew.add(Skip(Skips(), stands_in=lambda: True))
        reporter.counters.append(lambda: {"nanwatch/filtered_records": filtered.count})
        if stage == "fit":
            reporter.totals.append(
                functools.partial(self._totals, guard.account, recent, filtered.count, guard.loop.ranks.size)
            )

    def _totals(self, account: Account, recent: RecentShare, at_the_start: int, ranks: int) -> str | None:
        account.records, account.records_lost = recent.total * ranks, self.filtered_records - at_the_start
        if not account.records_lost:
            return None
        known = len(self._filtered.guilty.records)
        return f"records were left out of training {self.filtered_records} times; {known} are known to be bad"

    def _forget(self) -> None:
        self._filtered = Filtered()

    def _has_acted(self) -> bool:
        return self._filtered.is_active or bool(self._filtered.guilty.records)

    def _state(self) -> dict[str, Any]:
        filtered = self._filtered
        return {
            "records": filtered.guilty.records.state_dict(without=is_absolute_path),
            "id_key": self.id_key,
            "dataset_sizes": filtered.guilty.dataset_sizes,
            "is_active": filtered.is_active,
            "filtered_records": filtered.count,
            "sizes_may_differ": filtered.guilty.sizes_may_differ,
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        filtered = self._filtered
        if state["id_key"] == self.id_key:  # else the same numbers would mean other records
            filtered.guilty.records.load_state_dict(state["records"])
            filtered.guilty.dataset_sizes = list(state["dataset_sizes"])
        filtered.is_active, filtered.count = state["is_active"], state["filtered_records"]
        filtered.guilty.sizes_may_differ = state["sizes_may_differ"]
