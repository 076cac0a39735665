"""The same guard, for a loop without a Trainer."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback, checked_callbacks
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments, as_list
from lightning_nanwatch.integrations.plain.run import PlainRun
from lightning_nanwatch.summary import RunSummary

T = TypeVar("T")


class LoopWatch:
    """NanWatch for a plain PyTorch, Fabric or accelerate loop. ``step`` runs forward, backward and the update.

    >>> model = nn.Linear(2, 1)
    >>> watch = LoopWatch(model, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> for batch in torch.ones(3, 4, 2):
    ...     loss = watch.step(lambda batch: model(batch).square().mean(), batch)
    >>> watch.incidents
    []

    Args:
        model: As the loop calls it: in its DDP wrapper, or as ``fabric.setup`` or ``accelerator.prepare`` has returned
            it. Several go into one ``nn.ModuleDict``.
        optimizer: One, or a list.
        fabric: The ``Fabric``, which then gives the precision and the loggers.
        accelerator: The ``Accelerator``, which then gives the precision and the gradient accumulation.
        also_restore: Objects with a ``state_dict``, such as an EMA, that a rollback is to restore too.
        callbacks: Callbacks of this package, as for a Trainer. By default ``[NanWatch()]``.
        autocast: ``torch.float16`` or ``torch.bfloat16``, for AMP. Take your own ``autocast`` block out.
        scaler: The ``GradScaler`` that goes with ``autocast=torch.float16``.
        clip_norm: Clip the gradients to this 2-norm.
        clip_value: Clip each element of the gradients to this magnitude.
        accumulate: Gradient accumulation: how many batches make one update. Each loss is divided by it.
        scheduler: A learning-rate scheduler, or a list. ``LoopWatch`` steps each after its optimizer's update.
        epoch_scheduler: A scheduler that your loop steps itself, or a list. A rollback restores them too.
        dataloader: The training ``DataLoader``, from which bad samples get their indices.
        logger: A ``SummaryWriter``, a logger of Lightning's, or a list of them.
        log_every_n_steps: How often to log, in optimizer updates.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        fabric: Any = None,
        accelerator: Any = None,
        also_restore: Any = (),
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
        callbacks = checked_callbacks([NanWatch()] if callbacks is None else callbacks)
        given = LoopArguments(
            model,
            as_list(optimizer),
            fabric=fabric,
            accelerator=accelerator,
            autocast=autocast,
            scaler=scaler,
            clip_norm=clip_norm,
            clip_value=clip_value,
            accumulate=accumulate,
            schedulers=as_list(scheduler),
            epoch_schedulers=as_list(epoch_scheduler),
            also_restore=as_list(also_restore),
        )
        given.check()
        loggers = [*as_list(logger), *getattr(fabric, "loggers", ())]
        if wrong := [one for one in loggers if not hasattr(one, "log_metrics") and not hasattr(one, "add_scalar")]:
            raise ValueError(f"logger must be a SummaryWriter or a logger of Lightning's, but is {wrong[0]!r}")
        self._run = run = PlainRun(given, loggers, log_every_n_steps)
        run.enter(callbacks, "fit")
        run.watch(dataloader)
        weakref.finalize(self, run.close)  # for the summary, also at the interpreter's exit

    @property
    def incidents(self) -> list[Incident]:
        """One for each operator or tensor that has made a step fail, oldest first."""
        return self._run.options.ledger.incidents

    @property
    def summary(self) -> RunSummary:
        """Whether the model can be trusted, and what to change. It is current during the run, too."""
        return self._run.options.ledger.summary

    @property
    def should_stop(self) -> bool:
        """Whether the run has been given up under ``NanDetector(on_incident="stop")``."""
        return self._run.should_stop

    def step(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        *,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        update_now: bool = False,
    ) -> Any:
        """Train on one batch, and return ``loss_fn(batch)`` with the loss detached. A skipped step's is NaN or Inf.

        Args:
            loss_fn: It returns the loss, or ``(loss, extra)``. It may be run again, on this batch or a part of it, so
                it has to read the data from its argument.
            batch: Tensors, in any nesting.
            optimizer: The optimizer, or a list, that this loss is for, as in a GAN. By default all of them step.
            update_now: End a gradient accumulation early, as at the end of an epoch.
        """
        _check_function("step", loss_fn)
        return self._run.step(loss_fn, batch, optimizer, update_now=update_now)

    def evaluate(self, fn: Callable[[Any], T], batch: Any) -> T:
        """Returns ``fn(batch)``, run without gradients and in the loop's precision. Call ``model.eval()`` yourself.

        A non-finite result is diagnosed. ``fn`` may then be run again, in a wider precision or without bad samples.
        """
        _check_function("evaluate", fn)
        return self._run.evaluate(fn, batch)

    def state_dict(self) -> dict[str, Any]:
        """What to put into your checkpoint. It holds no tensors, and one rank may call it alone."""
        return self._run.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from what ``state_dict`` returned. Call it before the first step."""
        self._run.load_state_dict(state_dict)

    def close(self) -> None:
        """Check the last update, print the summary, and release the optimizer and the dataloader. All ranks call it."""
        self._run.catch_up()
        self._run.close()

    def __enter__(self) -> "LoopWatch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._run.catch_up()
        self._run.close(error)


def _check_function(method: str, function: object) -> None:
    if not callable(function):
        raise ValueError(f"{method} takes a function from a batch to its loss, but got a {type(function).__name__}")
