"""Put the check before every update, whichever way it is reached, and keep a dropped one from happening."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import hold_schedulers, with_inner_optimizers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.lightning.patch_table import wrap

eager = torch.compiler.disable
"""In manual optimization our wrappers are called from within a step that may be compiled."""


class _Dropped(Exception):
    """Leaves the optimizer's closure, so that neither clipping nor the update nor the scaler's bookkeeping happens."""


class Updates:
    has_ended: bool | None = None
    """Whether the optimizer step is over. ``None``, since Lightning knows that."""

    def __init__(self, trainer: Trainer, guard: Guard, driver: StepDriver) -> None:
        self._trainer, self._guard, self._driver = trainer, guard, driver
        self._in_strategy_step = False
        self._drops: dict[int, bool] = {}
        """For the optimizers that have been checked since the last backward pass, whether they may not step."""
        self.gradients_changed = self._drops.clear
        self._scaler: GradScaler | None = None

    def install(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.strategy.optimizer_step", eager(self._optimizer_step))
        # These catch a plugin, an override or a manual step that goes past Lightning's own way to the update.
        for optimizer in self._trainer.optimizers:
            for member in filter(torch_internals.takes_step_hooks, with_inner_optimizers(optimizer)):
                patches.callback(member.register_step_pre_hook(eager(partial(self._before, optimizer))).remove)
                patches.callback(member.register_step_post_hook(eager(partial(self._after, optimizer))).remove)

    def clip(self, clip: Callable[..., None], module: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if self._in_strategy_step and self._check(optimizer, self._scaler):
            raise _Dropped
        clip(module, optimizer, *args, **kwargs)

    def _optimizer_step(
        self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._driver.is_running:
            return step(optimizer, closure, *args, **kwargs)
        results = []

        def remembering() -> Any:
            results.append(closure())
            return results[-1]

        self._in_strategy_step = True
        self._scaler = scaler = self._guard.loop.scaler
        self._drops.pop(id(optimizer), None)
        try:
            output = step(optimizer, remembering, *args, **kwargs)
        except Exception as error:
            may_go_on = bool(results) and id(optimizer) not in self._drops and not self._guard.loop.traits.is_manual
            if not isinstance(error, _Dropped) and not (may_go_on and self._driver.handle(error, "update")):
                raise
            if scaler is not None:
                torch_internals.forget_scaler_step(scaler)
            return results[-1] if results else None
        finally:
            self._in_strategy_step = False
        self._guard.after_update(optimizer)
        return output

    def _before(self, outer: Optimizer, member: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._driver.is_running or hasattr(member, "found_inf"):  # then its gradients are still scaled
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._ensure_checked(outer)

        def checked() -> Any:
            result = closure()
            if self._drops.get(id(outer)) is not False:
                self._ensure_checked(outer)
            return result

        return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": checked})

    def _after(self, outer: Optimizer, member: Optimizer, args: Any, kwargs: Any) -> None:
        if self._driver.is_running and not self._in_strategy_step:
            self._guard.after_update(outer)

    def _ensure_checked(self, optimizer: Optimizer) -> None:
        drops = self._drops[id(optimizer)] if id(optimizer) in self._drops else self._check(optimizer, None)
        if drops and self._in_strategy_step:
            raise _Dropped
        if drops:  # without gradients an optimizer does nothing
            optimizer.zero_grad(set_to_none=True)

    def _check(self, optimizer: Optimizer, scaler: GradScaler | None) -> bool:
        drops = self._drops[id(optimizer)] = self._guard.before_update(optimizer, scaler)[0].drop
        if drops and self._guard.loop.traits.is_manual and self._driver.holds_schedulers:
            is_last = self._trainer.is_last_batch  # there the user's step may be the epoch's
            held = [config for config in self._trainer.lr_scheduler_configs if config.interval == "step" or not is_last]
            hold_schedulers(self._driver.patches, [config.scheduler for config in held])
        return drops
