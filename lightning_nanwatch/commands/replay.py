"""``nanwatch replay``: run a saved step under a real Trainer, and say whether its fault is still there."""

import functools
import importlib
import logging
import os
import pdb
import sys
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.base.text import show
from lightning_nanwatch.diagnosis.diagnose import prove
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.results import Fault
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.integrations.lightning.flavours import Callback, package_of
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.replay import saved_steps
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.reporting import incident_files
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.training_state import Inventory

PRECISIONS = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true", "64-true")
_ENTRY_POINTS = {"training_step": "fit", "validation_step": "validate", "test_step": "test", "predict_step": "predict"}
_PLACEHOLDER_BATCHES: Any = range(10_000)  # none is fetched, but a scheduler may ask how many there are


class _Done(Exception):
    """Leaves the Trainer, with the exit status as its argument."""


def replay(options: Namespace) -> int:
    folder = _replayable_folder(options.dir)
    incident = incident_files.read_incident(folder)
    stored = incident_files.read_replay(folder)
    module = _make_model(options.model, options.config)
    precision = options.precision or stored["precision"]
    show(f"Replaying step {incident.step} of {folder} in {precision} on {options.device}.")
    package = package_of(module)
    logging.getLogger(package.__name__).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"precision": precision}
        if precision == "16-mixed":  # on a CPU that would mean bfloat16, and Lightning 2.2's own scaler is for CUDA
            scaler = torch.amp.GradScaler(options.device)
            settings = {"plugins": [package.plugins.MixedPrecision(precision, options.device, scaler)]}
        trainer = package.Trainer(
            accelerator=options.device,
            devices=1,
            callbacks=[_ReplayCallback(incident, stored, options)],
            accumulate_grad_batches=stored["accumulate_grad_batches"],
            default_root_dir=scratch,
            max_epochs=1,
            num_sanity_val_steps=0,
            limit_val_batches=0 if stored["hook"] == "training_step" else None,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **settings,
        )
        try:
            getattr(trainer, _ENTRY_POINTS[stored["hook"]])(module, torch.utils.data.DataLoader(_PLACEHOLDER_BATCHES))
        except _Done as done:
            return done.args[0]
    raise ValueError(f"the model's {stored['hook']} was never reached")


def _replayable_folder(path: str) -> str:
    folders = incident_files.incident_folders(path)
    replayable = list(filter(incident_files.has_replay, folders))
    if not replayable:
        why = "was not saved for a replay; use NanDetector(save='replay')" if folders else "holds no incident"
        raise ValueError(f"{path} {why}")
    if len(replayable) > 1:
        show(f"{len(replayable)} incidents can be replayed, and this takes the first. Name a folder for another.")
    return replayable[0]


def _make_model(factory: str | None, config: str | None) -> Any:
    """With both, the factory is the class whose arguments the config's ``model`` section holds."""
    if factory is None and config is None:
        raise ValueError("say how to make the model, with --model package.module:factory or --config config.yaml")
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    make: Any = None
    if factory is not None:
        module, _, name = factory.rpartition(":")
        if not module or not name:
            raise ValueError(f"--model must look like package.module:factory, but is {factory!r}")
        if module.endswith(".py"):  # pkgutil.resolve_name would refuse a script such as 01-train.py
            sys.path.insert(0, str(Path(module).resolve().parent))
            module = Path(module).stem
        make = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    model = _from_config(config, make) if config else make and make()
    if not hasattr(model, "training_step"):
        raise ValueError(f"{factory or config} gives a {type(model).__name__}, and not a LightningModule")
    return model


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
        parser.add_subclass_arguments(cls if isinstance(cls, type) else torch.nn.Module, "model", fail_untyped=False)
    elif isinstance(cls, type):
        parser.add_class_arguments(cls, "model", fail_untyped=False)
    else:
        raise ValueError(f"{path} does not name the model's class_path; add --model package.module:Class")
    # Through its text, so that 1e-4 is read as LightningCLI reads it: PyYAML takes it for a string.
    parsed = parser.parse_string(yaml.safe_dump({"model": section}))
    return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed).model


