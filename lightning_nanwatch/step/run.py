"""Release 0.1.0's ``Run``, which its listeners and rescuers are given first."""

from lightning.pytorch import Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.guard.guard import Guard


class Run:
    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self.trainer, self.reporter, self.ranks = trainer, guard.reporter, guard.loop.ranks
        self.settings, self.folder = guard.policy, guard.folder
        self.is_logged, self.attempt = guard.reporter.is_logged, guard.reporter.attempt
        self._loop = guard.loop

    @property
    def scaler(self) -> GradScaler | None:
        return self._loop.scaler

    def index_of(self, optimizer: Optimizer) -> int:
        return next((index for index, each in enumerate(self._loop.optimizers) if each is optimizer), 0)
