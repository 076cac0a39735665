"""Keep non-finite values out of ModelCheckpoint's files, remember which files are good, and go back to one."""

import contextlib
import copy
import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from packaging.version import Version
from torch import Tensor

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.incident import listed
from lightning_nanwatch.integrations.lightning import checkpoint_loading, internals
from lightning_nanwatch.integrations.lightning.flavours import is_a, package_of
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.replay.loop import CheckpointFiles, NonFiniteIn, Traits
from lightning_nanwatch.reporting.run_directory import renamed_into_place

_POLICIES = ("_save_topk_checkpoint", "_save_last_checkpoint", "on_exception")
_WRITE = "_save_checkpoint"
_SPARE_NAME = "non-finite.ckpt"
_REMEMBERED = 256


class _Refused(Exception):
    """Leaves a save before it removes an older file. It holds the path under which the state was kept instead."""


@dataclass(frozen=True)
class _Written:
    step: int
    owners: list[Callable[[], object]]
    """Weak references to the optimizers and the schedulers of that time."""


class Checkpoints(CheckpointFiles):
    def __init__(self, trainer: Trainer, ranks: Ranks, traits: Traits) -> None:
        self._trainer, self._ranks, self._traits = trainer, ranks, traits
        self._is_sharded = traits.shards_the_model or traits.keeps_weights
        self._good: dict[str, _Written] = {}
        self._at_start = _Written(0, [])
        self._inherited: list[str] = []
        """The files that ModelCheckpoint knows from before this run."""
        self._is_saving = False

    def start(self) -> None:
        self._at_start = self._now()

    def _now(self) -> _Written:
        trainer = self._trainer
        owners = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        return _Written(trainer.global_step, list(map(weakref.ref, owners)))

    def _remember(self, path: str) -> None:
        self._good.pop(path, None)  # a file may be overwritten
        self._good[path], self.newest = self._now(), path
        if len(self._good) > _REMEMBERED:
            del self._good[next(iter(self._good))]

    def protect(self, patches: Patches, guard: Guard, rescue: Callable[[], None]) -> None:
        """``rescue`` comes before each save, so that what is saved may be the state that it restores."""
        reporter, directory, non_finite_in = (
            guard.reporter,
            guard.directory,
            guard.finite_check.non_finite_in_checkpoint,
        )

        def keep_aside(ranks: Ranks, folder: str | None, save: Callable[[str], None]) -> str:
            own = folder or ranks.first(None if self._ranks.rank else directory.claim())
            self._write_whole(path := f"{own}/{_SPARE_NAME if folder else 'non-finite.pt'}", save)
            return path

        def write(callback: Any, original: Callable[..., None], checkpoint: Any, path: str, **options: Any) -> None:
            # An exception may be one rank's alone, and a collective would hold its file up until the timeout.
            ranks = self._ranks.local() if self._trainer.interrupted and not self._is_sharded else self._ranks
            non_finite = reporter.attempt("checking a checkpoint", ranks.all_ranks, non_finite_in, checkpoint, ranks)
            if not non_finite:
                original(
                    reporter.attempt("copying a checkpoint", self._as_tested, checkpoint) or checkpoint, path, **options
                )
                if non_finite is not None:
                    self._remember(str(path))
                    guard.summarizer.publish()
                return
            is_the_only_one = not self._trainer.interrupted and not self._has_a_file()
            folder, save = str(callback.dirpath) if is_the_only_one else None, functools.partial(original, checkpoint)
            other = reporter.save_together(ranks, keep_aside, ranks, folder, functools.partial(save, **options))
            self._trainer.strategy.barrier()
            reporter.notice(
                f"{type(callback).__name__} saves nothing under its own names while {listed(non_finite, most=3)} "
                f"{'is' if len(non_finite) == 1 else 'are'} non-finite, so its files stay good."
                + (f" That state goes to {other}." if other else "")
            )
            raise _Refused(other if is_the_only_one else None)

        def writing(callback: Any, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with Patches() as meanwhile:
                wrap(meanwhile, self._trainer, "trainer.strategy.save_checkpoint", functools.partial(write, callback))
                save(*args, **kwargs)

        callbacks: list[Any] = internals.callbacks_of(self._trainer)
        for callback in callbacks:
            if is_a(callback, "OnExceptionCheckpoint"):  # a later run resumes from its file unasked
                wrap(patches, callback, "checkpoint.on_exception", functools.partial(writing, callback))
                wrap(patches, callback, "checkpoint.on_exception", functools.partial(self._saving, callback, rescue))
            if not is_a(callback, "ModelCheckpoint"):
                continue
            self._inherited += [callback.best_model_path, callback.last_model_path]
            if missing := [name for name in (*_POLICIES, _WRITE) if not callable(getattr(callback, name, None))]:
                reporter.notice(
                    f"{type(callback).__name__} has no {listed(missing)} in this release of Lightning, so the "
                    "protection of its files is off: they may come to hold non-finite values."
                )
                continue
            wrap(patches, callback, f"checkpoint.{_WRITE}", functools.partial(writing, callback))
            for name in (*_POLICIES, _WRITE):
                wrap(patches, callback, f"checkpoint.{name}", functools.partial(self._saving, callback, rescue))

    def save(self, path: str, non_finite_in: NonFiniteIn) -> bool:
        written = []

        def write(original: Callable[..., None], checkpoint: Any, _: str, **options: Any) -> None:
            if not non_finite_in(checkpoint):
                save = functools.partial(original, checkpoint, **options)
                self._ranks.all_ranks(self._write_whole, path, save)  # only rank 0 may be writing
                written.append(path)

        self._ranks.barrier()
        with Patches() as meanwhile:
            wrap(meanwhile, self._trainer, "trainer.strategy.save_checkpoint", write)
            self._trainer.save_checkpoint(path)
        return bool(written)

    def _as_tested(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Before Lightning 2.5.4, ``AsyncCheckpointIO`` writes the live tensors while training goes on."""
        trainer = self._trainer
        is_late = is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO") and trainer.is_global_zero
        if is_late and Version(package_of(trainer).__version__) < Version("2.5.4"):
            return _with_own_tensors(checkpoint, {})
        return checkpoint

    def _write_whole(self, path: str, save: Callable[[str], None]) -> None:
        """Lightning may write in place, or copy from another disk. Shards and other plugins have their own layout."""
        strategy = self._trainer.strategy
        if self._is_sharded:
            save(path)
            return
        with contextlib.ExitStack() as stack:
            if is_a(plugin := strategy.checkpoint_io, "AsyncCheckpointIO"):  # its errors would end the run later
                stack.callback(setattr, strategy, "checkpoint_io", plugin)
                strategy.checkpoint_io = plugin.checkpoint_io  # type: ignore[attr-defined]
            if type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO" and self._ranks.rank == 0:
                stack.enter_context(renamed_into_place(draft := f"{path}.draft", path))
                path = draft
            save(path)

    def last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        files = {str(self._trainer.ckpt_path or ""): self._at_start} | self._good
        steps = {path: written.step for path, written in files.items() if written.step <= by}
        path = self._first_existing(sorted(steps, key=lambda file: -steps[file]))
        return None if path is None else (path, files.get(path, self._at_start).step)

    def _has_a_file(self) -> bool:
        """Not counting one of another run's, from which this one has started."""
        inherited = [path for path in self._inherited if path and not path.endswith(_SPARE_NAME)]
        return self._first_existing([*self._good, *inherited]) is not None

    def _first_existing(self, paths: Iterable[object]) -> str | None:
        named = map(str, filter(None, paths))
        existing = (path for path in named if fsspec.core.url_to_fs(path)[0].exists(path))
        return self._ranks.gather(next(existing, None))[0]

    def load(self, path: str) -> list[str]:
        known = [owner() for owner in self._good.get(path, self._at_start).owners]
        return checkpoint_loading.load(self._trainer, path, known, sharded=self._traits.shards_the_model)

    def _saving(
        self, callback: Any, rescue: Callable[[], None], save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """The outermost call takes back ModelCheckpoint's notes of a save that was refused."""
        if self._is_saving:
            save(*args, **kwargs)
            return
        if not self._trainer.interrupted:
            rescue()
        notes = {key: copy.copy(value) if type(value) is dict else value for key, value in vars(callback).items()}
        self._is_saving = True
        try:
            save(*args, **kwargs)
        except _Refused as refused:
            vars(callback).update(notes)
            if refused.args[0] and not callback.best_model_path:
                callback.best_model_path = refused.args[0]
        finally:
            self._is_saving = False


def _with_own_tensors(value: Any, memo: dict[Any, Any]) -> Any:
    """``deepcopy`` keeps tied weights tied, and ``copy`` keeps the metadata of a ``state_dict``."""
    if isinstance(value, Tensor):
        return copy.deepcopy(value if value.is_leaf else value.detach(), memo)
    if type(value) in (dict, OrderedDict):
        copied = copy.copy(value)
        copied.update({key: _with_own_tensors(item, memo) for key, item in value.items()})
        return copied
    return type(value)(_with_own_tensors(item, memo) for item in value) if type(value) in (list, tuple) else value
