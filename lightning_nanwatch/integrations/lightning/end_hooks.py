"""Give the batch-end hooks the batch that a step really ran on. Lightning would give them the one that it fetched."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.reporting.reporter import Reporter


def hand_over(patches: Patches, trainer: Trainer, hook: str, batch: Any, without_output: Reporter | None) -> None:
    """``without_output`` is given if the step has none of its own. A hook that then misses a value is passed over.

    Only the next hook is ever wrapped, and not while it runs, since any of them may copy or save the module.
    """
    owners = [*internals.callbacks_of(trainer), trainer.lightning_module]

    def wrap_next(at: int) -> None:
        def once(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            own.close()
            position = 1 if owners[at] is trainer.lightning_module else 3
            try:
                original(*args[:position], batch, *args[position + 1 :], **kwargs)
            except (LookupError, TypeError, AttributeError) as error:
                if without_output is None:
                    raise
                without_output.notice(
                    f"{type(owners[at]).__name__}.{hook} is passed over for a batch that has no output "
                    f"({errors.describe(error)})."
                )
            if at + 1 < len(owners):
                wrap_next(at + 1)

        own = patches.enter_context(Patches())
        wrap(own, owners[at], f"hooks.{hook}", once)

    wrap_next(0)
