"""Write a sample of every stored format, with the lightning_nanwatch that is first on the path.

At a release that changes a format: python tests/stored/make_samples.py tests/stored/VERSION
"""

import json
import os
import pickle
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

import lightning_nanwatch as nw

HERE = Path(__file__).resolve().parent
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def troubled():
    """Under a relative name, so that no sample holds a folder of the machine that made it."""
    Path("sample.py").write_text(source := (HERE / "sample.py").read_text())
    exec(compile(source, "sample.py", "exec"), names := {"__name__": "sample"})
    return names["Troubled"]()


def named_samples(model):
    return DataLoader(
        [{"name": f"scan-{index}", "x": x} for index, x in enumerate(model.train_dataloader().dataset)], 8
    )


def hf_trainer(max_steps):
    import transformers

    class Troubled(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model.loss(inputs["x"])

    model = troubled()
    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(
        "run", max_steps=max_steps, save_strategy="epoch", max_grad_norm=0, use_cpu=True, **quiet
    )
    optimizer = model.configure_optimizers()
    optimizers = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    rows = [{"x": x} for x in model.train_dataloader().dataset]
    return Troubled(model, arguments, train_dataset=rows, optimizers=optimizers)


def of_lightning(target):
    callbacks = [nw.NanWatch(), nw.SampleFilter(), nw.OperatorRepair(), nw.Rollback()]
    detector = nw.NanDetector(save="replay", dirpath="nanwatch")
    trainer = pl.Trainer(callbacks=[*callbacks, detector], accelerator="cpu", max_epochs=1, **QUIET)
    trainer.fit(troubled())
    trainer.save_checkpoint(target / "lightning.ckpt")
    (target / "callbacks.pkl").write_bytes(pickle.dumps(callbacks))
    shutil.copytree("nanwatch", target / "nanwatch", ignore=shutil.ignore_patterns("report.*"))  # nothing reads those


def of_a_plain_loop(target):
    """Its samples have strings as ids."""
    model, callbacks = troubled(), [nw.NanWatch(), nw.SampleFilter(id_key="name"), nw.NanDetector(save="none")]
    loader = named_samples(model)
    with nw.LoopWatch(model, model.configure_optimizers(), callbacks=callbacks, dataloader=loader) as watch:
        for batch in loader:
            watch.step(lambda batch: model.loss(batch["x"]), batch)
        (target / "loop-watch.json").write_text(json.dumps(watch.state_dict(), indent=1))


def of_hugging_face(target):
    nw.watch_hf_trainer(trainer := hf_trainer(max_steps=30), [nw.NanWatch(), nw.NanDetector(save="none")])
    trainer.train()
    shutil.copy("run/checkpoint-30/nanwatch.json", target / "hugging-face.json")


def main(target):
    target.mkdir()
    socket.gethostname = lambda: "host"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        of_lightning(target)
        of_a_plain_loop(target)
        if hasattr(nw, "watch_hf_trainer"):
            of_hugging_face(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
