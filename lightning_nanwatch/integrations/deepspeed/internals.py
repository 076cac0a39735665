"""Every name of DeepSpeed's optimizers that this package touches. DeepSpeed itself is imported only if it is in use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.patches import Patches

_STAGE_3_CHECK = "_overflow_check_and_loss_scale_update"


def prepare(patches: Patches, engine: Any) -> None:
    """Have ZeRO skip non-finite gradients in every dtype, and leave it to us when to give up."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "check_grad_overflow"):
        patches.set(optimizer, "check_grad_overflow", True)
    if hasattr(optimizer, _STAGE_3_CHECK):

        def check_as_float16(check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Stage 3 has no switch for it, and asks ``has_overflow`` only if this is its dtype."""
            with Patches() as meanwhile:
                meanwhile.set(optimizer, "dtype", torch.float16)
                return check(*args, **kwargs)

        patches.wrap(optimizer, _STAGE_3_CHECK, check_as_float16)
    if hasattr(getattr(optimizer, "loss_scaler", None), "raise_error_at_min_scale"):
        patches.set(optimizer.loss_scaler, "raise_error_at_min_scale", False)


def checks_gradients(engine: Any) -> bool:
    """If not, they are ordinary ``.grad`` tensors, and unscaled."""
    return bool(engine.zero_optimization() or engine.fp16_enabled())


def missing_for_veto(engine: Any) -> list[str]:
    """The names that ``veto`` relies on, and that this engine's optimizer lacks."""
    if engine.zero_optimization_stage() == 3:
        needed = ["has_overflow", "_update_scale", "dtype", _STAGE_3_CHECK]
    elif _skips_on_overflow(engine):
        needed = ["_update_scale"]
    else:
        needed = ["step"]
    return [name for name in needed if not hasattr(engine.optimizer, name)]


def veto(patches: Patches, engine: Any) -> None:
    """Until ``patches`` close, ``engine.step()`` clears the gradients, and changes neither weights nor loss scale."""
    optimizer = engine.optimizer
    if _skips_on_overflow(engine):
        patches.set(optimizer, "has_overflow", lambda *args, **kwargs: True)
        patches.set(optimizer, "_update_scale", lambda *args, **kwargs: None)
    else:
        patches.set(optimizer, "step", lambda *args, **kwargs: None)


def heeded_veto(engine: Any) -> bool:
    """After a vetoed ``engine.step()``. A subclass of ZeRO's optimizers need not ask ``has_overflow``."""
    return overflowed(engine) or not _skips_on_overflow(engine)


def overflowed(engine: Any) -> bool:
    return bool(getattr(engine.optimizer, "overflow", False))


def loss_scale(engine: Any) -> float | None:
    return float(engine.optimizer.cur_scale) if engine.fp16_enabled() and engine.zero_optimization() else None


def scaler_state(engine: Any) -> dict[str, Any]:
    """Like a ``GradScaler``'s. At DeepSpeed's own floor the scale is given as 1, since it can fall no further."""
    if not engine.fp16_enabled():
        return {"scale": 1.0}
    scaler = _scaler(engine)
    floor = getattr(scaler, "min_scale", getattr(scaler, "min_loss_scale", 1.0))
    kept = {key: getattr(scaler, key) for key in ("cur_scale", "cur_hysteresis") if key in vars(scaler)}
    return {"scale": 1.0 if scaler.cur_scale <= floor else float(scaler.cur_scale), "kept": kept}


def load_scaler_state(engine: Any, state: dict[str, Any]) -> None:
    if "kept" in state:
        vars(_scaler(engine)).update(state["kept"])


def full_gradient(parameter: Tensor) -> Tensor | None:
    """Gathered from all ranks, and still scaled."""
    from deepspeed.utils import safe_get_full_grad

    return safe_get_full_grad(parameter)  # type: ignore[no-any-return,unused-ignore]


def _skips_on_overflow(engine: Any) -> bool:
    """ZeRO has buffers to reset in its ``step``, which therefore cannot be left out."""
    return bool(engine.zero_optimization()) and hasattr(engine.optimizer, "has_overflow")


def _scaler(engine: Any) -> Any:
    optimizer = engine.optimizer
    return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)
