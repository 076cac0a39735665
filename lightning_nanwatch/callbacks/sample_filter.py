"""Lose only the bad samples, and not their steps."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lightning_nanwatch.base import arguments
from lightning_nanwatch.base.text import is_absolute_path
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.data.sample_id import sort_key
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.remedies.bad_samples.policy import FilterSamples, FilterState, RecentShare
from lightning_nanwatch.remedies.bad_samples.prefilter import Prefilter
from lightning_nanwatch.remedies.redraw import DrawAgain
from lightning_nanwatch.remedies.skip.policy import ImplicitSkip
from lightning_nanwatch.replay.loop import Loop


class SampleFilter(NanWatchCallback):
    """Leave out the samples that keep making steps fail, and train on the rest of their batch.

    In validation during a fit, bad samples are left out at once. The dataset and the dataloader are not changed.

    Args:
        max_share: Give up when more than this share of the recent samples is bad.
        id_key: The field of the batch that has each sample's id, for reports: a key, an attribute, or a position in a
            tuple. By default the id is the index in the dataset, which an iterable dataset does not have.

    Attributes:
        filtered_records: How often a sample has been left out of a training step, resumed runs included.
    """

    _KEPT_IN_STATE = ("_filter",)

    def __init__(self, max_share: float = 0.25, id_key: str | int | None = None) -> None:
        arguments.number("max_share", max_share, least=0)
        if max_share > 1:
            raise ValueError(f"max_share must be between 0 and 1, such as 0.25 for a quarter, but is {max_share!r}")
        if isinstance(id_key, bool) or not isinstance(id_key, str | int | None):
            raise ValueError(f"id_key must be the name or position of a field of the batch, or None, but is {id_key!r}")
        self.max_share, self.id_key = max_share, id_key
        self._reset()

    @property
    def records(self) -> list[int | str]:
        """The ids of the training samples that were bad when they were last seen, sorted."""
        return sorted({sample_id.value for sample_id in self._filter.known.ids}, key=sort_key)

    @property
    def filtered_records(self) -> int:
        return self._filter.count

    def _why_not(self, loop: Loop) -> str | None:
        traits = loop.traits
        if not traits.can_retry:
            return f"{traits.name} keeps its update to itself, so no step can be taken again. Skipping still works"
        return None

    def _begin_training(self, *, is_reused: bool) -> None:
        self._reset()

    def _options(self) -> dict[str, Any]:
        return {"rescues": True, "id_key": self.id_key, "known_bad_samples": self._filter.known}

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        parts = guard.loop, guard.reporter, self._filter, RecentShare(self.max_share)
        yield DrawAgain(stage == "fit")
        yield FilterSamples(*parts, stage == "fit")
        yield Prefilter(*parts, guard.incidents.filtered, partial(guard.hooks.call, "left_out"))
        if asked_for:  # whoever has taken StepSkipper out of NanWatch wants no skips
            yield ImplicitSkip()

    def _reset(self) -> None:
        self._filter = FilterState()

    def _has_acted(self) -> bool:
        return self._filter.is_active or bool(self._filter.known.ids)

    def _state(self) -> dict[str, Any]:
        known = self._filter.known
        return {
            "records": known.ids.state_dict(without=is_absolute_path),
            "id_key": self.id_key,
            "dataset_sizes": known.dataset_sizes,
            "is_active": self._filter.is_active,
            "filtered_records": self._filter.count,
            "sizes_may_differ": known.sizes_may_differ,
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        known = self._filter.known
        if state["id_key"] == self.id_key:  # else the same numbers would mean other samples
            known.ids.load_state_dict(state["records"])
            known.dataset_sizes = list(state["dataset_sizes"])
        self._filter.is_active, self._filter.count = state["is_active"], state["filtered_records"]
        known.sizes_may_differ = state["sizes_may_differ"]
