"""Leave known records, and those with a NaN where it is known to do harm, out of a batch before its step."""

import functools
import math
from collections.abc import Callable, Sequence

from lightning_nanwatch.data.batch_samples import BatchSamples, Flaw
from lightning_nanwatch.data.sample_id import SampleId
from lightning_nanwatch.guard.remedy import Remedy
from lightning_nanwatch.remedies.filter import Filtered, RecentShare
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.sample_subsets import without
from lightning_nanwatch.reporting.records_csv import BadSample
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchCopy, BatchPosition, MicroBatch, RecordedBatch

SHARING_INTERVAL = 20
"""Every so many steps, and before a checkpoint, the ranks tell each other what they have left out."""


class Screen(Remedy):
    """Whatever it is unsure of stays in the batch. The step then fails, and a replay decides."""

    def __init__(
        self,
        loop: Loop,
        reporter: Reporter,
        filtered: Filtered,
        recent: RecentShare,
        announce: Callable[[Sequence[BadSample]], None],
    ) -> None:
        self._reporter = reporter
        self._loop, self._filtered, self._recent, self._announce = loop, filtered, recent, announce
        self._spare: BatchCopy | None = None
        self._has_a_real_batch = False
        self._steps = self._unshared_count = 0
        self._unshared: list[BadSample] = []
        self._unshared_lasting: list[SampleId] = []
        self._unshared_mended: list[SampleId] = []
        self._refresh()

    def screened(self, place: BatchPosition, portion: MicroBatch) -> MicroBatch:
        contents: BatchSamples | None = portion.samples
        if contents is None or not contents.size:
            return portion
        self._recent.saw(contents.size)
        if not self._filtered.is_active and not self._filtered.guilty.records:
            return portion
        self._forget_another_dataset(contents)
        guilty, batch = self._filtered.guilty, portion.batch
        flawed = self._flawed(portion, contents) if self._filtered.is_screening else {}
        still_bad = guilty.still_bad(contents, batch)
        self._forget(contents, [at for at, is_bad in still_bad.items() if not is_bad and at not in flawed])
        if not self._filtered.is_screening:
            return portion
        gone = flawed.keys() | {at for at, is_bad in still_bad.items() if is_bad}
        other = self._without(place, portion, contents, gone) if gone else None
        self._has_a_real_batch |= other is None or not other.is_placeholder
        if other is None:
            return portion
        self._recent.lost(len(gone))
        self._unshared_count += len(gone)
        new = contents.named(batch, flawed.keys() - still_bad.keys())
        for at, record in new.items():
            self._unshared.append(
                BadSample(record, "train", flawed[at].field, place.step, flawed[at].field, flawed[at].columns)
            )
        self._unshared_lasting += [new[at] for at in contents.coming_again(batch, new)]
        return other

    def idle_for(self, number: int) -> float:
        return 0 if self._filtered.is_active else math.inf

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        self._steps, self._has_a_real_batch = self._steps + 1, False
        if not self._filtered.is_active:
            return
        if passed and not record.is_placeholder and not record.obstacle and not record.copy.borrowed:
            self._spare = record.copy
        if self._loop.ranks.size == 1 or self._steps % SHARING_INTERVAL == 0:
            self.caught_up()
        self._refresh()

    def caught_up(self) -> None:
        if not self._filtered.is_active:
            return
        records = self._filtered.guilty.records
        mended = [record for record in self._unshared_mended if record not in records]  # else it has failed since
        everyone = self._loop.ranks.gather((self._unshared_count, self._unshared, self._unshared_lasting, mended))
        self._unshared_count, self._unshared, self._unshared_lasting, self._unshared_mended = 0, [], [], []
        for count, entries, lasting, mended in everyone:
            self._filtered.count += count
            for record in mended:
                records.discard(record)
            for record in lasting:
                records.add(record)
            if entries:
                self._announce(entries)

    def training_ended(self) -> None:
        self._spare = None

    def _forget(self, contents: BatchSamples, positions: list[int]) -> None:
        """Datasets are reshuffled and mended. A record that is bad after all is found again when its step fails."""
        ids = contents.ids() if positions else None
        for record in [ids[at] for at in positions] if ids else ():
            self._filtered.guilty.records.discard(record)
            self._unshared_mended += [record] if self._filtered.is_active else []

    def _forget_another_dataset(self, contents: BatchSamples) -> None:
        guilty = self._filtered.guilty
        if not guilty.records or not (sizes := contents.dataset_sizes):
            return
        if guilty.dataset_sizes and sizes != guilty.dataset_sizes:
            self._reporter.action("the training set has another size now, so its bad records are sought afresh.")
            guilty.records.load_state_dict({"loaders": []})
        guilty.dataset_sizes = sizes if guilty.records else []

    def _refresh(self) -> None:
        filtered, recent = self._filtered, self._recent
        is_safe = not self._loop.ranks.has_peers or bool(filtered.guilty.sizes_may_differ)
        # Beyond the limit a step has to fail, so that the run is ended with a report.
        filtered.is_screening = filtered.is_active and is_safe and not recent.is_too_high(recent.bad, recent.seen)

    def _flawed(self, portion: MicroBatch, contents: BatchSamples) -> dict[int, Flaw]:
        flaws = self._filtered.guilty.flaws
        found = contents.non_finite(portion.batch, fields) if (fields := flaws.fields) else {}
        return {at: flaw for at, own in found.items() for flaw in own if flaws.is_harmful(flaw)}

    def _without(
        self, place: BatchPosition, portion: MicroBatch, contents: BatchSamples, gone: set[int]
    ) -> MicroBatch | None:
        left = (contents.size or 0) - len(gone)
        if left > 1:  # batch norm raises on a batch of one
            transfer = functools.partial(self._loop.transfer, dataloader_idx=place.dataloader_idx)
            choices = without(transfer, portion.batch, contents, gone)
            return choices[0] if len(choices) == 1 else None
        # An update from nothing but zeros would still move the weights.
        is_dispensable = self._has_a_real_batch or self._loop.is_accumulating
        if left or self._spare is None or not is_dispensable or self._loop.traits.is_manual:
            return None
        return MicroBatch(self._spare.fresh(), is_placeholder=True)
