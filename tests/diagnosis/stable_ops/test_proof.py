"""A form is proven by a replay, its patch works when it is written into the source, and nothing else gets one."""

import importlib.util
import re
import sys
import textwrap
from pathlib import Path

import failing_formulas
import pytest
import torch
import torch.nn.functional as F
from failing_formulas import FORMULAS
from kit import NAN, Toy, batches, diagnose, fit, fp16, is_finite, marked_line, put
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanwatch import NanDetector, OperatorRepair
from lightning_nanwatch.diagnosis.stable_ops.table import ADVICE, FORMS


def zero_row(x, y):
    y[2] = 0


def toy(objective):
    def attention():
        return nn.MultiheadAttention(2, 1, batch_first=True)

    return Toy(objective, lambda parameters: torch.optim.Adam(parameters, 1e-2, eps=1e-3), attention=attention)


def imported(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def patched(incident):
    """The text of the culprit's file, edited as the patch says."""
    lines = Path(incident.file).read_text().splitlines()
    plain, *headed = re.split(r"^# in place of lines? (\d+)(?: to (\d+))? of .*\n", incident.patch, flags=re.MULTILINE)
    edits = [(incident.line, incident.line, plain)] if plain else []
    edits += [(int(a), int(b or a), text) for a, b, text in zip(headed[::3], headed[1::3], headed[2::3], strict=True)]
    for first, last, text in sorted(edits, reverse=True):
        lines[first - 1 : last] = textwrap.indent(text, re.match(" *", lines[first - 1])[0]).splitlines()
    return "\n".join(lines)


def losses_of(objective, precision, *callbacks):
    """Of a run that meets the same bad batch in every step."""
    losses = []
    noting = LambdaCallback(on_train_batch_end=lambda trainer, model, outputs, *_: losses.append(outputs["loss"]))
    fit(model := toy(objective), batches(zero_row, bad=[0], count=1) * 12, *callbacks, noting, precision=precision)
    assert is_finite(model)
    return [loss.item() for loss in losses]


NEED_COLUMNS = {"cross_entropy_by_hand", "power_beside_other_powers", "padding_inside_torchs_attention"}
"""Their lines have several calls that could be the one."""


def test_every_form_has_a_failing_formula():
    assert {form for form, _ in FORMULAS.values()} == set(FORMS) == set(ADVICE)


@pytest.mark.parametrize("name", FORMULAS)
def test_with_its_patch_in_a_copy_of_the_source_a_run_is_finite_and_learns(name, tmp_path):
    (form, precision), objective = FORMULAS[name], getattr(failing_formulas, name)
    incident = diagnose(toy(objective), batches(zero_row, bad=[0], count=1), precision=precision)
    assert incident.advice.startswith(f"tried in a replay, where it removed the fault: {ADVICE[form]}")
    if name in NEED_COLUMNS and sys.version_info < (3, 11):
        assert incident.patch is None
        return
    assert incident.patch.splitlines()[-1].strip() in str(incident)
    mended = losses_of(getattr(imported(tmp_path / "copy.py", patched(incident)), name), precision)
    assert mended[-1] < mended[0]


@pytest.mark.parametrize("name", FORMULAS)
def test_a_run_in_which_every_step_fails_is_repaired_and_learns(name):
    (form, precision), repair, detector = FORMULAS[name], OperatorRepair(), NanDetector()
    losses = losses_of(getattr(failing_formulas, name), precision, repair, detector)
    assert {repaired.form for repaired in repair.repairs} == {form}
    counts = [3, 1] if name == "cross_entropy_on_two_lines" else [3]
    assert [(incident.count, incident.outcome) for incident in detector.incidents] == [(n, "repaired") for n in counts]
    assert losses[-1] < losses[-10]


@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("probability_from_an_earlier_line", "return -scores.log_softmax(-1)[torch.arange(6), 1].mean()"),
        ("softplus_by_hand", "return F.softplus(model.body(x) + far(y, 200)).mean()"),
        (
            "magnitude_of_silence",
            "return power.masked_fill(edge := power <= 0, 1).sqrt().masked_fill(edge, 0).mean() / math.sqrt(3)",
        ),
        ("cost_in_half", "cost = -((1 - p).float() + 1e-8).log()"),
    ],
)
def test_a_patch_is_in_the_users_own_terms(name, patch):
    data = batches(zero_row, bad=[0], count=1)
    assert diagnose(toy(getattr(failing_formulas, name)), data, precision=FORMULAS[name][1]).patch == patch


