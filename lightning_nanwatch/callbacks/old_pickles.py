"""The migration of callbacks that release 0.1.0 pickled. Those pickles name its modules and private attributes."""

import sys
from types import ModuleType
from typing import Any

from lightning_nanwatch.replay.upcast import PrecisionSetting

_OF_ONE_RUN = {
    "AdamEpsTuner": ("_asked_for", "_updates", "_low_looks", "_first_dtypes"),
    "PrecisionFallback": ("_evidence", "_steps", "_no_trials_until", "_skipper"),
    "StepSkipper": ("_finders", "_consecutive", "_recent"),
}


class _Stored:
    """It takes the attributes of any object."""


_MOVED = {"step.spikes": "SpikeFinder", "step.widening": "Setting", "numerics.baseline": "Baseline"}
for _module, _class in _MOVED.items():
    _stand_in = ModuleType(f"lightning_nanwatch.{_module}")
    setattr(_stand_in, _class, _Stored)
    sys.modules[_stand_in.__name__] = _stand_in


def migrate(cls: type, stored: dict[str, Any]) -> dict[str, Any]:
    """To the format of version 1."""
    dropped = [name for base in cls.__mro__ for name in _OF_ONE_RUN.get(base.__name__, ())]
    attributes = {name: value for name, value in stored.items() if name not in dropped}
    state: dict[str, Any] = {
        name: attributes.pop(name) for name in ("skipped_steps", "spikes", "rollbacks") if name in attributes
    }
    for name, key in (("_training", "precision"), ("_evaluation", "evaluation")):
        if setting := attributes.pop(name, None):
            state[key] = PrecisionSetting(setting.dtype).precision
            state.setdefault("layers", list(setting.layers))
    return {"pickle_version": 1, "attributes": attributes, "state": state}
