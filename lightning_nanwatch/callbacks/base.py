"""What all the callbacks have in common: how they join a run, and the formats of their state and their pickles."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.lightning.flavours import Callback
from lightning_nanwatch.integrations.lightning.internals import callbacks_of
from lightning_nanwatch.integrations.lightning.session import Session
from lightning_nanwatch.integrations.setup import Setup

_BOUND_TO_THE_MODEL = ("log", "log_dict")  # Lightning sets them on each callback


class NanWatchCallback(Callback):
    """A subclass calls ``_forget`` in its constructor."""

    _KEPT_IN_STATE: tuple[str, ...] = ()
    """The attributes that ``_forget`` sets, and that a pickle holds as ``_state`` instead."""
    _VERSION = 1
    """Of the format of ``_state``, in checkpoints and in pickles."""
    _run_id: str | None = None
    """Of the Trainer or the loop that it was last given to."""
    _is_loaded = False
    """Whether its state has been loaded for a run that has yet to start."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.enter(Session.of(trainer), stage, callbacks_of(trainer), is_new=stage == "fit" and not trainer.global_step)

    def enter(self, session: Setup, stage: str, given: Sequence[object], *, is_new: bool) -> None:
        """Internal. ``given`` are the run's callbacks. ``is_new``: it trains from its first step, or a checkpoint."""
        name, reason = type(self).__name__, self._why_not(session)
        if is_new and session.run_id != self._run_id and not self._is_loaded:
            self._start_afresh()
        if is_new:
            self._begin_anew()
        self._run_id = session.run_id
        session.joiners.append(lambda guard: vars(self).update(_is_loaded=False))
        if reason is None:
            self._bring(session)
            session.joiners.append(lambda guard: self._join(guard, stage, asked_for=not session.is_hosted(self)))
        elif session.is_hosted(self):
            session.reporter.say_once(f"without {name}", f"NanWatch leaves {name} out: {reason}.")
        else:
            raise ValueError(f"{name} does not work in this set-up: {reason}.")

    def resume(self, session: Setup) -> None:
        """Internal. Put into force the state that has just been loaded."""

    def _start_afresh(self) -> None:
        """It is reused for another model, as in a sweep or in cross-validation."""
        self._forget()

    def _begin_anew(self) -> None:
        """Forget what holds for the last run's data or rate alone."""

    def _why_not(self, session: Setup) -> str | None:
        """Why it cannot work in this set-up, and what to do. That is an error only if it was asked for by name."""
        return None

    def _bring(self, session: Setup) -> None:
        """Whatever has to be known before the model is set up."""

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        """Add remedies or monitors, when the first loop starts."""

    def _forget(self) -> None:
        """Set the state to that of a new callback."""

    def _state(self) -> dict[str, Any]:
        """Primitives only. It gets published: no source text, sample values, host names or absolute paths."""
        return {}

    def _load(self, state: Mapping[str, Any]) -> None:
        pass

    def _from_unversioned_pickle(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take release 0.1.0's private attributes out, and return the state that they held."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        left_out = (*self._KEPT_IN_STATE, *_BOUND_TO_THE_MODEL, "_run_id", "_is_loaded")
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        stored = {"pickle_version": self._VERSION, "attributes": attributes, "state": self._state()}
        return stored | {"is_loaded": self._is_loaded}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored.get("pickle_version", self._VERSION) > self._VERSION:
            raise ValueError(f"This {type(self).__name__} was pickled by a newer release. Upgrade lightning_nanwatch.")
        attributes = dict(stored["attributes"] if "pickle_version" in stored else stored)
        state = stored["state"] if "pickle_version" in stored else self._from_unversioned_pickle(attributes)
        self._forget()
        vars(self).update(attributes, _is_loaded=stored.get("is_loaded", True))
        if state:
            self._load(state)


class StatefulCallback(NanWatchCallback):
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

    def _has_acted(self) -> bool:
        return any(self._state().values())