def zero_over_zero(model, x, y):
    return F.mse_loss(model.body(x), y / y.sum(1, keepdim=True))


def log_of_zero(model, x, y):
    return F.mse_loss(model.body(x), y.log())


def root_far_below_zero(model, x, y):
    return (model.body(x).abs() * y + y - 0.4).sqrt().mean()


def root_of_a_negative_among_large_numbers(model, x, y):
    return (model.body(x) * (y * 1e7 - 2).sqrt()).mean()


def root_of_zero_and_then_a_division_by_it(model, x, y):
    return (x / (model.body(x) * y).square().sum(1, keepdim=True).sqrt()).mean()


def overflow_that_arithmetic_hides(model, x, y):
    h = model.body(x) + failing_formulas.far(y, 95)
    return (torch.tensor(3e38) / h.exp() * 1e-38).mean()


@pytest.mark.parametrize(
    "objective",
    [
        zero_over_zero,
        log_of_zero,
        root_far_below_zero,
        root_of_a_negative_among_large_numbers,
        root_of_zero_and_then_a_division_by_it,
        overflow_that_arithmetic_hides,
    ],
)
def test_where_the_mathematics_gives_no_value_the_advice_is_a_suggestion(objective):
    incident = diagnose(Toy(objective), batches(zero_row))
    assert incident.patch is None and incident.advice.startswith("suggestion, not tried: ")


def test_bad_data_behind_a_mask_gets_no_patch():
    incident = diagnose(Toy(lambda model, x, y: (model.body(x) * y).exp().nanmean()), batches(put(NAN, into="y")))
    assert (incident.kind, incident.patch) == ("bad_data", None)


def test_a_form_counts_although_the_step_then_fails_elsewhere():
    def objective(model, x, y):
        energy = (model.body(x) * y).square().sum(1)
        first = torch.linalg.eigh(torch.diag_embed(model.body(x) * y)).eigenvectors.sum()
        return first + energy.sqrt().mean()

    incident = diagnose(Toy(objective), batches(zero_row))
    assert incident.op == "sqrt"
    assert "energy.masked_fill(edge := energy <= 0, 1).sqrt()" in incident.patch


def test_a_form_that_changes_finite_values_is_refused():
    def objective(model, x, y):
        p = (model.body(x) + failing_formulas.far(y, 300)).softmax(1)
        p.data.mul_(0.5)  # no version counter tells of this
        return -p.log().mean()

    assert diagnose(Toy(objective), batches(zero_row)).patch is None


def test_an_argument_far_outside_is_traced_to_its_line_and_gets_no_clamp():
    def objective(model, x, y):
        action = 2 * (0.1 * model.body(x) + 0.05 * x).tanh()  # here
        return torch.log(1 - action.pow(2) + 1e-6).mean()

    incident = diagnose(Toy(objective), batches(put(30.0)))
    assert "too far outside for rounding" in incident.cause and "action = 2 *" in incident.cause
    assert f"test_proof.py:{marked_line(objective)}" in incident.advice and "clamp" not in str(incident)


def test_an_argument_far_outside_is_traced_to_its_field():
    incident = diagnose(Toy(lambda model, x, y: (model.body(x) * (2 * y).log1p()).mean()), batches(put(-3.0, into="y")))
    assert "comes from batch[1]" in incident.cause and "clamp" not in incident.advice


