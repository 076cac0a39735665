"""The update of a hand-written loop: unscale, check, clip and step, for one optimizer or several."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.plain import accelerator
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.numerics.norms import sum_of_squares


class Updates:
    def __init__(self, loop: PlainLoop, guard: Guard) -> None:
        self._loop, self._guard, self._given = loop, guard, loop.given

    def apply(self, chosen: Sequence[int], scaler: GradScaler | None) -> None:
        """``chosen`` are the positions of the optimizers that step."""
        given = self._given
        with Patches() as patches:
            if given.accelerator is not None:
                accelerator.prepare_update(patches, given.accelerator, [given.optimizers[at] for at in chosen], scaler)
            if scaler is not None:
                for index in chosen:
                    scaler.unscale_(self._loop.optimizers[index])
                # The optimizers of Fabric and accelerate would update it after each one's step.
                patches.set(scaler, "update", lambda: None)
            was_dropped = self._step_each(chosen, scaler)
        if scaler is not None and was_dropped:
            torch_internals.forget_scaler_step(scaler)
        elif scaler is not None:
            scaler.update()

    def _step_each(self, chosen: Sequence[int], scaler: GradScaler | None) -> bool:
        """Returns whether the update was dropped."""
        given, guard, norm = self._given, self._guard, None
        for turn, index in enumerate(self._non_finite_first(chosen) if len(chosen) > 1 else chosen):
            optimizer = self._loop.optimizers[index]
            verdict = guard.before_update(optimizer, scaler)[0]
            if verdict.drop:
                return True
            if turn == 0 and (given.clip_value is not None or given.clip_norm is not None):
                norm = self._clip_values(chosen)
            if norm is not None and given.clip_norm is not None:
                nn.utils.clip_grads_with_norm_(self._first_owned_by(index, chosen), given.clip_norm, norm)
            if scaler is None or given.optimizers[index] is not optimizer:  # a wrapper sees to its scaler
                given.optimizers[index].step()
            else:
                scaler.step(optimizer)
            guard.after_update(optimizer)
            if len(chosen) > 1 and verdict.overflow and norm is not None and math.isnan(norm):
                break  # clipping would carry this one's overflow into the others, past the scaler
        return False

    def _non_finite_first(self, chosen: Sequence[int]) -> Sequence[int]:
        """The guard checks each optimizer just before its step, and none is to step if another's check will fail."""
        ranks = self._loop.ranks

        def later_sums() -> Tensor:
            gradients = [gradients_in(self._loop.optimizers[index]) for index in chosen[1:]]
            return torch.stack([sum_of_squares(own, ranks.device).float() for own in gradients])

        sums = self._guard.reporter.attempt("summing a step", later_sums)
        totals = ranks.mean(torch.zeros(len(chosen) - 1, device=ranks.device) if sums is None else sums).tolist()
        suspects = [index for index, total in zip(chosen[1:], totals, strict=True) if not math.isfinite(total)]
        return [*suspects, *(index for index in chosen if index not in suspects)]

    def _clip_values(self, chosen: Sequence[int]) -> Tensor | None:
        """Returns the norm by which all of these optimizers' gradients are then to be clipped."""
        parameters = [param for index in chosen for param in parameters_in(self._loop.optimizers[index])]
        if len(chosen) > 1:  # a loop clips model.parameters(), and a sum's last bit depends on its order
            order = {id(param): at for at, param in enumerate(self._guard.tracker.parameters.values())}
            parameters = sorted(dict.fromkeys(parameters), key=lambda param: order.get(id(param), len(order)))
        if self._given.clip_value is not None:
            nn.utils.clip_grad_value_(parameters, self._given.clip_value)
        if self._given.clip_norm is None:
            return None
        return nn.utils.get_total_norm([param.grad for param in parameters if param.grad is not None])

    def _first_owned_by(self, index: int, chosen: Sequence[int]) -> list[Tensor]:
        """A parameter that two optimizers share is clipped once."""
        optimizers = self._loop.optimizers
        earlier = {id(param) for other in chosen[: chosen.index(index)] for param in parameters_in(optimizers[other])}
        return [param for param in parameters_in(optimizers[index]) if id(param) not in earlier]
