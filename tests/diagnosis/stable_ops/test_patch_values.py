"""Written into the source, a patch gives each finite value that the user's lines gave, at the edges too."""

import importlib.util
import itertools
import re
import sys
import textwrap

import pytest
import torch
from kit import Toy, batches, diagnose

HEADER = "import torch\nimport torch.nn.functional as F\n\n\ndef formula(a, b):\n"
BIG = 300.0
CASES = {
    # The formula's lines, and the a and b with which its step fails.
    "sqrt": ("return a.sqrt()", 0, 1),
    "small power": ("return a**0.1", 0, 1),
    "negative power": ("return (a**-0.5).clamp(max=50)", 0, 1),
    "learnt power": ("return torch.pow(a, b / 2)", 0, 1),
    "two roots": ("return ((a * b).sqrt() + (a * a).sqrt()).sqrt()", 0, 1),
    "acos": ("return torch.acos(a * b)", 1, 1),
    "asin": ("return a.asin()", -1, 1),
    "atanh": ("return a.atanh()", 1, 1),
    "norm": ("return torch.stack([a, b]).norm(dim=0)", 0, 0),
    "vector norm": ("return torch.linalg.vector_norm(torch.stack([a, b], 1), 2, 1, True)", 0, 0),
    "std": ("return torch.stack([a, b]).std(0)", 1e-30, 2e-30),
    "atan2": ("return torch.atan2(a, b)", 1e-20, 0),
    "hypot": ("return torch.hypot(a, 2 * b)", 0, 0),
    "softmax": ("return torch.stack([a, b]).masked_fill(b == 0, -torch.inf).softmax(0)", 1, 0),
    "log_softmax": ("return F.log_softmax(torch.stack([a, b]).masked_fill(b == 0, -torch.inf), dim=0).exp()", 1, 0),
    "logsumexp": (
        "return (a + (0 * a).masked_fill(b == 0, -torch.inf).detach())[None].logsumexp(0).clamp(-1e35)",
        1,
        0,
    ),
    "clamped log": ("return a.log().clamp(min=-100)", 0, 1),
    "clamped quotient": ("return (a / b).clamp(-9, 9)", 1, 0),
    "clamped reciprocal": ("return torch.minimum(1 / a, b)", 0, 1),
    "clamped rsqrt": ("return a.rsqrt().clamp(max=1e3)", 0, 1),
    "discarded exp": ("return torch.where(b > 0, a.exp(), a)", BIG, 0),
    "discarded sinh": ("return torch.where(b > 0, torch.sinh(a) * b, a)", BIG, 0),
    "saturated exp": ("return a / (1 + torch.exp(-a))", -BIG, 1),
    "masked log": ("return (b != 0) * (a * b).log()", 1, 0),
    "softplus": ("return torch.log(1 + a.exp())", BIG, 1),
    "log2 of a sum": ("return (a.exp() + 0.5).log2()", BIG, 1),
    "mean of exp": ("return torch.stack([a, b])[None].exp().mean((0, 1)).log()", BIG, 1),
    "log1mexp": ("return (1 - (-a.abs()).exp()).log()", 1e-10, 1),
    "log1mexp by log1p": ("return torch.log1p(-torch.exp(-a.abs()))", 0.0, 1),
    "log1mexp by expm1": ("return (-torch.expm1(-a.abs())).log()", 0.0, 1),
    "dropout before a sigmoid": ("p = torch.sigmoid(F.dropout(a, 0.01) + torch.rand_like(a))\nreturn p.log()", -BIG, 1),
    "sample before a tanh": ("action = torch.tanh(a + torch.rand_like(a))\nreturn (1 - action**2).log()", BIG, 1),
    "noise inside a tanh": ("return (1 - torch.tanh(a + torch.rand_like(a)) ** 2).log()", BIG, 1),
    "noise before a softmax": ("p = torch.stack([a, b + torch.rand_like(a)]).softmax(0)\nreturn p[0].log()", -BIG, 1),
}
SECOND_ORDER = {"norm", "vector norm", "std"}
THROUGH_A_ROUNDED_PROBABILITY = {
    *("softplus", "log2 of a sum", "mean of exp", "log1mexp", "log1mexp by log1p"),
    *(name for name in CASES if " a sigmoid" in name or " a tanh" in name or " a softmax" in name),
}
NEED_COLUMNS = {"two roots", "saturated exp", "masked log"}


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.formula


def loss_of(formula, a, b, is_second_order):
    loss = formula(a, b)
    if is_second_order:
        (loss,) = torch.autograd.grad(torch.nn.functional.silu(loss).sum(), a, create_graph=True)
    return loss.sum()


