"""Put the check before every update, whichever way it is reached, and keep a dropped one from happening."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import with_inner_optimizers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.lightning.patch_table import wrap

eager = torch.compiler.disable
"""In manual optimisation our wrappers are called from within a step that may be compiled."""


class _Dropped(Exception):
    """Leaves the optimizer's closure, so that neither clipping nor the update nor the scaler's bookkeeping happens."""


class Updates:
    def __init__(
        self, trainer: Trainer, guard: Guard, on_drop: Callable[[], None], survives: Callable[[Exception], bool]
    ) -> None:
        """``survives`` is asked about an exception between the backward pass and the check."""
        self.is_watching = False
        """Whether a guarded batch is running."""
        self._trainer, self._guard, self._on_drop, self._survives = trainer, guard, on_drop, survives
        self._in_strategy_step = False
        self._drops: dict[int, bool] = {}
        """For the optimizers that have been checked since the last backward pass, whether they may not step."""
        self.gradients_changed = self._drops.clear
        self.has_ended: bool | None = None
        """Whether the optimizer step is over. ``None``, since Lightning knows that."""
        self._scaler: Any = None

    def install(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.strategy.optimizer_step", eager(self._optimizer_step))
        # These catch a plugin, an override or a manual step that goes past Lightning's own way to the update.
        for optimizer in self._trainer.optimizers:
            for member in filter(torch_internals.takes_step_hooks, with_inner_optimizers(optimizer)):
                before, after = (eager(functools.partial(each, optimizer)) for each in (self._before, self._after))
                patches.callback(member.register_step_pre_hook(before).remove)
                patches.callback(member.register_step_post_hook(after).remove)

    def install_in_plugin(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.precision_plugin._clip_gradients", eager(self._clip))

    def _optimizer_step(
        self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self.is_watching:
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
            is_unchecked = bool(results) and id(optimizer) not in self._drops
            if not isinstance(error, _Dropped) and not (is_unchecked and self._survives(error)):
                raise
            if scaler is not None:
                torch_internals.forget_scaler_step(scaler)
            return results[-1] if results else None
        finally:
            self._in_strategy_step = False
        self._guard.after_update(optimizer)
        return output

    def _clip(self, clip: Callable[..., None], module: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if self._in_strategy_step and self._check(optimizer, self._scaler):
            raise _Dropped
        clip(module, optimizer, *args, **kwargs)

    def _before(self, outer: Optimizer, member: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_watching or hasattr(member, "found_inf"):  # then its gradients are still scaled
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._ensure_checked(outer)
            return None

        def checked() -> Any:
            result = closure()
            if self._drops.get(id(outer)) is not False:
                self._ensure_checked(outer)
            return result

        return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": checked})

    def _after(self, outer: Optimizer, member: Optimizer, args: Any, kwargs: Any) -> None:
        if self.is_watching and not self._in_strategy_step:
            self._guard.after_update(outer)

    def _ensure_checked(self, optimizer: Optimizer) -> None:
        drops = self._drops[id(optimizer)] if id(optimizer) in self._drops else self._check(optimizer, None)
        if drops and self._in_strategy_step:
            raise _Dropped
        if drops:  # without gradients an optimizer does nothing
            optimizer.zero_grad(set_to_none=True)

    def _check(self, optimizer: Optimizer, scaler: Any) -> bool:
        drops = self._drops[id(optimizer)] = self._guard.before_update(optimizer, scaler)[0].drop
        if drops:
            self._on_drop()
        return drops
