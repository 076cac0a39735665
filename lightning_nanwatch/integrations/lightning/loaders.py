"""Tell which samples are in the batch that a Trainer is about to use.

The private names of Lightning that this needs (those of torch are listed in ``data/loader_tap.py``):

- A loop's ``_combined_loader`` holds its loaders. Its ``_mode`` says whether a batch comes from one or from all.
- Taps take the place of ``CombinedLoader._flattened`` while Lightning starts to iterate, and stay in the iterator
  that it makes. That happens in ``fit_loop.setup_data`` after ``_load_combined_loader_states``, in
  ``epoch_loop.on_run_start``, and in the ``reset`` of the other loops.
- ``CombinedLoader._iterator`` exists already if ``estimated_stepping_batches`` has been read.
- ``epoch_loop.advance``, ``_evaluation_step`` and ``_predict_step`` show a batch as it was collated.
- ``LightningModule._on_before_batch_transfer`` calls that hook on the module or on the datamodule.

If one is missing, the samples are unknown, and the error is given as the reason.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.rng import TorchRngState
from lightning_nanwatch.data.batch_samples import BatchSamples, LoaderBatch
from lightning_nanwatch.data.fetching import fork_rng
from lightning_nanwatch.data.fingerprints import LoadedBatch
from lightning_nanwatch.data.loader_tap import LoaderTap
from lightning_nanwatch.data.sample_id import LoaderName
from lightning_nanwatch.data.slicing import part_at, with_part
from lightning_nanwatch.integrations.lightning.patch_table import replace, wrap
from lightning_nanwatch.replay.hooks_and_updates import CollatedBatch, SamplesBeforeHooks
from lightning_nanwatch.state.recorded_batch import MOST_BYTES, BatchCopier

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_DEFAULT_HOOKS = ("lightning.pytorch.core.hooks", "pytorch_lightning.core.hooks")
_STEPS = {"train": "training_step", "validation": "validation_step", "test": "test_step", "predict": "predict_step"}


class Loaders:
    """For one call of ``fit``, ``validate``, ``test`` or ``predict``. Closing ``patches`` takes all of it off.

    Make it in ``setup``. By ``on_fit_start``, workers may have been given their first batches, which stay unknown."""

    def __init__(self, trainer: Trainer, patches: Patches, id_key: str | int | None = None) -> None:
        self._trainer, self._id_key = trainer, id_key
        self._loader_sets: dict[str, _LoaderSet] = {}
        self._iterating: dict[str, bool] = {}
        self._fetched: dict[tuple[str, int], _Fetched] = {}
        self._failure: str | None = None
        self._hooks_write = False
        patches.callback(self._close)
        with self._never_raising():
            self._transformed = _has_transfer_hooks(trainer)
            self._install(patches)

    def samples(self, batch: Any, stage: str, dataloader_idx: int = 0) -> BatchSamples:
        """From a batch-start hook. ``stage`` is ``"train"``, ``"validation"``, ``"test"`` or ``"predict"``."""
        if self._failure:
            return BatchSamples.unknown(self._failure)
        if self._iterating.get(stage):
            return BatchSamples.unknown(
                f"{_STEPS[stage]} fetches its own batches; let it take batch, not dataloader_iter"
            )
        if (fetched := self._fetched.get((stage, dataloader_idx))) is None:
            return BatchSamples.unknown(f"Lightning's own loop wasn't seen to fetch this {stage} batch")
        try:
            return self._describe(fetched, batch)
        except Exception as error:
            return BatchSamples.unknown(_reason(error))

    def _install(self, patches: Patches) -> None:
        module, loop, starting = self._trainer.lightning_module, self._trainer.fit_loop, contextlib.ExitStack()
        for stage, step in _STEPS.items():
            self._iterating[stage] = "dataloader_iter" in inspect.signature(getattr(module, step)).parameters

        def setup_data(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with starting:
                return original(*args, **kwargs)

        def load_states(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            starting.enter_context(self._tapped("train"))

        if self._trainer.state.fn == "fit" and not self._iterating["train"]:
            wrap(patches, self._trainer, "trainer.fit_loop.setup_data", setup_data)
            wrap(patches, self._trainer, "trainer.fit_loop._load_combined_loader_states", load_states)
            wrap(patches, self._trainer, "trainer.fit_loop.epoch_loop.on_run_start", self._with_taps("train"))
            wrap(patches, self._trainer, "trainer.fit_loop.epoch_loop.advance", self._advance)
            if loop._combined_loader is not None:
                self._loader_set("train").join_late()
        for stage in ("validation", "test", "predict"):
            if not self._iterating[stage]:
                step = "_predict_step" if stage == "predict" else "_evaluation_step"
                wrap(patches, self._loop(stage), "loop.reset", self._with_taps(stage))
                wrap(patches, self._loop(stage), f"loop.{step}", functools.partial(self._evaluate, stage))

    def _advance(self, original: Callable[..., Any], data_fetcher: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(_TappedFetcher(data_fetcher, functools.partial(self._note, "train")), *args, **kwargs)
        finally:
            self._fetched.clear()

    def _evaluate(self, stage: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note(stage, args)
        try:
            return original(*args, **kwargs)
        finally:
            self._fetched.clear()

    def _with_taps(self, stage: str) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._tapped(stage):
                return original(*args, **kwargs)

        return wrapper

    @contextlib.contextmanager
    def _tapped(self, stage: str) -> Iterator[None]:
        with Patches() as patches:
            with self._never_raising():
                if not self._failure:
                    loader_set = self._loader_set(stage)
                    replace(patches, loader_set.combined, "loaders._flattened", loader_set.iterables)
            yield

    def _loader_set(self, stage: str) -> "_LoaderSet":
        combined, known = self._loop(stage)._combined_loader, self._loader_sets.get(stage)
        if known and known.loaders is combined.flattened:
            return known
        if known:
            known.close()
        self._loader_sets[stage] = _LoaderSet(combined)
        return self._loader_sets[stage]

    def _loop(self, stage: str) -> Any:
        trainer = self._trainer
        validation = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
        others = {"train": trainer.fit_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
        return validation if stage == "validation" else others[stage]

    def _note(self, stage: str, fetched: tuple[Any, ...]) -> None:
        """Before any hook gets the batch, since one may change it in place."""
        try:
            collated, _, dataloader_idx, *_ = fetched
            loader_set, shares, frame = self._loader_sets[stage], [], collated
            for at, place in [(dataloader_idx, ())] if loader_set.is_sequential else enumerate(loader_set.places):
                share, iterable = part_at(collated, place) if place else collated, loader_set.iterables[at]
                delivery = iterable.claim(share) if isinstance(iterable, LoaderTap) else loader_set.why_no_indices[at]
                shares.append(_Share(loader_set.names[at], loader_set.loaders[at], place, share, delivery))
                frame = with_part(frame, place, None) if place else None
            before = self._before_the_hooks(collated, dataloader_idx) if self._transformed else None
            self._fetched[stage, dataloader_idx] = _Fetched(shares, frame, before)
        except Exception as error:
            self._failure = _reason(error)

    def _describe(self, fetched: "_Fetched", batch: Any) -> BatchSamples:
        self._hooks_write |= fetched.before is not None and not fetched.before.copy.is_intact()
        parts = []
        for name, loader, place, share, delivery in fetched.shares:
            if share is None:  # in the mode max_size, a loader that has run out
                parts.append(LoaderBatch(name, place, 0))
                continue
            # Ids are best read on the host. But a hook may have added them, or moved the rows.
            if self._transformed or self._id_key is None:
                with contextlib.suppress(LookupError, TypeError):
                    share = part_at(batch, place) if place else batch
            options: dict[str, Any] = {"id_key": self._id_key, "transformed": self._transformed}
            parts.append(LoaderBatch.of(share, loader, delivery, name=name, key_path=place, **options))
        return SamplesBeforeHooks(tuple(parts), self._transformed, fetched.frame, fetched.before)

    def _before_the_hooks(self, collated: Any, dataloader_idx: int) -> CollatedBatch | None:
        """Large tensors are copied only once a hook has been seen to write to one."""
        room = MOST_BYTES // self._trainer.accumulate_grad_batches
        kept = BatchCopier().copy(collated, room if self._hooks_write else 0)
        if kept.copied_bytes + sum(getattr(part, "nbytes", 0) for part, _ in kept.borrowed) > room:
            return None
        again = functools.partial(transfer, self._trainer, dataloader_idx=dataloader_idx)
        return CollatedBatch(kept, TorchRngState([self._trainer.strategy.root_device]), again)

    def _close(self) -> None:
        for loader_set in self._loader_sets.values():
            loader_set.close()
        self._loader_sets.clear()

    @contextlib.contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = _reason(error)


def transfer(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """What Lightning does to a collated batch before the step. The random state stays as it is."""
    with fork_rng(trainer.strategy.root_device):
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


class _Share(NamedTuple):
    """What one loader has put into a batch."""

    name: LoaderName
    loader: Any
    place: tuple[Any, ...]
    collated: Any
    delivery: LoadedBatch | str


class _Fetched(NamedTuple):
    shares: list[_Share]
    frame: Any
    before: CollatedBatch | None


class _TappedFetcher:
    """A data fetcher that tells ``listener`` of each (batch, batch_idx, dataloader_idx) that it gives."""

    def __init__(self, fetcher: Any, listener: Callable[[Any], None]) -> None:
        self._fetcher, self._listener = fetcher, listener

    def __next__(self) -> Any:
        self._listener(fetched := next(self._fetcher))
        return fetched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)


class _LoaderSet:
    """The loaders of one loop, each with its name and its place in the batch."""

    def __init__(self, combined: Any) -> None:
        self.combined, self.loaders = combined, combined.flattened
        self.is_sequential = combined._mode == "sequential"
        self.places = list(_places(combined.iterables, {id(loader) for loader in self.loaders}))
        self.names = [_name(place) if len(self.loaders) > 1 else None for place in self.places]
        self.why_no_indices = list(map(_why_no_indices, self.loaders))
        self.iterables = [
            loader if why else LoaderTap(loader, name)
            for loader, name, why in zip(self.loaders, self.names, self.why_no_indices, strict=True)
        ]

    def join_late(self) -> None:
        if (running := self.combined._iterator) is not None:
            running.iterables = self.iterables
            for iterable, iterator in zip(self.iterables, running.iterators, strict=False):
                if isinstance(iterable, LoaderTap):
                    iterable.adopt(iterator)

    def close(self) -> None:
        running: Any = getattr(self.combined, "_iterator", None)
        if getattr(running, "iterables", None) is self.iterables:
            running.iterables = self.loaders
        for iterable in self.iterables:
            if isinstance(iterable, LoaderTap):
                iterable.close()


def _places(tree: Any, leaves: set[int], place: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if id(tree) in leaves:
        yield place
    else:
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _places(child, leaves, (*place, key))


def _name(place: tuple[Any, ...]) -> LoaderName:
    return place[0] if len(place) == 1 and type(place[0]) is int else "/".join(map(str, place))


def _why_no_indices(loader: object) -> str:
    if not isinstance(loader, DataLoader):
        return f"the batches come from a {type(loader).__name__}, which is not a DataLoader"
    return "an iterable dataset has no indices" if isinstance(loader.dataset, IterableDataset) else ""


def _has_transfer_hooks(trainer: Trainer) -> bool:
    owners = [trainer.lightning_module, getattr(trainer, "datamodule", None)]
    hooks = [getattr(owner, name) for owner in owners if owner is not None for name in _TRANSFER_HOOKS]
    return any(getattr(hook, "__module__", None) not in _DEFAULT_HOOKS for hook in hooks)


def _reason(error: Exception) -> str:
    return f"Lightning's loaders could not be observed ({errors.describe(error)})"