def test_for_a_line_in_a_library_the_advice_leads_with_what_the_user_controls(tmp_path):
    text = "def size(v):\n    return v.square().sum(1).sqrt()\n"
    library = imported(tmp_path / "site-packages" / "geometry.py", text)
    model = Toy(lambda model, x, y: library.size(model.body(x) * y).mean())
    incident = diagnose(model, batches(zero_row))
    assert incident.advice.startswith(
        "suggestion, not tried: check sample 2 of batch[1] and batch[0], and the settings"
    )
    assert "In the library, tried in a replay" in incident.advice and incident.caller in incident.advice
    model = Toy(lambda model, x, y: library.size(model.body(x) + x.to(model.body(x).dtype)).mean())
    assert diagnose(model, batches(put(300.0)), **fp16()).advice.split(". ")[0].endswith("precision='bf16-mixed'")


@pytest.mark.parametrize(
    ("objective", "value"),
    [
        (lambda model, x, y: F.linear(model.body(x) + x, torch.full((2, 3), 1e9)).mean(), 1e30),
        (lambda model, x, y: (model.body(x) * (1 - x.detach().clamp(max=1 - 1e-10).mul(x > 9)).log()).mean(), 10.0),
    ],
)
def test_a_float32_run_is_never_told_to_use_float32(objective, value):
    advice = diagnose(Toy(objective), batches(put(value))).advice
    assert not re.search(r"in float32|\.float\(\)|32-true|bf16", advice)


def test_code_without_source_has_its_form_in_words():
    names = {}
    exec("def objective(model, x, y): return (model.body(x) * y).square().sum(1).sqrt().mean()", names)
    incident = diagnose(Toy(names["objective"]), batches(zero_row))
    assert incident.patch is None and incident.advice.startswith("tried in a replay")


def test_a_module_that_came_with_a_star_is_not_taken_for_a_tensor(tmp_path):
    text = "from kit import *\ndef f(model, x, y):\n    return {}.mean()\n"
    filled = "(base := model.body(x).abs() * y).masked_fill(edge := base <= 0, 1)"
    for name, call, patch in [
        ("known", "torch.sqrt(model.body(x).abs() * y)", f"torch.sqrt({filled}).masked_fill(edge, 0)"),
        ("unknown", "F.softmax(model.body(x).masked_fill(y == 0, -INF), 1)[:, 0]", None),
    ]:
        incident = diagnose(Toy(imported(tmp_path / f"{name}.py", text.format(call)).f), batches(zero_row))
        assert incident.patch is None if name == "unknown" else incident.patch == f"return {patch}.mean()"


def test_a_patch_imports_what_its_file_lacks(tmp_path):
    text = "def objective(model, x, y):\n    return -(model.body(x) - 200 * (y == 0)).sigmoid().log().mean()\n"
    incident = diagnose(Toy(imported(tmp_path / "bare.py", text).objective), batches(zero_row))
    mended = losses_of(imported(tmp_path / "copy.py", patched(incident)).objective, "32-true")
    assert mended[-1] < mended[0]


@pytest.mark.parametrize(("name", "is_clear"), [("cost_in_half", True), ("power_beside_other_powers", False)])
def test_where_python_gives_no_columns_a_patch_is_written_only_for_a_line_without_doubt(name, is_clear, monkeypatch):
    monkeypatch.setattr("lightning_nanwatch.diagnosis.stable_ops.mode._end_of_the_call", lambda frame: None)
    incident = diagnose(toy(getattr(failing_formulas, name)), batches(zero_row, bad=[0], count=1))
    assert incident.advice.startswith("tried in a replay") and (incident.patch is not None) == is_clear


@pytest.mark.parametrize("scale", [1.0, 1e-14])
def test_a_suggested_eps_is_far_below_the_values_under_the_root(scale):
    def objective(model, x, y):
        square = scale * (model.body(x).sigmoid() * y).square()
        with torch._C.DisableTorchFunction():  # which hides the call from every stable form
            return square.sqrt().mean()

    advice = diagnose(Toy(objective), batches(zero_row)).advice
    assert 1e-16 * scale < float(re.search(r"sqrt\(x \+ (.*?)\)", advice)[1]) < 1e-12 * scale
