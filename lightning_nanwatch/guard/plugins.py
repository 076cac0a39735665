"""How features take part in a run: the hooks that any plugin has, the four roles, and the registry that calls them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Decline, EvaluationContext, Failure, Fault, Plan, Priority, Update
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch
from lightning_nanwatch.summary import Finding

T = TypeVar("T")


class Plugin:
    """Override what you need. An exception in any hook costs one warning, and not the run."""

    runs_first = False
    """Whether it changes what the other plugins are to see."""
    ignores: Collection[str] = ()
    """Hooks that are overridden, but that this instance need not have called."""

    def idle_for(self, step: int) -> float:
        """For how many micro-batches, from this step's on, it needs none of the ``STEP_HOOKS``.

        It is asked again then. A failure or an evaluation ends the pause at once, also in the middle of a step.
        """
        return 0

    def filter_batch(self, micro_batch: MicroBatch, position: BatchPosition) -> MicroBatch:
        """What is to run in place of a training batch. Each rank answers alone."""
        return micro_batch

    def before_step(self, recorded: RecordedBatch) -> None:
        """The first micro-batch of a training step is about to run. A retry is the same step."""

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        """A batch of any stage is about to run. ``patches`` come off as soon as it has, before any replay."""

    def before_backward(self, loss: Tensor) -> None:
        """With the loss's graph, which is only to be looked at."""

    def after_backward(self) -> None:
        """The gradients are still scaled, and no hook of the user's has seen them."""

    def before_check(self, optimizer: Optimizer, index: int, position: BatchPosition) -> None:
        """An update is coming. The device is still busy, so work here costs less than in ``before_update``."""

    def wants_norms(self) -> bool:
        """Whether this step's ``Update`` is to have ``parameter_norms``."""
        return False

    def excuse(self, update: Update, fault: Fault) -> Update | None:
        """If this fault is known to do no harm, the update as it is to be applied all the same."""
        return None

    def before_update(self, update: Update) -> None:
        """Also for an update that is about to be dropped. The device is waiting."""

    def dropped(self, step: OpenStep, fault: Fault, optimizer: Optimizer | None) -> None:
        """The update is not applied. Its gradients are still there."""

    def after_undo(self, fault: Fault) -> Fault:
        """The fault, with whatever has to be learnt of it before the replays need the memory."""
        return fault

    def after_update(self, update: Update) -> None:
        """The optimizer has applied finite gradients."""

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        """The last micro-batch of a training step has run, but no scheduler and no batch-end hook."""

    def earlier_weights(self, step: int) -> tuple[int, Mapping[Tensor, Tensor]] | None:
        """Those from no later than this step, and their own step, if it keeps any."""
        return None

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        """The plan that was chosen for a failure in which all policies had a say."""

    def left_out(self, micro_batch: MicroBatch, positions: Collection[int]) -> None:
        """These samples are taken out of a training batch before it runs. Each rank is told of its own."""

    def rolled_back(self) -> None:
        """The weights are those of an earlier step."""

    def caught_up(self) -> None:
        """Between two steps, on all ranks, before an evaluation, a checkpoint or the end of training."""

    def evaluation_ended(self, stage: str) -> None:
        """A validation, test or prediction loop has ended, on all ranks."""

    def training_ended(self) -> None:
        """Also after an exception, so this must hold no collective."""


class Detector(Plugin):
    """Turns a finite step into a failure."""

    def objects_to(self, update: Update) -> Fault | None:
        """A reason to drop an update whose loss and gradients are finite."""
        return None

    def detect(self, step: OpenStep) -> Sequence[Failure] | None:
        """After a training step, on all ranks."""
        return None

    def detect_at_the_end(self) -> Failure | None:
        """After the last training step, on all ranks."""
        return None

    def values_to_read(self, values: dict[str, Tensor], recorded: RecordedBatch) -> dict[str, Tensor]:
        """Adds tensors that are to reach the host with the check of an evaluation's batch, at no further wait."""
        return values

    def detect_in_evaluation(
        self, recorded: RecordedBatch, values: Mapping[str, Tensor], context: EvaluationContext
    ) -> Failure | None:
        """For a batch that has passed its check, on this rank alone. ``values`` are those that were to be read."""
        return None


class Analyzer(Plugin):
    """Adds to a diagnosis, before any policy sees it."""

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        """It is called on the ranks of ``diagnoser``."""
        return failure


class Policy(Plugin):
    """Proposes what to do about a failure."""

    priority: Priority
    holds_schedulers = False

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Decline]:
        """The best first. ``skip_plan`` is what happens otherwise. ``refusals`` grows by why each was passed over."""
        return iter(())

    def accepts_bad_loss(self) -> bool:
        """Whether an update goes on if its loss alone is non-finite."""
        return False

    def recover_from(self, error: Exception, stage: str) -> bool:
        """If the exception is this policy's own doing, remove its cause, and return that the batch may start again."""
        return False


