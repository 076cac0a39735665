"""Decide: ask the policies by priority, take the first plan that a replay confirms, and apply it."""

from dataclasses import dataclass, replace

from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.other_faults import can_be_followed, is_another_fault
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.plugins import HookRegistry, Policy
from lightning_nanwatch.guard.results import Decline, Failure, Plan, Priority
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Precision
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.reporter import Reporter


@dataclass
class Decider:
    hooks: HookRegistry
    precision: Precision
    reporter: Reporter

    def decide(self, failure: Failure, ranks: Ranks) -> Plan | None:
        """The plan that has been applied. A policy that fails costs a warning, and the next is asked."""
        only = failure.ask_only
        policies = [policy for policy in self.hooks.policies if only is None or policy.priority in only]
        no_effect: list[str] = []

        def ask(policy: Policy, skip_plan: Plan | None) -> Plan | Decline | None:
            arguments = policy, failure, skip_plan, no_effect
            return self.reporter.attempt(type(policy).__name__, ranks.all_ranks, self._first_confirmed, *arguments)

        # Skipping comes last, but is asked first: the others act differently once it would give up.
        answers = (ask(policy, None) for policy in policies if policy.priority >= Priority.SKIP)
        plan = skip_plan = next((answer for answer in answers if isinstance(answer, Plan)), None)
        for policy in policies:
            answer = ask(policy, plan) if policy.priority < Priority.SKIP else None
            if isinstance(answer, Plan):
                plan = answer
                break
            if answer is not None:
                plan = answer.skip_plan
        else:
            if skip_plan is not None and skip_plan.may_go_on:
                plan = replace(skip_plan.adding(skip_plan.may_go_on), gives_up=False)
        if plan is None and failure.default_plan is not None:
            try:
                plan = self._apply(failure.default_plan, failure)
            except NoEffect as error:
                plan = Plan("reported", str(error))
        if only is None:
            self.hooks.call("decided", failure, plan)
        return plan and plan.adding("; ".join(no_effect))

    def _first_confirmed(
        self, policy: Policy, failure: Failure, skip_plan: Plan | None, no_effect: list[str]
    ) -> Plan | Decline | None:
        refusals: list[str] = []
        for plan in policy.propose(failure, skip_plan, refusals):
            if isinstance(plan, Decline):
                return plan
            if plan.change is not None and not plan.is_confirmed and failure.replay is not None:
                outcome = failure.replay.run(change=plan.change)
                if not outcome.finite and not _removes_the_culprit(failure.replay, failure.incident, plan.change):
                    refusals.append(f"{plan.change}: {outcome.error or outcome.symptom}")
                    continue
            try:
                return self._apply(plan, failure)
            except NoEffect as error:
                no_effect.append(str(error))
                self.reporter.notice(f"{error}.")
        return None

    def _apply(self, plan: Plan, failure: Failure) -> Plan:
        """Put its lasting part into force."""
        if plan.change is not None and plan.change.setting is not None:
            self.precision.go_to(plan.change.setting, evaluation_only=failure.is_evaluation)
        return plan.adding(plan.apply() if plan.apply else None)


def _removes_the_culprit(replay: Replay, culprit: Incident, change: Change) -> bool:
    """For a change with which the step still fails. Whatever is left is diagnosed when a step next meets it."""
    if not can_be_followed(culprit):
        return False
    outcome = replay.run(change=change, observer=(tracer := Tracer(replay.module)))
    return is_another_fault(replay, culprit, tracer, outcome, may_move=bool(change.setting or change.weights))
