"""One call of ``fit``, ``validate``, ``test`` or ``predict``, which all our callbacks on a Trainer share."""

import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.ddp_comm_hooks import guard_comm_hooks
from lightning_nanwatch.integrations.lightning import internals, strategies
from lightning_nanwatch.integrations.lightning.evaluation import EvaluationAdapter
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.lr_finder import guard_the_lr_finder
from lightning_nanwatch.integrations.lightning.patch_table import replace, wrap
from lightning_nanwatch.integrations.lightning.trainer_loggers import TrainerSink, incident_folder, on_the_users_row
from lightning_nanwatch.integrations.lightning.training import TrainingAdapter
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.reporting.reporter import Reporter

_RUN_IDS: "weakref.WeakKeyDictionary[Trainer, str]" = weakref.WeakKeyDictionary()
"""All that one Trainer runs has one directory. ``uuid4`` draws on no generator that the user seeds."""


class Session(Setup):
    """From the first callback's ``setup`` to the strategy's teardown. It then leaves nothing behind."""

    loop: TrainerLoop

    def __init__(self, trainer: Trainer) -> None:
        if trainer.world_size > 1 and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            raise ValueError(
                f"lightning_nanwatch needs torch.distributed, which {type(trainer.strategy).__name__} lacks. "
                "Choose a DDP, FSDP or model-parallel strategy, or a single device."
            )
        run_id = _RUN_IDS.setdefault(trainer, uuid.uuid4().hex)
        super().__init__(TrainerLoop(trainer), Reporter(TrainerSink(trainer)), run_id)
        self._trainer = trainer
        self._callbacks = set(map(id, internals.callbacks_of(trainer)))
        self._loaders: Loaders | None = None
        self._guard: Guard | None = None
        self._training: TrainingAdapter | None = None
        self._evaluation: EvaluationAdapter | None = None
        self._install()

    @classmethod
    def of(cls, trainer: Trainer) -> "Session":
        """For a callback's ``setup``. The first call makes it."""
        session: Session | None = internals.session_of(trainer)
        if session is not None and session.has_begun:
            session.leave()  # it is the last call's: a hook has raised in on_exception, before we could leave
            session = None
        return session or cls(trainer)

    @property
    def has_begun(self) -> bool:
        """Whether all the callbacks have been set up."""
        return self._loaders is not None

    def leave(self, error: BaseException | None = None) -> None:
        guard = self._guard
        self._guard = self._training = self._evaluation = None
        self.loop.precision.close()
        self._patches.close()
        if guard is not None and self._trainer.interrupted:
            guard.hooks.call("training_ended")
        if guard is not None:
            guard.summarizer.finish(error)
        else:
            self.reporter.finish()

    def _install(self) -> None:
        trainer, patches = self._trainer, self._patches
        replace(patches, trainer, "trainer._nanwatch", self)
        wrap(patches, trainer, "trainer.strategy.setup", self._watch_loaders)
        wrap(patches, trainer, "trainer._checkpoint_connector.restore_callbacks", self._restore_callbacks)
        wrap(patches, trainer, "trainer.fit_loop.run", self._fit_loop)
        wrap(patches, trainer, "trainer.fit_loop.on_run_start", partial(self._before, self._start_training))
        wrap(patches, trainer, "trainer.fit_loop.on_run_end", partial(self._before, self._end_training))
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            kind = "predict" if loop is trainer.predict_loop else "evaluation"
            wrap(patches, loop, f"loop._on_{kind}_start", partial(self._before, self._start_evaluation))
            wrap(patches, loop, f"loop._on_{kind}_end", partial(self._before, self._end_evaluation))
            wrap(patches, loop, f"loop._{kind}_step", self._evaluation_step)
        wrap(
            patches,
            trainer,
            "trainer._logger_connector.update_train_step_metrics",
            partial(on_the_users_row, self.reporter),
        )
        for name in ("on_exception", "teardown"):
            wrap(patches, trainer, f"trainer.strategy.{name}", self._leaving)

    def _is_active(self) -> bool:
        """False while the Tuner has taken the callbacks away, for its searches diverge on purpose."""
        return not self._callbacks.isdisjoint(map(id, internals.callbacks_of(self._trainer)))

    def _fit_loop(self, run: Callable[[], None]) -> None:
        with Patches() as patches:
            if self.options.rescues and self._loaders is not None and internals.is_finding_a_rate(self._trainer):
                arguments = self._trainer, self._loaders, self.options.detector, patches, self.reporter
                self.reporter.attempt("guarding the learning rate finder", guard_the_lr_finder, *arguments)
            run()

    def _before(self, work: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_active():
            work()
        return original(*args, **kwargs)

    def _leaving(self, original: Callable[..., None], *args: Any) -> None:
        self.leave(*args)
        original(*args)

    def _watch_loaders(self, setup: Callable[..., None], *args: Any) -> None:
        self._loaders = self._loaders or Loaders(self._trainer, self._patches, self.options.id_key)
        setup(*args)

    def _restore_callbacks(self, restore: Callable[[], None]) -> None:
        """Lightning would warn of the state of callbacks that it does not know."""
        checkpoint, trainer = internals.loaded_checkpoint(self._trainer), self._trainer
        if (states := checkpoint.get("callbacks")) is None:
            return restore()
        for part in self.hosted:
            part.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
            if state := states.get(part.state_key):
                part.load_state_dict(state)
        hosted = {part.state_key for part in self.hosted}
        checkpoint["callbacks"] = {key: state for key, state in states.items() if key not in hosted}
        try:
            restore()
        finally:
            checkpoint["callbacks"] = states

    def _start(self) -> tuple[Guard, Loaders]:
        assert self._loaders is not None
        if self._guard is None:
            trainer = self._trainer
            self.loop.start()
            self._guard = self.make_guard(partial(incident_folder, trainer), fits=trainer.state.fn == "fit")
            self._evaluation = EvaluationAdapter(self.loop, self._guard, self._loaders, self._patches, self._is_active)
            internals.send_to_parent(trainer, self._guard.ledger.for_parent)
        return self._guard, self._loaders

    def _start_training(self) -> None:
        guard, loaders = self._start()
        if self._training is None:
            self._training = TrainingAdapter(self.loop, guard, loaders, self._patches, self._is_active)
            guard_comm_hooks(guard, partial(strategies.ddp_wrapper, self._trainer))
            if guard.drops_updates:
                self.loop.checkpoints.protect(self._patches, guard, partial(self._catch_up, thorough=True))

    def _end_training(self) -> None:
        if self._training is not None:
            self._training.driver.catch_up(thorough=True, is_the_end=True)
        self._start()[0].hooks.call("training_ended")

    def _start_evaluation(self) -> None:
        self._start()
        self._catch_up(thorough=False)

    def _evaluation_step(self, step: Callable[..., Any], batch: Any, *position: Any, **kwargs: Any) -> Any:
        if self._evaluation is not None:
            self._evaluation.next_batch(*position[:2])
        return step(batch, *position, **kwargs)

    def _end_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation.loop_ended()
            self.reporter.flush()

    def _catch_up(self, *, thorough: bool) -> None:
        if self._training is not None:
            self._training.driver.catch_up(thorough=thorough)
