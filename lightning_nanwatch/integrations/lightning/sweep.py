"""Keep bad samples out of the learning rate finder's sweep, and let it diverge as it is meant to."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.guard.remedy import Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.incident import listed
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.lightning.training import Training
from lightning_nanwatch.remedies.filter import Filtered, LeaveOut, RecentShare
from lightning_nanwatch.remedies.skip import Skip, Skips
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.loggers import Sink
from lightning_nanwatch.reporting.reporter import Reporter


class _Nowhere(Sink):
    """A sweep's divergence is no incident."""

    @property
    def step(self) -> int:
        return 0

    @property
    def is_main(self) -> bool:
        return False


class _BadBatches(Remedy):
    def __init__(self) -> None:
        self.count = 0
        self.records: dict[int | str, None] = {}
        self.was_skipped = False
        self._last_loss: Any = None

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        is_bad = failure.is_data_fault or failure.guilt is not None and failure.guilt.is_own
        self.count += is_bad and not failure.is_a_retry
        self.was_skipped = is_bad and not (plan and plan.retries)
        self.records |= dict.fromkeys(failure.incident.records if is_bad else ())

    def without_a_gap(self, run: Callable[..., Any], *args: Any) -> Any:
        """The finder averages the losses. A NaN would stay in its average, and a gap would look like a steep fall."""
        self.was_skipped = False
        output = run(*args)
        if self.was_skipped:
            return {} if self._last_loss is None else {**output, "loss": self._last_loss}
        self._last_loss = output.get("loss")
        return output


def guard_a_sweep(
    trainer: Trainer, loaders: Loaders, policy: Policy | None, patches: Patches, reporter: Reporter
) -> None:
    """Until ``patches`` close. It has a guard of its own, so that the fit afterwards inherits nothing."""
    loop, quiet, bad = TrainerLoop(trainer), Reporter(_Nowhere()), _BadBatches()
    loop.start()
    guard = Guard(loop, quiet, Ledger(), dataclasses.replace(policy or Policy(), on_incident="warn", save="none"), "")
    filtered = Filtered(guard.search.guilty["train"], is_active=True)
    for remedy in (LeaveOut(loop, quiet, filtered, RecentShare(1.0), fits=False), Skip(Skips()), bad):
        guard.crew.add(remedy)

    def tell() -> None:
        which = f"the bad records {listed(list(bad.records))}" if bad.records else "the bad samples"
        if bad.count:
            reporter.say(f"NanWatch: the learning rate finder went without {which}, in {bad.count} of its steps.")

    patches.callback(tell)
    patches.callback(signals.release)
    patches.callback(loop.precision.close)
    guard.intercept_asserts(patches)
    Training(loop, guard, loaders, patches, lambda: True)
    for kind in ("automatic", "manual"):
        wrap(patches, trainer, f"trainer.fit_loop.epoch_loop.{kind}_optimization.run", bad.without_a_gap)
