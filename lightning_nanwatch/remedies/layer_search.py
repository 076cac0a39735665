"""Find the few layers that have to be in float32 for a step to work, by running it so."""

from torch import nn

from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.upcast import PrecisionSetting

_MOST_ROUNDS = 5


def with_guilty_layers(replay: Replay, current: PrecisionSetting, guilty: str | None) -> PrecisionSetting | None:
    """``current`` with enough layers in float32: the guilty one, and then whichever fails next."""
    root, layers = replay.module, current.layers
    for _ in range(_MOST_ROUNDS):
        while guilty in layers:
            guilty = guilty.rpartition(".")[0]
        if not guilty:
            break
        layers = (*layers, *(name for name in siblings(root, guilty) if name not in layers))
        setting, tracer = PrecisionSetting(current.dtype, layers), Tracer(root)
        outcome = replay.run(change=Change(setting), observer=tracer)
        if outcome.finite:
            return setting
        culprit = tracer.culprit() if outcome.symptom else None
        failed_next = culprit.value.site.module if culprit and culprit.value.site else None
        guilty = replay.ranks.first(failed_next or None) or guilty
    return None


def siblings(root: nn.Module, name: str) -> list[str]:
    """The modules of the same class whose names end as this one does. A number alone is no name.

    >>> block = lambda: nn.ModuleDict({"wi": nn.Linear(1, 1), "wo": nn.Linear(1, 1)})
    >>> siblings(nn.Sequential(block(), block()), "1.wo")
    ['0.wo', '1.wo']
    """
    parts = name.split(".")
    last_word = max((index for index, part in enumerate(parts) if not part.isdigit()), default=0)
    suffix, kind = ".".join(parts[last_word:]), type(root.get_submodule(name))
    return [each for each, module in root.named_modules() if f".{each}".endswith(f".{suffix}") and type(module) is kind]
