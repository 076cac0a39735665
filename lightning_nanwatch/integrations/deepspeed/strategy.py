"""What Lightning's ``DeepSpeedStrategy`` keeps to itself."""

from typing import Any

from lightning_nanwatch.integrations.deepspeed import internals
from lightning_nanwatch.integrations.lightning.flavours import is_a
from lightning_nanwatch.state import training_state

training_state.MACHINERY.add("deepspeed")


def is_used(strategy: object) -> bool:
    return is_a(strategy, "DeepSpeedStrategy")


def traits(strategy: Any) -> dict[str, Any]:
    """The fields of ``Traits`` in which it differs from DDP."""
    keeps = {"keeps_weights": True, "keeps_update": True, "watches_gradients": True}
    return {"name": "DeepSpeed", "shards_the_model": bool(strategy.zero_stage_3), **keeps}


def restore_scale(strategy: Any, state: dict[str, Any]) -> None:
    internals.load_scaler_state(strategy.model, state)
