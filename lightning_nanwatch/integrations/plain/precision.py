"""The precision of a loop without a Trainer: an autocast dtype and a scaler, or Fabric's plugin."""

import contextlib
import copy
from typing import Any

import torch
from lightning.fabric import plugins
from torch import Tensor
from torch.amp import GradScaler

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments
from lightning_nanwatch.numerics.value_range import HALF_DTYPES
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.replay.loop import Precision
from lightning_nanwatch.replay.upcast import PrecisionSetting

_BY_PREFIX = {"16": torch.float16, "bf16": torch.bfloat16}


class PlainPrecision(Precision):
    def __init__(self, given: LoopArguments, ranks: Ranks) -> None:
        module, fabric, self._outermost = given.bare_model, given.fabric, given.model
        self._module, self._device, self._fabric = module, ranks.device, fabric
        self._autocast, self._scaler, self._layers = given.autocast, given.scaler, tuple[str, ...]()
        weights = sorted(module.parameters(), key=lambda param: not param.requires_grad)
        self._layer_patches, self._weights, self._modules = Patches(), weights[0].dtype, tuple[str, ...]()
        self._optimizers, self._is_wrapped = given.bare_optimizers, bool(given.wrappers)
        self._is_sharded = given.is_sharded
        if fabric is not None:
            name = str(fabric.strategy.precision.precision)
            self._autocast = _BY_PREFIX[name.partition("-")[0]] if name.endswith("mixed") else None
            self._scaler = getattr(fabric.strategy.precision, "scaler", None)
        self.ask_devices(ranks)

    @property
    def setting(self) -> PrecisionSetting:
        return PrecisionSetting(
            self._weights if self.has_half_weights else self._autocast or torch.float32, self._layers, self._modules
        )

    @property
    def has_half_weights(self) -> bool:
        return self._weights in HALF_DTYPES and self._autocast is None

    @property
    def can_widen(self) -> bool:
        """A sharded model has no place for float32 copies of its weights."""
        return super().can_widen and not (self._is_sharded and self.has_half_weights)

    @property
    def why_fixed(self) -> str | None:
        if self.has_half_weights:
            return "this loop's weights are 16-bit, and stay so. Keep them in float32, with mixed precision"
        return None

    @property
    def scaler(self) -> GradScaler | None:
        return self._scaler if self._scaler is not None and self._scaler.is_enabled() else None

    def half_modules(self) -> tuple[str, ...]:
        """The loop's own DDP wrapper would stop reducing the gradients of weights that change their dtype."""
        names = () if self.has_half_weights or self._is_sharded else tuple(upcast.half_modules(self._module))
        weights = (param for module in upcast.modules_named(self._module, names) for param in module.parameters())
        return () if self._is_wrapped and any(param.requires_grad for param in weights) else names

    def switch(self, setting: PrecisionSetting) -> None:
        self.close()
        setting = setting.with_modules(self._modules)
        self._modules = setting.modules
        upcast.widen_weights(upcast.modules_named(self._module, setting.modules), self._optimizers)
        if setting.dtype != (self._autocast or torch.float32):
            self._scaler = None
            if self._fabric is not None:
                self._plug_in(self._plugin_for(setting))
        self._autocast, self._layers = None if setting.dtype == torch.float32 else setting.dtype, setting.layers
        if setting.layers or setting.modules:
            torch.compiler.reset()  # compiled code would not notice a module's new forward
        upcast.widen_layers(self._layer_patches, self._module, setting, self._device)

    def close(self) -> None:
        self._layer_patches.close()

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Fabric's module enters its own."""
        if self._fabric is not None or self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._autocast)

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._fabric is not None:
            self._fabric.backward(loss, **options)
        else:
            (loss if self.scaler is None else self.scaler.scale(loss)).backward(**options)

    def override(self, patches: Patches, setting: PrecisionSetting | None) -> None:
        """For a replay, until ``patches`` close: this setting or the present one, and no GradScaler."""
        patches.set(self, "_scaler", None)
        if self._fabric is not None:
            patches.callback(self._plug_in, self._fabric.strategy.precision)
            self._plug_in(self._plugin_for(setting))
        if setting is not None:
            upcast.widen_for_a_replay(patches, self._module, setting, self._device)
            if self.has_half_weights:
                patches.enter_context(upcast.wide_buffers(self._module))
            patches.set(self, "_autocast", None if setting.dtype == torch.float32 else setting.dtype)

    def _plug_in(self, plugin: Any) -> None:
        self._fabric.strategy.precision = plugin
        if "_precision" in vars(self._outermost):  # before Lightning 2.3, Fabric's module keeps its own
            vars(self._outermost)["_precision"] = plugin

    def _plugin_for(self, setting: PrecisionSetting | None) -> Any:
        if setting is not None and setting.dtype == torch.float32:
            return plugins.Precision()
        if setting is None:
            plugin = copy.copy(self._fabric.strategy.precision)
        else:
            unused = GradScaler(self._device.type, enabled=False) if setting.dtype == torch.float16 else None
            plugin = plugins.MixedPrecision(setting.precision, self._device.type, unused)  # type: ignore[arg-type]
        if hasattr(plugin, "scaler"):
            plugin.scaler = None
        return plugin
