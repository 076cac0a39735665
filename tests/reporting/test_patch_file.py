"""``git apply nanwatch/fixes.patch`` edits the user's own files, and a bare run of them is finite."""

import linecache
import os
import pickle
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from kit import Toy, batches, diagnose, fit, is_finite, loader, trainer
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanwatch import NanDetector, NanWatch, OperatorRepair, StepSkipper

PATCH = Path("nanwatch/fixes.patch")
ROOT = "def objective(model, x, y):\n    size = (model.body(x) * y).square().sum(1)\n    return size.sqrt().mean()\n"
LOG = "def objective(model, x, y):\n    return -(model.body(x) - 200 * (y == 0)).sigmoid().log().mean()\n"


def blank(bad=range(2, 8)):
    return batches(lambda x, y: y[2].zero_(), bad=bad)


def script(text, name="train.py"):
    (path := Path(name).resolve()).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def model_of(path):
    linecache.checkcache()
    return Toy(runpy.run_path(str(path))["objective"])


def git(*words, cwd=None):
    subprocess.run(["git", *words], check=True, cwd=cwd, capture_output=True)


def assert_patch_cures(path, data=None, patch=PATCH, cwd=None):
    fit(broken := model_of(path), data or blank())
    assert not is_finite(broken)
    git("apply", patch.resolve(), cwd=cwd)
    fit(cured := model_of(path), data or blank())
    assert is_finite(cured)


def steps_of(watch):
    return " ".join(watch.summary.next_steps)


FILES = {
    "plain": ROOT.encode(),
    "CRLF": ROOT.replace("\n", "\r\n").encode(),
    "no final newline": ROOT.rstrip().encode(),
    "tabs and a form feed": ("\f\n" + ROOT.replace("    ", "\t")).encode(),
    "BOM": ROOT.replace("size", "größe").encode("utf-8-sig"),
    "latin-1": ("# coding: latin-1\n" + ROOT.replace("size", "größe")).encode("latin-1"),
    "several lines with CRLF": (
        b"import torch\r\ndef objective(model, x, y):\r\n    return torch.acos(\r\n"
        b"        1 - (model.body(x).sigmoid() * y)  # a row of ones\r\n        .mean(1) / 2\r\n    ).mean()\r\n"
    ),
    "no torch": f'"""Text."""\nfrom __future__ import annotations\n\n{LOG}'.encode(),
    "no import at all": f"@(lambda function: function)\n{LOG}".encode(),
    "F is a size": ("import torch.nn.functional as F\n" + LOG.replace("    re", "    B, F = x.shape\n    re")).encode(),
    "a lambda": b"other, objective = lambda: 0, lambda model, x, y: (model.body(x) * y).abs().sum(1).sqrt().mean()\n",
}


@pytest.mark.parametrize("name", FILES)
def test_the_patch_applies_to_any_file_and_keeps_its_line_ends(name):
    git("init")
    fit(model_of(path := script(FILES[name])), blank(), watch := NanWatch())
    assert f"git apply {PATCH.resolve()} to edit train.py:" in steps_of(watch)
    assert path.read_bytes() == FILES[name]
    assert_patch_cures(path)
    assert path.read_bytes().count(b"\r\n") == (path.read_bytes().count(b"\n") if "CRLF" in name else 0)
    assert path.read_bytes().endswith(b"\n") == FILES[name].endswith(b"\n")


@pytest.mark.parametrize("name", ['my "new" modèle\t.py', os.fsdecode(b"caf\xe9.py"), "src/a b/-net.py"], ids=ascii)
def test_the_patch_applies_outside_a_repository_whatever_the_file_is_called(name):
    diagnose(model_of(path := script(ROOT, name)), blank())
    assert_patch_cures(path)


def test_from_a_subfolder_the_next_step_names_the_top_of_the_repository(monkeypatch, tmp_path):
    git("init")
    path = script(ROOT, "src/train.py")
    (runs := tmp_path / "my runs").mkdir()
    monkeypatch.chdir(runs)
    fit(model_of(path), blank(), watch := NanWatch())
    assert f"git apply {shlex.quote(str(PATCH.resolve()))} in `{tmp_path}`" in steps_of(watch)
    assert tmp_path.name not in str(watch.summary.published())
    assert_patch_cures(path, cwd=tmp_path)


TWO_FAULTS = """\
import torch


def objective(model, x, y):
    size, cosine = (model.body(x) * y).square().sum(1), 1 - (model.body(x).sigmoid() * x.abs().clamp(max=1)).mean(1)
    {}
"""


@pytest.mark.parametrize("callbacks", [lambda: [NanWatch()], lambda: [NanDetector(), StepSkipper()]], ids=["on", "off"])
@pytest.mark.parametrize(
    "lines",
    [
        "return size.sqrt().mean() + cosine.acos().mean()",
        "first = torch.sqrt(\n        size\n    )\n    return first.mean() + torch.acos(\n        cosine\n    ).mean()",
    ],
    ids=["one statement", "two"],
)
def test_faults_of_different_steps_share_one_patch_with_repairs_on_or_off(lines, callbacks):
    data = blank(range(1, 4)) + batches(lambda x, y: x[2].zero_(), bad=range(1, 4))
    fit(model_of(path := script(TWO_FAULTS.format(lines))), data, *callbacks())
    assert_patch_cures(path, data)


