"""Decide: go down the ladder, take the first plan that a replay confirms, and apply it."""

import dataclasses
from collections.abc import Sequence

from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.numerics.value_range import dtype_name
from lightning_nanwatch.replay.loop import Precision
from lightning_nanwatch.replay.upcast import Setting
from lightning_nanwatch.reporting.reporter import Reporter

# A divergence in float16 fails in 16 bits only at first. A wider dtype would just let it go further.
LADDER = ["recovery", "precision", "rollback", "repair", "filter", "skip", "stand-in skip"]


class Decider:
    def __init__(self, remedies: Sequence[Remedy], precision: Precision, reporter: Reporter) -> None:
        self._remedies, self._precision, self._attempt = remedies, precision, reporter.attempt
        self._notice = reporter.notice

    def decide(self, failure: Failure, ranks: Ranks) -> Plan | None:
        """The plan that has been applied. A remedy that fails costs a warning, and the next is asked."""
        *higher, skippers, stand_ins = ([each for each in self._remedies if each.rung == rung] for rung in LADDER)
        # Skipping comes last, but is asked first: the others act differently once it would give up.
        otherwise: Plan | None = None
        failed: list[str] = []
        for skipper in (*skippers, *stand_ins):
            otherwise = otherwise or self._ask(skipper, failure, None, ranks, failed)[0]
        skipping, chosen = otherwise, None
        for remedy in (remedy for rung in higher for remedy in rung):
            chosen, otherwise = self._ask(remedy, failure, otherwise, ranks, failed)
            if chosen is not None:
                break
        if chosen is None and skipping is not None and skipping.may_go_on:
            chosen = dataclasses.replace(skipping.adding(skipping.may_go_on), gives_up=False)
        for remedy in self._remedies:
            self._attempt(type(remedy).__name__, remedy.decided, failure, chosen or otherwise)
        plan = chosen or otherwise
        return plan and plan.adding("; ".join(failed))

    def apply(self, plan: Plan, *, to_evaluation: bool = False) -> Plan:
        """Put the lasting part of a plan into force. If that has no effect, what is returned says so instead."""
        try:
            return self._apply(plan, to_evaluation)
        except NoEffect as error:
            return Plan("reported", str(error))

    def _apply(self, plan: Plan, to_evaluation: bool) -> Plan:
        setting = plan.change.setting if plan.change else None
        if setting is not None and to_evaluation:
            self._precision.evaluation = setting
        elif setting is not None:
            self._switch(setting)
        return plan.adding(plan.adopt() if plan.adopt else None)

    def _switch(self, setting: Setting) -> None:
        self._precision.switch(setting)
        if (dtype := self._precision.dtype_in_force()) != setting.dtype:
            raise NoEffect(f"going to {setting} failed: a step would still run in {dtype_name(dtype)}")

    def _ask(
        self, remedy: Remedy, failure: Failure, otherwise: Plan | None, ranks: Ranks, failed: list[str]
    ) -> tuple[Plan | None, Plan | None]:
        """The remedy's plan, applied, and the plan that is left if it has none. ``failed`` gets each ``NoEffect``."""
        answer = self._attempt(
            type(remedy).__name__, ranks.all_ranks, self._first_confirmed, remedy, failure, otherwise, failed
        )
        if isinstance(answer, Pass):
            return None, answer.otherwise
        return answer, otherwise

    def _first_confirmed(
        self, remedy: Remedy, failure: Failure, otherwise: Plan | None, failed: list[str]
    ) -> Plan | Pass | None:
        refusals: list[str] = []
        for plan in remedy.propose(failure, otherwise, refusals):
            if isinstance(plan, Pass):
                return plan
            if plan.change is not None and not plan.is_proven and failure.replay is not None:
                outcome = failure.replay.run(change=plan.change)
                if not outcome.finite:  # a replay that raises is no cure
                    refusals.append(f"{plan.change}: {outcome.error or outcome.symptom}")
                    continue
            try:
                return self._apply(plan, failure.is_evaluation)
            except NoEffect as error:
                failed.append(str(error))
                self._notice(f"{error}.")
        return None