class Findings(Plugin):
    """Tells the loggers and the summary what it has seen and done."""

    def counters(self) -> Mapping[str, float]:
        """Running totals by tag. They are logged whenever the loop logs, and after every failure."""
        return {}

    def measure(self, step: OpenStep) -> bool:
        """Now and then once anything has happened, after a step that has passed. It may replay, on all ranks.

        Returns whether it wants to measure again soon.
        """
        return False

    def evaluated(self, stage: str, non_finite: Collection[str], values: Sequence[tuple[str, Tensor]]) -> None:
        """The watched values of a whole validation, test or prediction, and those that were not finite on this rank."""

    def findings(self) -> list[Finding]:
        """It is called often, and holds no collective."""
        return []


STEP_HOOKS = (
    *("before_step", "before_batch", "before_backward", "after_backward", "before_check", "before_update"),
    *("objects_to", "after_update", "detect", "after_step"),
)
_DEFAULTS = {
    name: hook
    for role in (Plugin, Detector, Analyzer, Policy, Findings)
    for name, hook in vars(role).items()
    if callable(hook)
}


class HookRegistry:
    """The plugins of one run. It is the boundary at which their errors are caught."""

    def __init__(self, reporter: Reporter, clock: Clock) -> None:
        self.policies: list[Policy] = []
        self._reporter = reporter
        self._clock = clock

        self._by_hook: dict[str, list[Plugin]] = dict.fromkeys(_DEFAULTS, [])
        self.due = self._by_hook
        """By hook, the plugins that are to be called now."""
        self._idle: list[Plugin] = []
        self.next_review = 0.0
        """The micro-batch at which some plugin's pause ends."""

    def add(self, plugin: Plugin) -> None:
        for hook in [hook for hook in _DEFAULTS if _overrides(plugin, hook)]:
            others = self._by_hook[hook]
            self._by_hook[hook] = [plugin, *others] if plugin.runs_first else [*others, plugin]
        self.wake()
        if isinstance(plugin, Policy):
            self.policies = sorted([*self.policies, plugin], key=lambda policy: policy.priority)

    def review(self) -> None:
        """Decide which plugins are called from this micro-batch on."""
        pauses, step = dict[Plugin, float](), self._clock.step
        for plugin in self._by_hook["idle_for"]:
            try:
                pauses[plugin] = plugin.idle_for(step)
            except Exception as error:
                self._reporter.failed(type(plugin).__name__, error)
                pauses[plugin] = 0
        idle = [plugin for plugin, pause in pauses.items() if pause > 0]
        if idle != self._idle or self.due is self._by_hook:
            awake = {
                hook: [plugin for plugin in self._by_hook[hook] if pauses.get(plugin, 0) <= 0] for hook in STEP_HOOKS
            }
            self.due, self._idle = self._by_hook | awake, idle
        self.next_review = self._clock.micro_batches + min(pauses.values(), default=math.inf)

    def wake(self) -> None:
        """Something unusual has happened. All plugins are called until the next micro-batch, and then reviewed."""
        self.due = self._by_hook
        self.next_review = 0

    def call(self, hook: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Returns the answers that are not empty."""
        answers = []
        for plugin in self.due[hook]:
            try:
                if answer := getattr(plugin, hook)(*args, **kwargs):
                    answers.append(answer)
            except Exception as error:
                self._reporter.failed(type(plugin).__name__, error)
        return answers

    def call_on_all_ranks(self, ranks: Ranks, hook: str, *args: Any) -> bool:
        """For a hook that holds collectives. Returns whether any plugin has an answer."""
        attempt = self._reporter.attempt
        answers = [attempt(type(own).__name__, ranks.all_ranks, getattr(own, hook), *args) for own in self.due[hook]]
        return any(answers)

    def first(self, hook: str, *args: Any) -> Any:
        """The plugins after the first that has an answer are not asked."""
        attempt = self._reporter.attempt
        answers = (attempt(type(plugin).__name__, getattr(plugin, hook), *args) for plugin in self.due[hook])
        return next(filter(None, answers), None)

    def pass_through(self, hook: str, value: T, *args: Any) -> T:
        """Each plugin gets what the one before has returned."""
        for plugin in self.due[hook]:
            try:
                value = getattr(plugin, hook)(value, *args)
            except Exception as error:
                self._reporter.failed(type(plugin).__name__, error)
        return value

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        """If an analyzer fails on one rank, all go on without it."""
        for plugin in self.due["analyze"]:
            work = cast(Analyzer, plugin).analyze
            failure = (
                self._reporter.attempt(type(plugin).__name__, diagnoser.ranks.all_ranks, work, failure, diagnoser)
                or failure
            )
        return failure


def _overrides(plugin: Plugin, hook: str) -> bool:
    return getattr(type(plugin), hook, _DEFAULTS[hook]) is not _DEFAULTS[hook] and hook not in plugin.ignores
