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

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.replay_protocol import SymptomKind
from lightning_nanwatch.replay.upcast import Setting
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


class Precision(Protocol):
    """The defaults are those of float32, for good."""

    evaluation: Setting | None = None
    """What evaluation runs in, if that is wider than training."""
    has_native_bfloat16: bool = False

    @property
    def name(self) -> str:
        return "32-true"

    @property
    def setting(self) -> Setting:
        return Setting(torch.float32)

    @property
    def has_half_weights(self) -> bool:
        return False

    @property
    def can_widen(self) -> bool:
        """Whether a replay can run in another setting."""
        return False

    @property
    def why_fixed(self) -> str | None:
        """Why it cannot be switched, and what to do."""
        return "this loop has one precision"

    def dtype_in_force(self) -> torch.dtype:
        """What a training step would compute in now, as observed and not as configured."""
        return self.setting.dtype

    def master_weights_fit(self) -> bool:
        return True

    def switch(self, setting: Setting) -> None:
        """For good, between two steps."""
        raise ValueError(f"this loop cannot leave {self.name}")


class Take(Protocol):
    """One replay, as the adapter that plays it sees it."""

    def backward_begins(self, loss: Tensor) -> None:
        """With the loss as the loop would backpropagate it, unscaled."""

    def update_begins(self, optimizer: Optimizer) -> None:
        """In place of the update."""

    def look(self, kind: SymptomKind, tensors: Callable[[], Iterable[tuple[str, Tensor]]]) -> None:
        """At the values of an evaluation, or at a loss that has no backward pass."""

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        """For a hook that belongs to the ``"backward"`` pass or the ``"optimizer"``."""


class Loop(Protocol):
    @property
    def module(self) -> nn.Module: ...

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def ranks(self) -> Ranks: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def step(self) -> int:
        """How many optimizer steps have been taken."""

    def play(self, record: RecordedBatch, batch: Any, take: Take, *, last: bool) -> None:
        """Run the step on ``batch``, and show ``take`` what it gives. No weight moves, and no loss is scaled."""

    def prepare(
        self, patches: Patches, record: RecordedBatch, take: Take, setting: Setting | None, *, syncs: bool
    ) -> None:
        """Before each ``play``, unobserved: put the loop where ``record`` stood, until ``patches`` close.

        ``syncs`` is true before the first batch, if all ranks are replaying.
        """
        return None

    def clip(self, optimizer: Optimizer) -> None:
        """What the loop does to the gradients between the check and the update."""
        return None

    def recover(self) -> bool:
        """Make a sharded model that was left in mid-pass usable again. Whether that could be done."""
        return False

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def clipping(self) -> Clipping:
        return Clipping()

    @property
    def accumulation(self) -> int:
        return 1

    @property
    def is_accumulating(self) -> bool:
        """Whether another batch comes before the update."""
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

    def save(self, path: str, poison_in: Callable[[Mapping[str, Any]], list[str]]) -> bool:
        """Write a checkpoint, unless ``poison_in`` names something in it. Whether it was written."""
        return False

    def last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        """The newest sound checkpoint that still exists, from no later than step ``by``, and its step."""
        return None

    def load(self, path: str) -> list[str]:
        """Take the weights and the optimizers' state from ``last_good``. Returns what the file has no values for."""
        return []
