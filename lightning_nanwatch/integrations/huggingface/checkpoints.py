"""Keep non-finite values out of a Trainer's checkpoints, add our state to them, and go back to one."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.incident import listed
from lightning_nanwatch.integrations.huggingface import internals
from lightning_nanwatch.integrations.huggingface.patch_table import wrap
from lightning_nanwatch.replay.loop import CheckpointFiles, Loop, NonFiniteIn
from lightning_nanwatch.state import saved_lr

STATE_FILE = "nanwatch.json"
"""In a checkpoint's folder, once anything has happened. It holds what ``LoopWatch.state_dict`` returns."""
_REMEMBERED = 256


def stored_state(folder: str) -> dict[str, Any] | None:
    file = Path(folder, STATE_FILE)
    try:
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else None
    except ValueError as error:
        raise ValueError(f"{file} is damaged. Delete it to resume without what NanWatch had found.") from error


class Checkpoints(CheckpointFiles):
    def __init__(self, trainer: Any, loop: Loop, own_state: Callable[[], dict[str, Any]]) -> None:
        self._trainer, self._loop, self._own_state = trainer, loop, own_state
        self._good: dict[str, int] = {}
        self._was_refused = False

    def remember(self, folder: str) -> None:
        self._good.pop(folder, None)  # it may have been overwritten
        self._good[folder], self.newest = self._trainer.state.global_step, folder
        if len(self._good) > _REMEMBERED:
            del self._good[next(iter(self._good))]

    def protect(self, patches: Patches, guard: Guard, rescue: Callable[[], None]) -> None:
        """``rescue`` comes before each save, so that what is saved may be the state that it restores."""

        def save(original: Callable[..., None], model: Any, trial: Any) -> None:
            rescue()
            non_finite = guard.attempt("checking a checkpoint", guard.finite_check.non_finite_in_run)
            self._was_refused = bool(non_finite) and guard.drops_updates
            if non_finite and self._was_refused:
                guard.reporter.notice(
                    f"the Trainer saves no checkpoint while {listed(non_finite, most=3)} "
                    f"{'is' if len(non_finite) == 1 else 'are'} non-finite, so its earlier ones stay good."
                )
                return
            folder = internals.checkpoint_folder(self._trainer, trial)
            # First, since the Trainer may upload the folder as soon as it has written it.
            guard.reporter.attempt(f"writing to {STATE_FILE}", self._write_state, folder)
            original(model, trial)
            if non_finite == []:
                self.remember(folder)
                guard.summarizer.publish()

        wrap(patches, self._trainer, "trainer._save_checkpoint", save)
        wrap(patches, self._trainer, "trainer.callback_handler.on_save", self._on_save)

    def save(self, path: str, non_finite_in: NonFiniteIn) -> bool:
        """The caller has looked at the model and the optimizer, and a Trainer's checkpoint holds no other weights."""
        self._loop.ranks.barrier()
        self._write_state(path)
        internals.write_checkpoint(self._trainer, path)
        return True

    def last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        existing = (pair for pair in reversed(self._good.items()) if pair[1] <= by and os.path.isdir(pair[0]))
        return self._loop.ranks.gather(next(existing, None))[0]

    def load(self, path: str) -> list[str]:
        internals.load_weights_and_optimizer(self._trainer, path)
        lowered = (stored_state(path) or {}).get(saved_lr.KEY, [])
        saved_lr.apply(self._loop.optimizers, self._loop.schedulers, saved_lr.reverse(lowered))
        return ["the optimizer's state"] if self._trainer.args.save_only_model else []

    def _write_state(self, folder: str) -> None:
        if not self._trainer.args.should_save:
            return
        file, state = Path(folder, STATE_FILE), self._own_state()
        file.unlink(missing_ok=True)  # an earlier run's
        if state["callbacks"]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(state), encoding="utf-8")

    def _on_save(self, on_save: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if not self._was_refused:
            return on_save(args, state, control, **kwargs)
        control.should_save = False
        return control
