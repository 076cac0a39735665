"""``nanwatch replay``: run a stored step under a real Trainer, and say whether its fault is still there.

Make the user's LightningModule from a factory's name or a LightningCLI file.
"""

import functools
import importlib
import logging
import os
import pdb
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_nanwatch.commands.output import show
from lightning_nanwatch.diagnosis.diagnose import prove
from lightning_nanwatch.diagnosis.protocols import Symptom
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.results import Fault
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.integrations.lightning.flavours import Callback, package_of
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.replay import saved_steps
from lightning_nanwatch.replay.replayer import Replay, Replayer
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.reporting import incident_files
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.training_state import Inventory


def make_model(factory: str | None, config: str | None) -> Any:
    """With both, the factory is the class whose arguments the config's ``model`` section holds."""
    if factory is None and config is None:
        raise ValueError("say how to make the model, with --model package.module:factory or --config config.yaml")
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    make = None if factory is None else _imported(factory)
    model = _from_config(config, make) if config else make and make()
    if not hasattr(model, "training_step"):
        raise ValueError(f"{factory or config} gives a {type(model).__name__}, and not a LightningModule")
    return model


def _imported(factory: str) -> Any:
    module, _, name = factory.rpartition(":")
    if not module or not name:
        raise ValueError(f"--model must look like package.module:factory, but is {factory!r}")
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(module).resolve().parent))
        module = Path(module).stem
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _from_config(path: str, cls: Any) -> Any:
    try:
        from jsonargparse import ArgumentParser
    except ImportError as error:
        raise ValueError("--config needs what LightningCLI needs: pip install 'jsonargparse[signatures]'") from error

    config = yaml.safe_load(Path(path).read_bytes())
    config = config.get("fit", config) if isinstance(config, dict) else {}
    section = config.get("model") or {}
    parser = ArgumentParser(exit_on_error=False)
    if isinstance(section, str) or "class_path" in section:
        parser.add_subclass_arguments(cls if isinstance(cls, type) else nn.Module, "model", fail_untyped=False)
    elif isinstance(cls, type):
        parser.add_class_arguments(cls, "model", fail_untyped=False)
    else:
        raise ValueError(f"{path} does not name the model's class_path; add --model package.module:Class")
    # Through its text, so that 1e-4 is read as LightningCLI reads it: PyYAML takes it for a string.
    parsed = parser.parse_string(yaml.safe_dump({"model": section}))
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    return instantiate(parsed).model


PRECISIONS = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true", "64-true")
_ENTRY_POINTS = {"training_step": "fit", "validation_step": "validate", "test_step": "test", "predict_step": "predict"}
_PLACEHOLDER_BATCHES = 10_000  # none is fetched, but a scheduler may ask how many there are


