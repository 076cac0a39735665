"""Reasons to doubt the model itself: its weights, its loss, and how it does in evaluation."""

import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import SMOOTHING, TrainingHistory, margin_above
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.guard.weight_check import NonFiniteWeights
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.summary import Finding

ENOUGH_STEPS = 50
"""Before so many, a loss need not have fallen, and running statistics lag behind the weights."""
MUCH_SKIPPED, LEAST_SKIPPED = 0.2, 10
MUCH_ROLLED_BACK = 0.5
RUNAWAY_PACE, RUNAWAY_GRADIENT = 3, 100
"""A loss has no floor if each doubling of the run takes it so many times further, and its gradient grew so much.

An actor's loss in reinforcement learning falls for a long time too, but at a steady pace at most, which is 2.
"""
_LEAST_PROGRESS = 0.1
_NOUNS = {"validate": "validation", "test": "test", "predict": "prediction"}


@dataclass(eq=False)
class ModelHealth(Findings):
    ledger: Ledger
    history: TrainingHistory
    non_finite: NonFiniteWeights
    diagnoser: Diagnoser
    _has_model_faults: bool = False
    _is_damaged: bool = False
    _next_probe: int = ENOUGH_STEPS
    _worse_in_eval: Finding | None = None

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        is_own = failure.bad_samples is not None and failure.bad_samples.is_own
        self._has_model_faults |= failure.onset is not None or not (
            failure.is_evaluation or failure.is_data_fault or is_own
        )
        self._is_damaged = (self._is_damaged or failure.is_damaged) and not (plan is not None and plan.removes_cause)

    def rolled_back(self) -> None:
        self._worse_in_eval = None

    def measure(self, step: OpenStep) -> bool:
        """The step's loss with the running statistics of its batch norms, beside the loss that it had."""
        history, modules = self.history, self.diagnoser.replayer.loop.module.modules()
        layers = [layer for layer in modules if layer.training and getattr(layer, "running_mean", None) is not None]
        now, is_last_batch = self.diagnoser.replayer.loop.step, step.batches[-1].position.is_last_batch
        is_due = now >= self._next_probe or is_last_batch and now >= ENOUGH_STEPS and self.diagnoser.ranks.size == 1
        if not layers or not step.is_in_history or not is_due:
            return False
        if (replay := self.diagnoser.replay_of(step.batches)) is None:
            return False
        outcome = replay.run(looking_for="loss", change=Change(in_eval_mode=layers))
        if outcome.error:
            return False
        in_eval, in_training = statistics.fmean(replay.gather(sum(outcome.losses))), history.steps[-1].loss
        is_worse = not in_eval <= in_training + max(abs(history.first - history.level) / 2, history.noise)
        is_new = is_worse and (self._worse_in_eval is None or self._worse_in_eval.kind == "cleared")
        self._worse_in_eval = Finding("cleared", topic="eval mode")
        self._next_probe = now if is_worse else now + min(now, 2 * ENOUGH_STEPS)
        if is_worse:
            self._worse_in_eval = Finding(
                "doubt",
                f"in eval() the model's loss on a training batch is {number(in_eval)}, and {number(in_training)} in "
                "training: the running statistics of its batch norms do not fit the data",
                "eval mode",
                advice="look for extreme inputs, and recompute the statistics with torch.optim.swa_utils.update_bn",
            )
        return is_new

    def findings(self) -> list[Finding]:
        found = [*self._of_the_weights(), *self._of_a_divergence(), *self._of_lost_updates(), *self._of_a_runaway()]
        if not any(finding.kind == "failed" for finding in found):
            found += self._of_the_loss()
        return found + [self._worse_in_eval] if self._worse_in_eval else found

    def _of_the_weights(self) -> Iterator[Finding]:
        if self.non_finite.have_appeared or self._is_damaged:
            names = listed(sorted(self.non_finite.counts), most=3)
            yield Finding("failed", f"the model holds non-finite values{f' in {names}' if names else ''}", "weights")
        elif names := listed(sorted(self.non_finite.in_state), most=3):
            yield Finding("doubt", f"the optimizer's state is not finite for {names}, so they learn no more", "weights")
        else:
            yield Finding("cleared", topic="weights")

    def _of_a_divergence(self) -> Iterator[Finding]:
        divergence, level = self.ledger.totals.divergence, self.history.level
        if divergence is None or not divergence.is_lost and level <= divergence.high_loss:
            self.ledger.totals.divergence = None
            yield Finding("cleared", topic="divergence")
            return
        text = f"training diverged from step {divergence.onset}, and was not rolled back"
        if not math.isnan(level):
            text += f": the loss is at {number(level)}, and was {number(self.history.first)} at first"
        is_back = level <= divergence.high_loss and self._has_learnt()
        yield Finding("doubt" if is_back else "failed", text, "divergence", divergence.onset)

    def _of_lost_updates(self) -> Iterator[Finding]:
        totals = self.ledger.totals
        skipped, rolled_back, steps = totals.skipped_updates, totals.rolled_back_updates, totals.steps
        if skipped >= max(MUCH_SKIPPED * steps, LEAST_SKIPPED) or 2 * skipped > steps:
            text = f"{skipped} of {steps} steps were skipped, so the model has missed much of its training"
            yield Finding("doubt", text, "missed training", None)
        elif rolled_back >= max(MUCH_ROLLED_BACK * steps, LEAST_SKIPPED):
            text = f"rollbacks took back {rolled_back} of {steps} updates, so the model has missed much of its training"
            yield Finding("doubt", text, "missed training", None)
        else:
            yield Finding("cleared", topic="missed training")

    def _of_a_runaway(self) -> Iterator[Finding]:
        marks = self.history.at_doublings
        falls = [before[1] - after[1] for before, after in itertools.pairwise(marks[-4:])]
        speeds_up = len(falls) == 3 and all(0 < RUNAWAY_PACE * one < other for one, other in itertools.pairwise(falls))
        if speeds_up and self.history.level < 0 and marks[-1][2] > RUNAWAY_GRADIENT * marks[0][2]:
            yield Finding(
                "doubt",
                f"the loss falls ever faster below zero ({', '.join(number(level) for _, level, _ in marks[-4:])}), "
                f"and its gradient norm has grown from {number(marks[0][2])} to {number(marks[-1][2])}",
                "runaway",
                advice="check the loss's sign, and that its targets are in the range that it expects",
            )

    def _of_the_loss(self) -> Iterator[Finding]:
        """Only after a fault of the model's own. Adversaries' losses, and those around zero, need not fall."""
        history, recent = self.history, self.history.last(ENOUGH_STEPS)
        if not self._has_model_faults or self.ledger.totals.first_loss is None or len(recent) < ENOUGH_STEPS:
            return
        losses = [stats.loss for stats in recent]
        level, best, first = statistics.median_low(losses[: 2 * SMOOTHING]), history.best, history.first
        if min(losses) < 0 < max(losses) or any(stats.objectives > 1 for stats in recent):
            yield Finding("cleared", topic="loss")
        elif not self._has_learnt():
            yield Finding(
                "doubt", f"the loss is at {number(level)}, no better than the {number(first)} at first", "loss"
            )
        elif self.ledger.totals.rolled_back_updates and level > best + margin_above(best, first, history.noise):
            text = f"the loss is at {number(level)}, and had been down to {number(best)} before a rollback"
            yield Finding("doubt", text, "loss")
        else:
            yield Finding("cleared", topic="loss")

    def _has_learnt(self) -> bool:
        history = self.history
        level = statistics.median_low(stats.loss for stats in history.last(4 * SMOOTHING))
        return level < history.first - _LEAST_PROGRESS * max(history.first - history.best, 0)


