"""The precision of a Trainer. It runs all passes of its model itself, so 16-bit weights can be widened too."""

import torch

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.master_weights import master_weights_fit
from lightning_nanwatch.integrations.plain.accelerator import AcceleratorPrecision
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.replay.upcast import PrecisionSetting


class HfPrecision(AcceleratorPrecision):
    def __init__(self, given: LoopArguments, ranks: Ranks) -> None:
        super().__init__(given, ranks)
        self._ranks, self._wrappers = ranks, given.wrappers

    @property
    def why_fixed(self) -> str | None:
        return None

    def half_modules(self) -> tuple[str, ...]:
        return () if self.has_half_weights else tuple(upcast.half_modules(self._module))

    def master_weights_fit(self) -> bool:
        return not self.has_half_weights or master_weights_fit(self._module, self._ranks, self._ranks.world_size)

    def switch(self, setting: PrecisionSetting) -> None:
        is_half = self.has_half_weights
        halves = [self._module] if is_half else upcast.modules_named(self._module, setting.modules)
        for wrapper in self._wrappers if upcast.widen_weights(halves, self._optimizers) else ():
            ddp.rebuild_reducer(wrapper)
        if is_half:
            self._weights = torch.float32
        super().switch(setting)
