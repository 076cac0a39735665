"""All that the guard asks of a training loop. An adapter fills in what its loop has; the defaults say "none"."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.replay_protocol import SymptomKind
from lightning_nanwatch.numerics.value_range import dtype_name
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.state.recorded_batch import RecordedBatch

HOOKS = {
    "train": "training_step",
    "sanity_check": "validation_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
"""The step of each stage, as files and messages name it."""


@dataclass(frozen=True)
class Traits:
    """What the strategy can do, and what it keeps to itself."""

    name: str = "this loop"
    ranks_on_node: int = 1
    shards_the_model: bool = False
    """Whether a forward pass gathers weights, so that no rank can run one alone or leave one early."""
    can_leave_a_pass: bool = True
    """Whether the model is usable, or can be recovered, after a replay that ended midway."""
    keeps_weights: bool = False
    """Whether it flattens or casts weights and optimizer state, so that they cannot be copied or set from outside."""
    keeps_update: bool = False
    """Whether gradients, update and schedulers belong to an engine, which can only be vetoed and asked afterwards."""
    watches_gradients: bool = False
    """Whether its hooks on the parameters would take a replay's backward pass for a real one."""
    is_manual: bool = False
    """Whether the user's step runs the backward pass and the update."""
    is_compiled: bool = False
    """Whether the whole step runs in compiled code."""
    hooks_touch_gradients: bool = False
    """Whether code that a replay does not run may change gradients before the check."""
    optimizers_take_turns: bool = False
    """Whether each has a loss and a step of its own, as in a GAN."""
    filters_ahead: bool = False
    """Whether the adapter calls ``filter_batch`` itself, for all of a step's micro-batches before the first runs."""

    @property
    def can_retry(self) -> bool:
        return not self.keeps_update

    @property
    def can_roll_back(self) -> bool:
        return not self.keeps_weights

    @property
    def can_report_divergence(self) -> bool:
        """It takes the weights' norms."""
        return not (self.keeps_weights and self.shards_the_model)


@dataclass(frozen=True)
class Clipping:
    limit: float | None = None
    """Of the loop's own clipping by norm."""
    is_opaque: bool = False
    """Whether it clips in another way after the check, so that only the norm afterwards tells."""
    may_be_early: bool = False
    """Whether the user's code may clip between the backward pass and the check."""
    is_custom: bool = False
    """Whether the clipping after the check is the user's own code."""


class Precision:
    """The defaults are those of float32, for good."""

    evaluation: PrecisionSetting | None = None
    """What evaluation runs in, if that is wider than training."""
    has_native_bfloat16 = False

    @property
    def name(self) -> str:
        return self.setting.precision.replace("mixed", "true") if self.has_half_weights else self.setting.precision

    @property
    def setting(self) -> PrecisionSetting:
        return PrecisionSetting(torch.float32)

    @property
    def has_half_weights(self) -> bool:
        return False

    @property
    def can_widen(self) -> bool:
        """Whether a replay can run in another setting."""
        return self.setting.dtype != torch.float32

    @property
    def why_fixed(self) -> str | None:
        """Why it cannot be switched, and what to do."""
        return "this loop has one precision"

    def half_modules(self) -> tuple[str, ...]:
        """The submodules that have 16-bit weights in a model that has not, if they can be widened."""
        return ()

    def ask_devices(self, ranks: Ranks) -> None:
        """At a time when all ranks are there."""
        self.has_native_bfloat16 = all(ranks.gather(upcast.has_native_bfloat16(ranks.device)))

    def dtype_in_force(self) -> torch.dtype:
        """What a training step would compute in now, as observed and not as configured."""
        return self.setting.dtype

    def master_weights_fit(self) -> bool:
        return True

    def switch(self, setting: PrecisionSetting) -> None:
        """For good, between two steps."""
        raise ValueError(f"this loop cannot leave {self.name}")

    def go_to(self, setting: PrecisionSetting, *, evaluation_only: bool) -> None:
        """``switch``, and check that it has worked."""
        if evaluation_only:
            self.evaluation = setting
            return
        self.switch(setting)
        if (dtype := self.dtype_in_force()) != setting.dtype:
            raise NoEffect(f"going to {setting} failed: a step would still run in {dtype_name(dtype)}")