class EvaluationHealth(Findings):
    """It judges by the last loop of each stage."""

    def __init__(self, ledger: Ledger, history: TrainingHistory) -> None:
        self._ledger, self._history = ledger, history
        self._found: dict[str, Finding] = {}
        self._first_losses: dict[str, Tensor] = {}

    def evaluated(self, stage: str, non_finite: Collection[str], values: Sequence[tuple[str, Tensor]]) -> None:
        noun, text = _NOUNS[stage], None
        losses = {name: value.detach() for name, value in values if "loss" in name.lower() and value.numel() == 1}
        self._first_losses = losses | self._first_losses
        if non_finite:
            text = f"in the last {noun}, {listed(sorted(non_finite), most=3)} was not finite"
        elif stage == "validate" and self._ledger.summary.status != "healthy":
            text = next(filter(None, (self._far_off(name, float(value)) for name, value in losses.items())), None)
        self._found[stage] = Finding("doubt", text, noun) if text else Finding("cleared", topic=noun)

    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def _far_off(self, name: str, loss: float) -> str | None:
        """It may be scaled unlike the training loss, and overfitting raises it. So it has to be far above both."""
        first, level, own_first = self._history.first, self._history.level, float(self._first_losses[name])
        if not loss > max(first, own_first) + (first - level) > max(first, own_first):
            return None
        return f"{name} has risen from {number(own_first)} to {number(loss)}, while training's loss is {number(level)}"
