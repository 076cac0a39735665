"""What all the callbacks have in common: how they join a run, and the formats of their state and their pickles."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.callbacks import old_pickles
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.integrations.lightning.flavours import Callback
from lightning_nanwatch.integrations.lightning.internals import callbacks_of
from lightning_nanwatch.integrations.lightning.session import Session
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.replay.loop import Loop

_NOT_PICKLED = ("log", "log_dict", "_run_id", "_is_loaded")  # Lightning sets the first two on each callback


class NanWatchCallback(Callback):
    """A subclass with state calls ``_reset`` in its constructor."""

    _KEPT_IN_STATE: tuple[str, ...] = ()
    """The attributes that ``_reset`` sets, and that a pickle holds as ``_state`` instead."""
    _VERSION = 1
    """Of the format of ``_state``, in checkpoints and in pickles."""
    _run_id: str | None = None
    """Of the Trainer or the loop that it was last given to."""
    _is_loaded = False
    """Whether its state has been loaded for a run that has yet to start."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.enter(Session.of(trainer), stage, callbacks_of(trainer), is_new=stage == "fit" and not trainer.global_step)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Only Hugging Face's Trainer calls this, and the next."""
        name = type(self).__name__
        raise TypeError(
            f"{name} is no callback for a transformers.Trainer, whose callbacks cannot stop an update. Take it out of "
            f"callbacks=, and call lightning_nanwatch.watch_hf_trainer(trainer, callbacks=[{name}()]) before train()."
        )

    on_train_begin = on_init_end

    def enter(self, run: Setup, stage: str, given: Sequence[object], *, is_new: bool) -> None:
        """Internal. ``given`` are the run's callbacks. ``is_new``: it trains from its first step, or a checkpoint."""
        name, reason, asked_for = type(self).__name__, self._why_not(run.loop), self not in run.hosted
        if is_new:
            self._begin_training(is_reused=run.run_id != self._run_id and not self._is_loaded)
        self._run_id = run.run_id
        if reason is not None and asked_for:
            raise ValueError(f"{name} does not work in this set-up: {reason}.")

        def plugins(guard: Guard) -> Iterable[Plugin]:
            self._is_loaded = False
            return () if reason else self._plugins(guard, stage, asked_for=asked_for)

        run.add(dict if reason else self._options, plugins)
        if reason is None:
            self.resume(run)
        else:
            run.reporter.say_once(f"without {name}", f"NanWatch leaves {name} out: {reason}.")

    def resume(self, run: Setup) -> None:
        """Internal. Put into force the state that it has."""

    def _begin_training(self, *, is_reused: bool) -> None:
        """Forget what holds for the last run alone. It ``is_reused`` for another model in a sweep, for example."""
        if is_reused:
            self._reset()

    def _why_not(self, loop: Loop) -> str | None:
        """Why it cannot work in this set-up, and what to do. That is an error only if it was asked for by name."""
        return None

    def _options(self) -> dict[str, Any]:
        """Fields of ``RunOptions``."""
        return {}

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterable[Plugin]:
        """When the first loop starts. It was not ``asked_for`` if it came with ``NanWatch``."""
        return ()

    def _reset(self) -> None:
        """Set the state to that of a new callback."""

    def _state(self) -> dict[str, Any]:
        """Primitives only. It gets published: no source text, sample values, host names or absolute paths."""
        return {}

    def _load(self, state: Mapping[str, Any]) -> None:
        pass

    def _has_acted(self) -> bool:
        return any(self._state().values())

    def state_dict(self) -> dict[str, Any]:
        """Empty while nothing has happened, so that a healthy run's checkpoints hold no trace of us."""
        return {"version": self._VERSION, **self._state()} if self._has_acted() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version", self._VERSION) > self._VERSION:
            raise ValueError(
                f"This checkpoint holds {type(self).__name__} state in format {state_dict['version']}, and this "
                f"release reads up to {self._VERSION}. Upgrade lightning_nanwatch."
            )
        self._load(state_dict)
        self._is_loaded = True

    def __getstate__(self) -> dict[str, Any]:
        attributes = {
            name: value for name, value in vars(self).items() if name not in self._KEPT_IN_STATE + _NOT_PICKLED
        }
        stored = {"pickle_version": self._VERSION, "attributes": attributes, "state": self._state()}
        return stored | {"is_loaded": self._is_loaded}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "pickle_version" not in stored:
            stored = old_pickles.migrate(type(self), stored)
        if stored["pickle_version"] > self._VERSION:
            raise ValueError(f"This {type(self).__name__} was pickled by a newer release. Upgrade lightning_nanwatch.")
        self._reset()
        vars(self).update(stored["attributes"], _is_loaded=stored.get("is_loaded", True))
        if stored["state"]:
            self._load(stored["state"])


def checked_callbacks(callbacks: object) -> list[NanWatchCallback]:
    """For a loop that is given them as an argument."""
    if not isinstance(callbacks, list | tuple) or not all(isinstance(one, NanWatchCallback) for one in callbacks):
        raise ValueError(f"callbacks must be a list of callbacks of lightning_nanwatch, but is {callbacks!r}")
    if any(getattr(callback, "save", None) == "replay" for callback in callbacks):
        raise ValueError("nanwatch replay needs a LightningModule. Here, set NanDetector(save='report').")
    return list(callbacks)