NonFiniteIn = Callable[[Mapping[str, Any]], list[str]]


class CheckpointFiles:
    newest: str | None = None
    """The last finite one that this run has written."""

    def save(self, path: str, non_finite_in: NonFiniteIn) -> bool:
        """Write a checkpoint, unless something in it is non-finite. Whether it was written."""
        return False

    def last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        """The newest finite checkpoint that still exists, from no later than step ``by``, and its step."""
        return None

    def load(self, path: str) -> list[str]:
        """Take the weights and the optimizers' state from ``last_good``. Returns what the file has no values for."""
        return []


class ReplayCallbacks(Protocol):
    """One replay, as the loop that plays it sees it."""

    def backward_begins(self, loss: Tensor) -> None:
        """With the loss as the loop would backpropagate it, unscaled."""

    def update_begins(self, optimizer: Optimizer) -> None:
        """In place of the update."""

    def look(self, kind: SymptomKind, tensors: Callable[[], Iterable[tuple[str, Tensor]]]) -> None:
        """At the values of an evaluation, or at a loss that has no backward pass."""

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        """For a hook that belongs to the ``"backward"`` pass or the ``"optimizer"``."""


class Loop(Protocol):
    module: nn.Module
    ranks: Ranks
    precision: Precision
    traits: Traits = Traits()
    checkpoints: CheckpointFiles = CheckpointFiles()

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...
    @property
    def step(self) -> int:
        """How many optimizer steps have been taken."""

    def play(self, recorded: RecordedBatch, batch: Any, replay: ReplayCallbacks, *, last: bool) -> None:
        """Run the step on ``batch``, and show ``replay`` what it gives. No weight moves, and no loss is scaled."""

    def prepare(
        self, patches: Patches, recorded: RecordedBatch, replay: ReplayCallbacks, setting: PrecisionSetting | None
    ) -> None:
        """Before each ``play``, unobserved: put the loop where ``recorded`` stood, until ``patches`` close."""
        return None

    def sync_buffers(self) -> None:
        """As the loop did when the step began. It comes before the first batch, if all ranks are replaying."""
        return None

    def clip(self, optimizer: Optimizer) -> None:
        """What the loop does to the gradients between the check and the update."""
        return None

    def recover(self) -> bool:
        """Make a sharded model that was left in mid-pass usable again. Whether that could be done."""
        return False

    @property
    def clipping(self) -> Clipping:
        return Clipping()

    @property
    def accumulation(self) -> int:
        return 1

    @property
    def is_accumulating(self) -> bool:
        """Whether another micro-batch comes before the update."""
        return False

    @property
    def schedulers(self) -> Sequence[Any]:
        return ()

    @property
    def scaler(self) -> GradScaler | None:
        return None

    def restore_scale(self, state: dict[str, Any]) -> None:
        """Take back the loss scale's reaction to an overflow."""
        if self.scaler is not None:
            self.scaler.load_state_dict(state)

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """What the loop does to a collated batch before the step."""
        return batch

    def logged_tables(self) -> list[dict[Any, Any]]:
        """The dicts in which a step's logged values gather."""
        return []

    def keepers(self) -> Mapping[str, object]:
        """The objects beside the model that may keep an average of its weights, by name."""
        return {}

    def outside_parameters(self) -> Mapping[str, Tensor]:
        """Those that an optimizer trains and the model does not hold, by name."""
        return {}

    def also_restored(self) -> Sequence[Any]:
        """Further objects with a ``state_dict``, which a snapshot holds."""
        return ()
