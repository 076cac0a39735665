"""The set-ups of a Trainer that cannot be guarded, each with what to do instead."""

from typing import Any

from lightning_nanwatch.integrations import fsdp
from lightning_nanwatch.integrations.huggingface import internals
from lightning_nanwatch.integrations.plain.loop_arguments import unsupported_in

_UPDATES_IN_BACKWARD = ("lomo", "layerwise")


def check(trainer: Any) -> None:
    if not any(
        cls.__name__ == "Trainer" and cls.__module__.startswith("transformers.") for cls in type(trainer).__mro__
    ):
        raise ValueError(
            f"watch_hf_trainer takes a transformers.Trainer, but was given a {type(trainer).__name__}. Lightning's "
            "Trainer takes callbacks=[NanWatch()], and any other loop a LoopWatch."
        )
    if reason := _of_the_class(trainer) or _of_the_devices(trainer) or _of_the_optimizer(trainer):
        raise ValueError(f"watch_hf_trainer cannot guard this {type(trainer).__name__}: {reason}.")


def _of_the_class(trainer: Any) -> str | None:
    if missing := [name for name in internals.METHODS if not hasattr(trainer, name)]:
        return f"this release of transformers has no Trainer.{missing[0]}. Install transformers 5.27"
    for method in internals.LOOP_METHODS:
        if classes := internals.overriders(trainer, method):
            return f"{classes[0].__name__} has a training loop of its own, in {method}. Use a LoopWatch in that loop"
    if any(cls.__module__.startswith("trl.") for cls in internals.overriders(trainer, internals.PREPARES_INPUTS)):
        return (
            "it generates completions inside its step and keeps them for later steps, so a step cannot be run again. "
            "Train without watch_hf_trainer, and set logging_nan_inf_filter=False to see a NaN loss"
        )
    return None


def _of_the_devices(trainer: Any) -> str | None:
    if unsupported := unsupported_in(trainer.accelerator):
        return f"it uses {unsupported}. Use DDP or one process, in float32, fp16 or bf16"
    if trainer.args.n_gpu > 1:
        return "it would run DataParallel on several GPUs. Launch it with torchrun, or set CUDA_VISIBLE_DEVICES=0"
    if any(map(fsdp.is_sharded, trainer.model.parameters())):
        return "the model was loaded in shards. Load it whole, and use DDP"
    return None


def _of_the_optimizer(trainer: Any) -> str | None:
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if any(word in name for word in _UPDATES_IN_BACKWARD):
        return f"optim={name!r} updates the weights during the backward pass, before any check. Choose another"
    return None
