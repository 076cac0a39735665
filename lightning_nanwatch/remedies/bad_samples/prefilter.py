"""Leave known bad samples, and those that hold what is known to do harm, out of a batch before its step."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_nanwatch.data.bad_samples import BadSample
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.data.sample_id import SampleId
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.remedies.bad_samples.policy import SAME_ROWS, FilterState, RecentShare
from lightning_nanwatch.replay import sample_subsets
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchCopy, BatchPosition, MicroBatch, RecordedBatch

SHARING_INTERVAL = 20
"""Every so many steps, and before a checkpoint, the ranks tell each other what they have left out."""


@dataclass
class _News:
    """What one rank has to tell the others."""

    count: int = 0
    named: list[tuple[Hashable, BadSample]] = field(default_factory=list)
    """Each with the key of its incident, or ``None`` for a NaN in its field."""
    lasting: list[SampleId] = field(default_factory=list)
    mended: list[SampleId] = field(default_factory=list)


@dataclass(eq=False)
class Prefilter(Plugin):
    """Whatever it is unsure of stays in the batch. The step then fails, and a replay decides."""

    loop: Loop
    reporter: Reporter
    state: FilterState
    recent: RecentShare
    announce: Callable[[Sequence[tuple[Hashable, BadSample]]], None]
    on_left_out: Callable[[MicroBatch, Collection[int]], object]

    def __post_init__(self) -> None:
        self._spare: BatchCopy | None = None
        self._has_a_real_batch = False
        self._news = _News()
        self._refresh()

    def filter_batch(self, micro_batch: MicroBatch, position: BatchPosition) -> MicroBatch:
        samples: BatchSamples | None = micro_batch.samples
        if samples is None or not (size := samples.size):
            return micro_batch
        self.recent.saw(size)
        known, batch = self.state.known, micro_batch.batch
        if not self.state.is_active and not known.ids:
            return micro_batch
        self._forget_another_dataset(samples)
        harmful = self._harmful(samples, batch) if self._is_on else {}
        still_bad = known.still_bad(samples, batch, harmful)
        self._forget(samples, [row for row, is_bad in still_bad.items() if not is_bad])
        if not self._is_on:
            return micro_batch
        gone = harmful.keys() | {row for row, is_bad in still_bad.items() if is_bad}
        filtered = self._without(position, batch, samples, gone) if gone else None
        self._has_a_real_batch |= filtered is None or not filtered.is_placeholder
        if filtered is None:
            return micro_batch
        self.on_left_out(micro_batch, gone)
        self.recent.lost(len(gone))
        self.recent.lost_rows(samples, gone)
        self._news.count += len(gone)
        if new := samples.named(batch, harmful.keys() - still_bad.keys()):
            lasting = samples.reproducible(batch, new)
            for row, sample_id in new.items():
                key, name, columns = harmful[row]
                if row in lasting or key is not None:  # else its NaN came of a random draw
                    self._news.named.append((key, BadSample(sample_id, "train", name, position.step, name, columns)))
            self._news.lasting += [new[row] for row in lasting]
        return filtered

    def idle_for(self, step: int) -> float:
        return 0 if self.state.is_active else math.inf

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        self._has_a_real_batch = False
        if not self.state.is_active:
            return
        if passed and not recorded.is_placeholder and not recorded.obstacle and not recorded.copy.borrowed:
            self._spare = recorded.copy
        patterns = self.state.known.patterns
        if passed and patterns.unproven and recorded.samples is not None:
            found = recorded.samples.patterns(recorded.copy.batch, {pattern.field for pattern in patterns.unproven})
            for pattern in itertools.chain(*found.values()):
                patterns.passed_with(pattern)
        if self.loop.ranks.size == 1 or (recorded.number + 1) % SHARING_INTERVAL == 0:
            self.caught_up()
        self._refresh()

    def caught_up(self) -> None:
        if not self.state.is_active:
            return
        ids, own, self._news = self.state.known.ids, self._news, _News()
        own.mended = [sample_id for sample_id in own.mended if sample_id not in ids]  # else it has failed since
        for news in self.loop.ranks.gather(own):
            self.state.count += news.count
            for sample_id in news.mended:
                ids.discard(sample_id)
            for sample_id in news.lasting:
                ids.add(sample_id)
            if news.named:
                self.announce(news.named)

    def training_ended(self) -> None:
        self._spare = None

    def _harmful(self, samples: BatchSamples, batch: Any) -> dict[int, tuple[Hashable, str, tuple[int, ...]]]:
        """By position: the key of the incident unless it is a NaN, the field, and its columns."""
        known, found = self.state.known, dict[int, tuple[Hashable, str, tuple[int, ...]]]()
        if culprits := known.patterns.culprits:
            for row, patterns in samples.patterns(batch, {pattern.field for pattern in culprits}).items():
                for pattern in culprits.keys() & patterns:
                    found[row] = culprits[pattern], pattern.field, ()
        if fields := known.flaws.fields:
            for row, flaws in samples.non_finite(batch, fields).items():
                for flaw in filter(known.flaws.is_harmful, flaws):
                    found[row] = None, flaw.field, flaw.columns
        return found

    def _forget(self, samples: BatchSamples, rows: list[int]) -> None:
        """Datasets are reshuffled and mended. A sample that is bad after all is found again when its step fails."""
        ids = samples.ids() if rows else None
        for sample_id in [ids[row] for row in rows] if ids else ():
            self.state.known.ids.discard(sample_id)
            if self.state.is_active:
                self._news.mended.append(sample_id)

    def _forget_another_dataset(self, samples: BatchSamples) -> None:
        known = self.state.known
        if not known.ids or not (sizes := samples.dataset_sizes):
            return
        if known.dataset_sizes and sizes != known.dataset_sizes:
            self.reporter.action("the training set has another size now, so its bad samples are sought afresh.")
            known.ids.load_state_dict({"loaders": []})
        known.dataset_sizes = sizes if known.ids else []

    def _refresh(self) -> None:
        recent, sizes_are_free = self.recent, not self.loop.ranks.has_peers or bool(self.state.known.sizes_may_differ)
        # Beyond the limit a step has to fail, so that the run is ended with a report.
        is_beyond = recent.is_too_high(recent.bad, recent.seen) or recent.same_rows == SAME_ROWS
        self._is_on = self.state.is_active and sizes_are_free and not is_beyond

    def _without(self, position: BatchPosition, batch: Any, samples: BatchSamples, gone: set[int]) -> MicroBatch | None:
        left = (samples.size or 0) - len(gone)
        if left > 1:  # batch norm raises on a batch of one
            transfer = partial(self.loop.transfer, dataloader_idx=position.dataloader_idx)
            choices = sample_subsets.without(transfer, batch, samples, gone)
            return choices[0] if len(choices) == 1 else None
        # An update from nothing but zeros would still move the weights.
        is_dispensable = self._has_a_real_batch or self.loop.is_accumulating
        if left or self._spare is None or not is_dispensable or self.loop.traits.is_manual:
            return None
        return MicroBatch(self._spare.fresh(), is_placeholder=True)
