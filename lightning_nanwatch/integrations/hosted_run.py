"""A run whose loop knows nothing of our callbacks. It keeps their state, and sees to the end of the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.ddp_comm_hooks import guard_comm_hooks
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.state.training_state import state_of

STATE_VERSION = 1


class HostedRun(Setup):
    loop: PlainLoop

    def __init__(self, loop: PlainLoop, reporter: Reporter, run_id: str) -> None:
        super().__init__(loop, reporter, run_id)
        self.batches_seen = 0
        self.is_closed = False
        self._guard: Guard | None = None
        self._parts: dict[str, Any] = {}
        self._final_edits: list[saved_lr.Edit] | None = None
        self._lowers_state_dicts = False

    def enter(self, callbacks: Sequence[Any], stage: str) -> None:
        for callback in callbacks:
            callback.enter(self, stage, callbacks, is_new=stage == "fit")
        self._parts = {type(part).__name__: part for part in (*callbacks, *self.hosted)}

    def state_dict(self) -> dict[str, Any]:
        states = {name: state for name, part in self._parts.items() if (state := part.state_dict())}
        counts = {"steps": self.loop.step, "batches": self.batches_seen}
        lowered = {saved_lr.KEY: edits} if (edits := self._saved_lr_edits()) else {}
        return {"version": STATE_VERSION, **counts, "callbacks": states, **lowered}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict["version"] > STATE_VERSION:
            raise ValueError("This state is from a newer release. Upgrade lightning_nanwatch.")
        if self._guard is not None:
            raise RuntimeError("Load a LoopWatch's state before its first step.")
        self.loop.step, self.batches_seen = state_dict["steps"], state_dict["batches"]
        for name in self._parts.keys() & state_dict["callbacks"]:
            self._parts[name].load_state_dict(state_dict["callbacks"][name])
            self._parts[name].resume(self)
        if self.options.lr_cap.rates:
            self.resume_schedule(state_dict.get(saved_lr.KEY, []))

    def close(self, error: BaseException | None = None) -> None:
        """It holds no collective."""
        if self.is_closed:
            return
        self.is_closed, loop = True, self.loop
        self._patches.close()
        if self._guard is not None:
            self._guard.hooks.call("training_ended")
            # No cap is applied from here on, and the loop may yet save its state or go on by itself.
            self._final_edits = edits = self._saved_lr_edits()
            self.reporter.attempt("lowering the learning rate", saved_lr.apply, loop.optimizers, loop.schedulers, edits)
            self._guard.summarizer.finish(error)

    def _start_guard(self, folder: str, *, fits: bool = True) -> Guard:
        """On all ranks."""
        self._guard = guard = self.make_guard(lambda: self.loop.ranks.gather(f"{folder}/nanwatch")[0], fits=fits)
        for index in range(len(self.loop.wrappers)):
            guard_comm_hooks(guard, partial(self.loop.wrappers.__getitem__, index))
        self._lower_state_dicts()
        return guard

    def _saved_lr_edits(self) -> list[saved_lr.Edit]:
        if self._final_edits is not None:
            return self._final_edits.copy()
        return self.options.lr_cap.edits_for_saving(self.loop, self.reporter) if self.loop.optimizers else []

    def _lower_state_dicts(self) -> None:
        """The loop writes its own checkpoints, so a cap on the learning rate has to be in each ``state_dict()``."""
        if self._lowers_state_dicts or self.is_closed or not self.options.lr_cap.rates:
            return
        self._lowers_state_dicts = True
        for key, owners in (("optimizer_states", self.loop.optimizers), ("lr_schedulers", self.loop.schedulers)):
            for index, owner in enumerate(owners):
                original = owner.state_dict if isinstance(owner, Optimizer) else partial(state_of, owner)
                self._patches.set(
                    owner, "state_dict", _LoweredStateDict(owner, original, (key, index), self._saved_lr_edits)
                )


@dataclass(frozen=True)
class _LoweredStateDict:
    owner: Any
    original: Callable[[], Any]
    at: tuple[str, int]
    edits: Callable[[], Sequence[saved_lr.Edit]]

    def __call__(self) -> Any:
        return saved_lr.edited(self.original(), self.edits(), at=self.at)

    def __reduce__(self) -> tuple[Any, ...]:
        """A scheduler that is pickled or copied whole has its own method back."""
        return partial, (type(self.owner).state_dict, self.owner)