def with_and_without_patch(folder, lines, failing, dtype, is_second_order=False):
    text = HEADER + textwrap.indent(lines, "    ") + "\n"
    formula = imported(folder / "original.py", text)

    def objective(model, x, y):
        a, b = torch.tensor([[failing[0], 0.5], [failing[1], 1.0]], dtype=dtype) * (1 + 0 * model.body[2].bias[0])
        return loss_of(formula, a, b, is_second_order)

    incident = diagnose(Toy(objective), batches(count=1), accelerator="cpu")
    if incident.patch is None:
        return formula, None
    header = re.match(r"# in place of lines? (\d+)(?: to (\d+))?", incident.patch)
    first, last = (int(header[1]), int(header[2] or header[1])) if header else (incident.line, incident.line)
    edited = text.splitlines()
    edited[first - 1 : last] = textwrap.indent(incident.patch, "    ").splitlines()
    return formula, imported(folder / "patched.py", "\n".join(edited))


def pairs(dtype, *, is_moderate):
    limits = torch.finfo(dtype)
    sizes = [0.5, 1.0, 2.0, 4.0]
    if not is_moderate:
        sizes += [0.0, limits.tiny, 1e-20, 1e-13, 1e-5, 1 - limits.eps / 2, 11.05, 85.0, BIG, 1e25, limits.max]
    values = [sign * size for size in sizes for sign in (1, -1)]
    return torch.tensor(list(itertools.product(values, values)), dtype=torch.float64).to(dtype).T.contiguous()


HALF = ["sqrt", "acos", "atanh", "hypot", "logsumexp", "discarded exp"]
DOUBLE = ["atanh", "log2 of a sum"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in CASES]
    + [(name, torch.float16) for name in HALF]
    + [(name, torch.float64) for name in DOUBLE],
    ids=str,
)
def test_a_patch_keeps_finite_values_and_cures_the_fault(name, dtype, tmp_path):
    if name in NEED_COLUMNS and sys.version_info < (3, 11):
        pytest.skip("the line has several calls that could be the one")
    lines, *failing = CASES[name]
    lines = lines.replace("-1e35", "-65000") if dtype == torch.float16 else lines
    failing = [value * 10 if value == BIG and dtype == torch.float64 else value for value in failing]
    original, patched = with_and_without_patch(tmp_path, lines, failing, dtype, name in SECOND_ORDER)
    assert patched is not None

    is_rounded = name in THROUGH_A_ROUNDED_PROBABILITY
    results = []
    for formula in (original, patched):
        torch.manual_seed(0)
        results.append(formula(*pairs(dtype, is_moderate=is_rounded)))
    was_finite, eps = results[0].isfinite(), torch.finfo(dtype).eps
    tolerance = 4000 * eps if is_rounded else 2 * eps if name in SECOND_ORDER else 0
    torch.testing.assert_close(results[1][was_finite], results[0][was_finite], rtol=tolerance, atol=0)

    a, b = (torch.tensor([value, 0.5], dtype=dtype, requires_grad=True) for value in failing)
    (gradient,) = torch.autograd.grad(loss := loss_of(patched, a, b, name in SECOND_ORDER), a)
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize(
    ("lines", "failing"), [("return (a.detach() + 1e-8).log() * b", 0), ("return a.square().sqrt()", BIG)]
)
def test_a_patch_that_widens_changes_finite_values_by_rounding_alone(lines, failing, tmp_path):
    original, patched = with_and_without_patch(tmp_path, lines, (failing, 1), torch.float16)
    a = torch.tensor([0.01, 0.5, 1, 11.05, 255], dtype=torch.float16)
    torch.testing.assert_close(patched(a, a).half(), original(a, a), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("lines", "failing"),
    [
        ("return (a.exp() + b).log()", (BIG, 1)),
        ("a = a.clone()\na.sqrt_()\nreturn a", (0, 1)),
        ("return torch.stack([value for value in a.sqrt()])", (0, 1)),
    ],
    ids=["a term that may be negative", "in place", "where := is not allowed"],
)
def test_where_no_edit_is_sure_to_keep_the_values_there_is_no_patch(lines, failing, tmp_path):
    assert with_and_without_patch(tmp_path, lines, failing, torch.float32)[1] is None


def test_a_patch_says_what_it_assumes_of_a_sums_weights(tmp_path):
    with_and_without_patch(tmp_path, "return (b * a.exp()).sum().log()", (BIG, 1), torch.float32)
    assert "# this assumes that b is never negative" in (tmp_path / "patched.py").read_text()