def test_a_repair_around_an_earlier_one_gives_one_edit_with_both():
    lines = "return torch.sqrt(\n        size * cosine.acos().add(1)\n    ).mean()"
    data = batches(lambda x, y: x[2].zero_(), bad=range(1, 4)) + blank(range(1, 4))
    fit(model_of(path := script(TWO_FAULTS.format(lines))), data, watch := NanWatch(without="SampleFilter"))
    assert [incident.outcome for incident in watch.incidents] == ["repaired", "repaired"]
    assert len(watch.summary.next_steps) == 1
    assert_patch_cures(path, data)


def test_a_root_in_a_handwritten_adam_keeps_its_tiny_values():
    text = """\
def update(grad):
    mean, square = 0.1 * grad, 0.001 * grad * grad
    return mean / (square.sqrt() + 1e-12)

def objective(model, x, y):
    return (update(1e-8 * model.body(x) * y) * model.body(x)).mean()
"""
    path, grad = script(text), torch.tensor([1e-9, -3e-8, 0.0, 1.0])
    before = runpy.run_path(str(path))["update"](grad)
    diagnose(model_of(path), blank())
    assert_patch_cures(path)
    assert torch.equal(runpy.run_path(str(path))["update"](grad), before)


def test_an_edit_whose_text_raises_is_not_offered():
    incident = diagnose(model_of(script(f"def elsewhere():\n    import torch.nn.functional as F\n{LOG}")), blank())
    assert incident.advice.startswith("tried in a replay")
    assert incident.patch is None
    assert not PATCH.exists()


def test_an_edit_whose_text_gives_another_loss_is_not_offered():
    text = """\
import torch

def objective(model, x, y):
    logits = [model.body(x) - 200 * (y == 0)]
    p = logits[0].sigmoid()
    logits[0] = model.body(x)
    return -p.log().mean()
"""
    incident = diagnose(model_of(script(text)), blank())
    assert incident.advice.startswith("tried in a replay")
    assert incident.patch is None


def test_after_the_trial_the_users_function_is_as_it_was():
    model = model_of(script(LOG))
    code = model.objective.__code__
    assert diagnose(model, blank()).patch
    assert model.objective.__code__ is code
    assert "torch" not in model.objective.__globals__


def test_an_installed_library_is_never_patched():
    fit(model_of(script(ROOT, "site-packages/geometry.py")), blank(), watch := NanWatch())
    assert not PATCH.exists()
    assert "geometry.py:3, to" in steps_of(watch)


def test_a_notebooks_cell_gets_its_edit_in_words(monkeypatch):
    name = str(Path("ipykernel_7/123.py").resolve())
    monkeypatch.setitem(linecache.cache, name, (len(ROOT), None, ROOT.splitlines(keepends=True), name))
    exec(compile(ROOT, name, "exec"), names := {})
    fit(Toy(names["objective"]), blank(), watch := NanWatch())
    assert not PATCH.exists()
    assert "123.py:3, to `return size.masked_fill" in steps_of(watch)


def editing(path, change):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == 7 and change(path))


def test_the_patch_follows_a_file_that_is_edited_during_the_run():
    path = script(ROOT)
    edit = editing(path, lambda _: path.write_text("import math\n" + ROOT.replace(".sum(1)", ".sum(-1)")))
    fit(model_of(path), blank(), NanWatch(), edit)
    assert_patch_cures(path)


def test_there_is_no_patch_for_a_line_that_the_user_has_rewritten():
    path = script(ROOT)
    edit = editing(path, lambda _: path.write_text(ROOT.replace(".sqrt()", "")))
    fit(model_of(path), blank(), watch := NanWatch(), edit)
    assert not PATCH.exists()
    assert "git apply" not in steps_of(watch)


def test_a_resumed_run_has_the_patch_in_its_new_directory_until_it_is_applied():
    path = script(ROOT)
    fit(model_of(path), blank(), first := NanWatch(), logger=True).save_checkpoint("last.ckpt")
    assert b"masked_fill" not in Path("last.ckpt").read_bytes() + pickle.dumps(first)
    fit(model_of(path), blank(), NanWatch(), OperatorRepair(), logger=True, ckpt_path="last.ckpt", max_epochs=2)
    assert_patch_cures(path, patch="lightning_logs/version_1" / PATCH)
    fit(model_of(path), blank(), watch := NanWatch(), logger=True, ckpt_path="last.ckpt", max_epochs=2)
    assert not ("lightning_logs/version_2" / PATCH).exists()
    assert watch.summary.next_steps == ()


def test_a_fault_of_a_prediction_which_has_no_loss_to_compare_gets_its_patch_too():
    class Predicts(Toy):
        def predict_step(self, batch, batch_idx):
            return self.loss(*batch)

    def predictions(*callbacks):
        return torch.stack(trainer(*callbacks).predict(Predicts(model_of(path).objective), loader(blank())))

    path = script(LOG)
    assert not predictions(NanDetector()).isfinite().all()
    git("apply", PATCH)
    assert predictions().isfinite().all()