class _Done(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


@dataclass(frozen=True)
class Wishes:
    precision: str | None
    device: str
    debug: bool
    repair: bool


def replay(path: str, model: str | None, config: str | None, wishes: Wishes) -> int:
    folder, precision, device = _folder(path), wishes.precision, wishes.device
    incident, stored = incident_files.read_incident(folder), incident_files.read_replay(folder)
    module = make_model(model, config)
    layers = () if precision else stored["layers"]
    chosen = precision or stored["precision"]
    show(f"Replaying step {incident.step} of {folder} in {chosen} on {device}.")
    package = package_of(module)
    logging.getLogger(package.__name__).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = package.Trainer(
            accelerator=device,
            devices=1,
            callbacks=[_InPlaceOfABatch(incident, stored, tuple(layers), wishes)],
            accumulate_grad_batches=stored["accumulate_grad_batches"],
            default_root_dir=scratch,
            max_epochs=1,
            num_sanity_val_steps=0,
            limit_val_batches=0 if stored["hook"] == "training_step" else None,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **_precision_options(package, chosen, device),
        )
        try:
            getattr(trainer, _ENTRY_POINTS[stored["hook"]])(module, DataLoader(range(_PLACEHOLDER_BATCHES)))  # type: ignore[arg-type]
        except _Done as done:
            return done.status
    raise ValueError(f"the model's {stored['hook']} was never reached")


def _precision_options(package: ModuleType, precision: str, device: str) -> dict[str, Any]:
    """On a CPU, ``Trainer(precision="16-mixed")`` would mean bfloat16, and Lightning 2.2's own scaler is for CUDA."""
    if precision != "16-mixed":
        return {"precision": precision}
    return {"plugins": [package.plugins.MixedPrecision(precision, device, torch.amp.GradScaler(device))]}


def _folder(path: str) -> str:
    folders = incident_files.incident_folders(path)
    replayable = list(filter(incident_files.has_replay, folders))
    if not replayable:
        why = "was not saved for a replay; use NanDetector(save='replay')" if folders else "holds no incident"
        raise ValueError(f"{path} {why}")
    if len(replayable) > 1:
        show(f"{len(replayable)} incidents can be replayed, and this takes the first. Name a folder for another.")
    return replayable[0]


class _InPlaceOfABatch(Callback):
    """Works in place of the first batch, when the model is set up and no data hook has run."""

    def __init__(self, incident: Incident, stored: dict[str, Any], layers: tuple[str, ...], wishes: Wishes) -> None:
        self._incident, self._stored, self._layers, self._wishes = incident, stored, layers, wishes

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if different := saved_steps.load_state(pl_module, self._stored, trainer.strategy.root_device):
            if len(different) >= len(self._stored["tensors"]):
                raise ValueError(f"this is not the model of the incident: they differ in {listed(different, most=3)}")
            show(f"The model and the file do not share {listed(different, most=3)}; those stay as they were made.")
        loop, survey = TrainerLoop(trainer), MutableStateTracker(Inventory(pl_module))
        try:
            if self._layers:
                loop.precision.switch(PrecisionSetting(loop.precision.setting.dtype, self._layers))
            raise _Done(self._replay(loop, survey))
        finally:
            loop.precision.close()

    def _replay(self, loop: TrainerLoop, survey: MutableStateTracker) -> int:
        trainer = loop.trainer
        survey.renew()
        stage, state = str(trainer.state.stage and trainer.state.stage.value), survey.undo_point(loop.logged_tables())
        convert = trainer.precision_plugin.convert_input
        records = saved_steps.recorded_batches(self._stored, stage, loop.ranks.device, state, convert)
        investigator = Diagnoser(
            loop, Replayer(loop, survey, None, (), True, loop.ranks), lambda incident: None, Clock()
        )
        investigator.replayer.repairs = self._earlier_repairs()
        again = investigator.replayer.of(records)
        outcome = again.run()
        if outcome.finite:
            show("The step is finite: the fault is gone." + self._caveat(trainer))
            return 0
        symptom = outcome.symptom or Symptom("exception", str(outcome.error).split()[0].rstrip(":"))
        found = investigator.diagnose(records, Fault(symptom, self._incident.step), again)
        if outcome.error and found.phase == "unknown":
            raise ValueError(f"the step raised {outcome.error}")
        same = all(getattr(found, field) == getattr(self._incident, field) for field in ("module", "op", "tensor"))
        show(f"{found}\nThe fault is still there, with {'the same' if same else 'another'} culprit.")
        if self._wishes.debug:
            _stop_at_culprit(again, symptom)
        return _try_the_form(again, investigator.stable_forms(found), found) if self._wishes.repair else 1

    def _earlier_repairs(self) -> list[Repair]:
        """Those that were in force when the step ran, but for lines that have been edited since."""
        found = [Repair.from_primitives(each).found_again() for each in self._stored.get("repairs", ())]
        for repair in filter(None, found):
            show(f"{repair.spots[0]} is repaired, as it was when the step ran.")
        return list(filter(None, found))

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = on_train_epoch_start

    def _caveat(self, trainer: Trainer) -> str:
        if self._incident.phase == "unknown":
            return " But it had not been reproduced at the time either, so this proves no fix."
        if self._stored["device"] != trainer.strategy.root_device.type:
            return (
                f" But it ran on {self._stored['device']}, with other kernels and random numbers: try it unfixed too."
            )
        return ""


def _try_the_form(again: Replay, candidates: tuple[Repair, ...], incident: Incident) -> int:
    if proven := prove(again, candidates, incident):
        show(f"With a stable form of {listed([each.spots[0] for each in proven])}, the step is finite.")
        return 0
    show("No stable form makes the step finite." if candidates else "No stable form applies to this fault.")
    return 1


def _stop_at_culprit(again: Replay, symptom: Symptom) -> None:
    """A first pass finds the culprit's number, and a second stops there."""
    tracer = Tracer(again.module)
    again.run(looking_for=symptom.kind, observer=tracer)
    if (origin := tracer.culprit()) is not None:
        stopping = Tracer(again.module, stop=(tracer.forward_value(origin.value).number, _debug))
        again.run(looking_for=symptom.kind, observer=stopping)


def _debug(frame: FrameType) -> None:
    show("The operator on this line has just run. Type c or q to leave.")
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    with torch.no_grad():
        debugger.interaction(frame, None)
