"""Change the precision of a running Trainer for one step, or for good."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations.lightning import strategies
from lightning_nanwatch.integrations.lightning.flavours import is_a, package_of
from lightning_nanwatch.integrations.lightning.patch_table import replace
from lightning_nanwatch.integrations.master_weights import master_weights_fit
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.replay.loop import Precision
from lightning_nanwatch.replay.upcast import PrecisionSetting, widened

STEP_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}
_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16}


class TrainerPrecision(Precision):
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self.layers: tuple[str, ...] = ()
        self.modules: tuple[str, ...] = ()
        self._trainer, self._ranks = trainer, ranks
        self._layer_patches, self._plugin_patches = Patches(), Patches()
        self._patch_plugin: Callable[[Patches], None] = lambda patches: None

    @property
    def name(self) -> str:
        return str(self._trainer.precision)

    @property
    def setting(self) -> PrecisionSetting:
        """Anything wider than 16 bits counts as float32."""
        return PrecisionSetting(_DTYPES.get(self.name.partition("-")[0], torch.float32), self.layers, self.modules)

    @property
    def has_half_weights(self) -> bool:
        casts_anyway = strategies.casts_weights(self._trainer) and self.setting.dtype != torch.float32
        return self.name.endswith("16-true") or casts_anyway

    @property
    def can_widen(self) -> bool:
        """FSDP casts the weights that it gathers by itself, and has no place for stand-ins."""
        strategy = self._trainer.strategy
        return not (is_a(strategy, "FSDPStrategy") or is_a(strategy, "ModelParallelStrategy") and self.has_half_weights)

    @property
    def why_fixed(self) -> str | None:
        plugin = self._trainer.precision_plugin
        if is_a(plugin, "MixedPrecision", "HalfPrecision") and self.can_widen:
            return None
        return f"it cannot replace {type(plugin).__name__} in mid-run. Choose a wider precision at the start"

    def half_modules(self) -> tuple[str, ...]:
        traits = strategies.traits_of(self._trainer)
        is_usual = self.name == self.setting.precision and not (traits.shards_the_model or traits.keeps_weights)
        return tuple(upcast.half_modules(self._trainer.lightning_module)) if is_usual else ()

    def override(self, patches: Patches, setting: PrecisionSetting, hook: str) -> None:
        """Until ``patches`` close, ``hook`` runs in this setting. 16-bit parameters and batches are the caller's."""
        module, device = self._trainer.lightning_module, self._ranks.device
        context = functools.partial(setting.autocast, device)
        replace(patches, self._trainer.precision_plugin, f"plugin.{STEP_CONTEXTS[hook]}", context)
        upcast.widen_for_a_replay(patches, module, setting, device)
        if self.has_half_weights:
            patches.enter_context(upcast.wide_buffers(module))

    def keep_patched(self, patch_plugin: Callable[[Patches], None]) -> None:
        """Apply ``patch_plugin`` to the precision plugin, and to each that takes its place."""
        self._patch_plugin = patch_plugin
        patch_plugin(self._plugin_patches)

    def close(self) -> None:
        """Take our patches off. The new plugin and the float32 weights stay."""
        self._plugin_patches.close()
        self._layer_patches.close()

    def for_evaluation(self, patches: Patches, hook: str, batch: Any) -> Any:
        """Until ``patches`` close, ``hook`` runs in the precision of evaluation. Returns the batch for that."""
        if self.evaluation is None:
            return batch
        self.override(patches, self.evaluation, hook)
        for module in upcast.modules_named(self._trainer.lightning_module, self.evaluation.modules):
            patches.enter_context(upcast.stand_in_parameters(module, widened))
        if not self.has_half_weights:
            return batch
        patches.enter_context(upcast.stand_in_parameters(self._trainer.lightning_module, widened))
        return copy_nested(batch, widened)

    def dtype_in_force(self) -> torch.dtype:
        """A subclass of the plugin may have its dtype written into it."""
        device = self._ranks.device.type
        with self._trainer.precision_plugin.train_step_context():
            return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32

    def master_weights_fit(self) -> bool:
        module, sharing = self._trainer.lightning_module, self._trainer.num_devices
        return not self.has_half_weights or master_weights_fit(module, self._ranks, sharing)

    def switch(self, setting: PrecisionSetting) -> None:
        """Between two steps, or before the model is set up."""
        trainer, module, setting = self._trainer, self._trainer.lightning_module, setting.with_modules(self.modules)
        self.close()
        halves = [module] if self.has_half_weights else upcast.modules_named(module, setting.modules)
        if upcast.widen_weights(halves, trainer.optimizers):
            strategies.rebuild_wrapper(trainer)
        if setting.precision != trainer.precision:
            trainer.strategy.precision_plugin = self._plugin_for(setting)
        self._patch_plugin(self._plugin_patches)
        if (setting.layers, setting.modules) != (self.layers, self.modules):
            torch.compiler.reset()  # compiled code would not notice a module's new forward
        self.layers, self.modules = setting.layers, setting.modules
        upcast.widen_layers(self._layer_patches, module, setting, self._ranks.device)
        if self.evaluation and not self.evaluation.is_wider_than(setting):
            self.evaluation = None

    def _plugin_for(self, setting: PrecisionSetting) -> Any:
        trainer, old = self._trainer, self._trainer.precision_plugin
        plugins = package_of(trainer).plugins
        if setting.dtype == torch.float32:
            return plugins.Precision()
        device = trainer.strategy.root_device.type
        # A copy keeps a subclass's behaviour, and leaves the user's own object as it was.
        new: Any = copy.copy(old) if is_a(old, "MixedPrecision") else plugins.MixedPrecision("bf16-mixed", device)
        # True float16 ran without a scaler, and the user's hooks would see the gradients that one has scaled.
        new.precision, new.scaler = setting.precision, None
        if not is_a(old, "MixedPrecision"):  # which refuses to clip for a fused optimizer, even without a scaler
            replace(Patches(), new, "plugin.clip_gradients", functools.partial(plugins.Precision.clip_gradients, new))
        return new