class _ReplayCallback(Callback):
    """Replays the step in place of the first batch, when the model is set up and no data hook has run."""

    def __init__(self, incident: Incident, stored: dict[str, Any], options: Namespace) -> None:
        self._incident, self._stored, self._options = incident, stored, options

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if different := saved_steps.load_state(pl_module, self._stored, trainer.strategy.root_device):
            if len(different) >= len(self._stored["tensors"]):
                raise ValueError(f"this is not the model of the incident: they differ in {listed(different, most=3)}")
            show(f"The model and the file do not share {listed(different, most=3)}; those stay as they were made.")
        loop = TrainerLoop(trainer)
        tracker = MutableStateTracker(Inventory(pl_module))
        try:
            if not self._options.precision and self._stored["layers"]:
                loop.precision.switch(PrecisionSetting(loop.precision.setting.dtype, tuple(self._stored["layers"])))
            raise _Done(self._replay(trainer, loop, tracker))
        finally:
            loop.precision.close()

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = on_train_epoch_start

    def _replay(self, trainer: Trainer, loop: TrainerLoop, tracker: MutableStateTracker) -> int:
        incident, stored, device = self._incident, self._stored, loop.ranks.device
        tracker.renew()
        stage = str(trainer.state.stage and trainer.state.stage.value)
        state = tracker.undo_point(loop.logged_tables())
        batches = saved_steps.recorded_batches(stored, stage, device, state, trainer.precision_plugin.convert_input)
        replayer = Replayer(loop, tracker, None, (), True, loop.ranks)
        relocated = [Repair.from_primitives(repair).relocated() for repair in stored.get("repairs", ())]
        replayer.repairs = list(filter(None, relocated))  # but for lines that have been edited since
        for repair in replayer.repairs:
            show(f"{repair.spots[0]} is repaired, as it was when the step ran.")
        step = replayer.of(batches)
        if (outcome := step.run()).finite:
            caveat = ""
            if incident.phase == "unknown":
                caveat = " But it had not been reproduced at the time either, so this proves no fix."
            elif (ran_on := stored["device"]) != device.type:
                caveat = f" But it ran on {ran_on}, with other kernels and random numbers: try it unfixed too."
            show(f"The step is finite: the fault is gone.{caveat}")
            return 0
        symptom = outcome.symptom or Symptom("exception", str(outcome.error).split()[0].rstrip(":"))
        diagnoser = Diagnoser(loop, replayer, lambda incident: None, Clock())
        found = diagnoser.diagnose(batches, Fault(symptom, incident.step), step)
        if outcome.error and found.phase == "unknown":
            raise ValueError(f"the step raised {outcome.error}")
        same = (found.module, found.op, found.tensor) == (incident.module, incident.op, incident.tensor)
        show(f"{found}\nThe fault is still there, with {'the same' if same else 'another'} culprit.")
        if self._options.pdb:  # a first pass finds the culprit's number, and a second stops there
            step.run(looking_for=symptom.kind, observer=(tracer := Tracer(step.module)))
            if (origin := tracer.culprit()) is not None:
                tracer = Tracer(step.module)
                tracer.breakpoints[origin.value.forward.number] = _debug
                step.run(looking_for=symptom.kind, observer=tracer)
        if not self._options.repair:
            return 1
        if proven := prove(step, candidates := diagnoser.stable_forms(found), found):
            show(f"With a stable form of {listed([repair.spots[0] for repair in proven])}, the step is finite.")
            return 0
        show("No stable form makes the step finite." if candidates else "No stable form applies to this fault.")
        return 1


def _debug(frame: FrameType) -> None:
    show("The operator on this line has just run. Type c or q to leave.")
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    with torch.no_grad():
        debugger.interaction(frame, None)
