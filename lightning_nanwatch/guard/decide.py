"""Decide: ask the policies by priority, take the first plan that a replay confirms, and apply it."""

from dataclasses import dataclass, replace

from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.plugins import HookRegistry, Policy
from lightning_nanwatch.guard.results import Decline, Failure, Plan, Priority
from lightning_nanwatch.replay.loop import Precision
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
            replay = None if plan.is_confirmed else failure.replay
            if replay and plan.change and (why := replay.why_no_cure(failure.incident, plan.change)):
                refusals.append(f"{plan.change}: {why}")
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
