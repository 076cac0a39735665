"""The same guard, for a loop without a Trainer."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments
from lightning_nanwatch.integrations.plain.run import PlainRun
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.summary import RunSummary

STATE_VERSION = 1


class LoopWatch:
    """Guard a plain PyTorch or Lightning Fabric loop. ``step`` runs the forward and backward pass and the update.

    >>> model = nn.Linear(2, 1)
    >>> watch = LoopWatch(model, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> for batch in torch.ones(3, 4, 2):
    ...     loss = watch.step(lambda batch: model(batch).square().mean(), batch)
    >>> watch.incidents
    []

    Args:
        model: As the loop calls it: in its DDP wrapper, or as ``fabric.setup`` has returned it.
        optimizer: The one optimizer.
        fabric: The ``Fabric``, which then gives the precision and the loggers.
        callbacks: Those of this package, as for a Trainer. By default ``NanWatch()``.
        autocast: The dtype in which ``loss_fn`` runs.
        scaler: The ``GradScaler`` that goes with ``autocast=torch.float16``.
        clip_norm: Clip the gradients to this 2-norm.
        clip_value: Clip each of their elements to this magnitude.
        accumulate: How many batches make one update. Each loss is divided by it.
        scheduler: It is stepped after each update.
        epoch_scheduler: One that your loop steps. A rollback takes it back too.
        dataloader: The training ``DataLoader``, from which bad samples get their indices.
        logger: A ``SummaryWriter``, a logger of Lightning's, or a list of them.
        log_every_n_steps: In updates.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        fabric: Any = None,
        callbacks: Sequence[NanWatchCallback] | None = None,
        autocast: torch.dtype | None = None,
        scaler: GradScaler | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
        scheduler: Any = None,
        epoch_scheduler: Any = None,
        dataloader: Any = None,
        logger: Any = None,
        log_every_n_steps: int = 50,
    ) -> None:
        arguments.integer("log_every_n_steps", log_every_n_steps, least=1)
        given = [NanWatch()] if callbacks is None else callbacks
        if not isinstance(given, list | tuple) or not all(isinstance(one, NanWatchCallback) for one in given):
            raise ValueError(f"callbacks must be a list of callbacks of lightning_nanwatch, but is {callbacks!r}")
        parts = fabric, autocast, scaler, clip_norm, clip_value, accumulate, scheduler, epoch_scheduler
        checked = LoopArguments(model, optimizer, *parts)
        loggers = logger if isinstance(logger, list | tuple) else [logger]
        loggers = [one for one in (*loggers, *getattr(fabric, "loggers", ())) if one is not None]
        if wrong := [one for one in loggers if not hasattr(one, "log_metrics") and not hasattr(one, "add_scalar")]:
            raise ValueError(f"logger must be a SummaryWriter or a logger of Lightning's, but is {wrong[0]!r}")
        own_state = weakref.WeakMethod(self.state_dict)  # the run must not keep the watch alive
        self._run = run = PlainRun(PlainLoop(checked, lambda: own_state()()), loggers, log_every_n_steps)  # type: ignore[misc]
        for callback in given:
            callback.enter(run, "fit", given, is_new=True)
        if run.options.detector is not None and run.options.detector.save == "replay":
            raise ValueError(
                "nanwatch replay needs a LightningModule. Under LoopWatch, set NanDetector(save='report')."
            )
        run.watch(dataloader)
        self._parts = {type(part).__name__: part for part in (*given, *run.hosted)}
        weakref.finalize(self, run.close)  # for the summary, also at the interpreter's exit

    @property
    def incidents(self) -> list[Incident]:
        """One for each culprit, oldest first, and at most 100."""
        return self._run.options.ledger.incidents

    @property
    def summary(self) -> RunSummary:
        """Whether the model can be trusted, and what to change. It is current during the run, too."""
        return self._run.options.ledger.summary

    @property
    def should_stop(self) -> bool:
        """Whether the run has been given up under ``NanDetector(on_incident="stop")``."""
        return self._run.should_stop

    def step(self, loss_fn: Callable[[Any], Tensor], batch: Any, *, update_now: bool = False) -> Tensor:
        """Returns ``loss_fn(batch)``, detached. For a step that was skipped, that is the non-finite loss.

        ``loss_fn`` may be run again, on this batch or a part of it, so it has to read the data from its argument.
        ``update_now`` ends an accumulation early, as at the end of an epoch.
        """
        if not callable(loss_fn):
            raise ValueError(
                f"step takes a function from a batch to its loss, but was given a {type(loss_fn).__name__}"
            )
        return self._run.step(loss_fn, batch, update_now=update_now)

    def state_dict(self) -> dict[str, Any]:
        """Primitives only, for your checkpoint. It holds no collective, so one rank may call it alone."""
        states = {name: state for name, part in self._parts.items() if (state := part.state_dict())}
        counts = {"steps": self._run.loop.step, "batches": self._run.batches_seen}
        lowered = {saved_lr.KEY: edits} if (edits := self._run.saved_lr_edits()) else {}
        return {"version": STATE_VERSION, **counts, "callbacks": states, **lowered}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict["version"] > STATE_VERSION:
            raise ValueError("This state is from a newer release of LoopWatch. Upgrade lightning_nanwatch.")
        self._run.resume(state_dict["steps"], state_dict["batches"])
        for name in self._parts.keys() & state_dict["callbacks"]:
            self._parts[name].load_state_dict(state_dict["callbacks"][name])
            self._parts[name].resume(self._run)
        if self._run.options.lr_cap.rates:
            self._run.resume_schedule(state_dict.get(saved_lr.KEY, []))

    def close(self) -> None:
        """Check the last update, give the summary, and let go of the optimizer and the dataloader. On all ranks."""
        self._run.catch_up()
        self._run.close()

    def __enter__(self) -> "LoopWatch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._run.catch_up()
        self._run.close(error)
