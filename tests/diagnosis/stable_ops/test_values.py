"""Each form is held to float64, in value and gradient, on both sides of its edge."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch.diagnosis.stable_ops.mode import RepairMode, Trial
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite, Repair
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS

SHAPE = (8, 5)
SLACK = 1e-5


@dataclass
class Formula:
    form: str
    op: str
    written: Callable
    """On one line, as the user has it."""
    draw: Callable
    """Arguments of which the first rows are at or past the edge, and the others short of it."""
    exact: Callable | None = None
    """In float64, where the written formula has no value or gradient there either."""
    dtype: torch.dtype = torch.float32
    order: int = 1
    """The derivative that fails."""

    def repaired(self, trial=None):
        code, dtype = self.written.__code__, str(self.dtype).removeprefix("torch.")
        spot = CallSite(self.op, code.co_filename, code.co_firstlineno)
        return RepairMode([Repair(self.form, (spot,), dtype, SLACK)], trial)


def normal(scale=1.0):
    return torch.randn(SHAPE) * scale


def uniform(low, high):
    return torch.empty(SHAPE).uniform_(low, high)


def rows(at_edge, inside):
    return torch.cat([at_edge[:3], inside[3:]])


def logits():
    return rows(normal() + torch.tensor([0.0, 150, -20, 1, 40]), normal(3))


def either_sign(values):
    return values * normal().sign()


def zero_or_just_below():
    return rows(uniform(-SLACK, 0) * (normal() > 0), 10 ** uniform(-6, 2))


def one_or_just_past():
    return either_sign(rows(1 + uniform(0, SLACK / 2) * (normal() > 0), uniform(0, 0.99)))


def flat_at_edge(function, is_inside, edge):
    """The function inside its domain, and a constant at the edge. Indexing shares nothing with the forms."""

    def exact(x):
        result = edge(x.detach()).clone()
        result[is_inside(x)] = function(x[is_inside(x)])
        return result

    return exact


def by_rows(function, is_regular, at_edge=0.0):
    def exact(x):
        inside = function(x[is_regular(x)])
        result = inside.new_full((len(x), *inside.shape[1:]), at_edge)
        result[is_regular(x)] = inside
        return result

    return exact


def root_like(function):
    return flat_at_edge(function, lambda x: x > 0, torch.zeros_like)


def arc_like(function, edge=1.0):
    return flat_at_edge(function, lambda x: x.abs() < 1, lambda x: function(x.clamp(-edge, edge)))


def log_of_the_others(x):
    others = x[:, None].masked_fill(torch.eye(SHAPE[1], dtype=torch.bool), -math.inf)
    return others.logsumexp(2) - x.logsumexp(1, keepdim=True)


def zero_rows():
    return rows(torch.zeros(SHAPE), normal())


def masked():
    return rows(torch.full(SHAPE, -math.inf), normal().masked_fill(torch.tensor([0, 1, 0, 1, 0]) > 0, -math.inf))


def large(low=100, high=600):
    return rows(uniform(low, high), normal(3))


KEPT = torch.tensor([1.0, 1, 0, 1, 0])
PICKED = torch.arange(8), torch.tensor([0, 2, 3, 1, 4, 0, 1, 2])
FORMULAS = {
    "log of softmax": Formula("log_softmax", "log", lambda x: F.softmax(x, dim=1).log(), logits),
    "log2 of a picked probability": Formula("log_softmax", "log2", lambda x: x.softmax(1)[PICKED].log2(), logits),
    "log of 1 less softmax": Formula(
        "log_softmax", "log", lambda x: (1 - x.softmax(1)).log(), logits, log_of_the_others
    ),
    "log of sigmoid": Formula("logsigmoid", "log", lambda x: torch.log(x.sigmoid()), lambda: -large(110)),
    "log of 1 less sigmoid": Formula(
        "logsigmoid", "log", lambda x: (1 - x.sigmoid()).log(), lambda: large(18), lambda x: -(1 + x.exp()).log()
    ),
    "log of tanh's derivative": Formula(
        "log_tanh_slope", "log", lambda x: (1 - x.tanh() ** 2).log(), lambda: large(10), lambda x: -2 * x.cosh().log()
    ),
    "log of 1 plus exp": Formula("softplus", "log", lambda x: torch.log(1 + torch.exp(x)), large),
    "log1p of exp": Formula("softplus", "log1p", lambda x: x.exp().log1p(), large),
    "log of two exps": Formula("softplus", "log", lambda x: (x.exp() + (-x).exp()).log(), large),
    "log of a sum of exp": Formula(
        "logsumexp", "log", lambda x: x.exp().sum(1).log(), lambda: large(110) * normal()[:, :1].sign()
    ),
    "log of a mean of exp": Formula("logsumexp", "log", lambda x: x.exp().mean(dim=1, keepdim=True).log(), large),
    "log of a masked sum": Formula("logsumexp", "log", lambda x: (x.exp() * KEPT).sum(1).log(), large),
    "log of softmax by hand": Formula("logsumexp", "log", lambda x: (x.exp() / x.exp().sum(1, True)).log(), logits),
    "log of 1 less exp": Formula(
        "log1mexp", "log", lambda x: (1 - x.exp()).log(), lambda: -rows(uniform(1e-9, 1e-8), uniform(0.01, 9))
    ),
    "sqrt": Formula("root", "sqrt", lambda x: torch.sqrt(input=x), zero_or_just_below, root_like(torch.sqrt)),
    "sqrt in place": Formula("root", "sqrt", lambda x: (x * 1).sqrt_(), zero_or_just_below, root_like(torch.sqrt)),
    "a small power": Formula("root", "pow", lambda x: x**0.3, zero_or_just_below, root_like(lambda x: x**0.3)),
    "a power above 1": Formula(
        "root", "pow", lambda x: x.pow(1.5), zero_or_just_below, root_like(lambda x: x**1.5), order=2
    ),
    "acos": Formula("arc", "acos", lambda x: x.arccos(), one_or_just_past, arc_like(torch.acos)),
    "asin": Formula("arc", "asin", lambda x: torch.asin(x), one_or_just_past, arc_like(torch.asin)),
    "atanh": Formula("arc", "atanh", lambda x: x.atanh(), one_or_just_past, arc_like(torch.atanh, 1 - 2**-24)),
    "norm": Formula(
        "norm",
        "norm",
        lambda x: torch.norm(x, dim=1),
        zero_rows,
        by_rows(lambda x: x.square().sum(1).sqrt(), lambda x: x.any(1)),
        order=2,
    ),
    "vector_norm": Formula(
        "norm",
        "vector_norm",
        lambda x: torch.linalg.vector_norm(x, 2, -1, True),
        zero_rows,
        by_rows(lambda x: x.square().sum(1, keepdim=True).sqrt(), lambda x: x.any(1)),
        order=2,
    ),
    "std": Formula(
        "std",
        "std",
        lambda x: x.std(1),
        lambda: rows(normal(1e-30) * torch.arange(8)[:, None], normal()),
        by_rows(lambda x: x.var(1).sqrt(), lambda x: x.var(1) > 1e-38),
        order=2,
    ),
    "atan2": Formula(
        "origin",
        "atan2",
        lambda x: torch.atan2(x[:, 0], x[:, 1]),
        zero_rows,
        by_rows(lambda x: torch.atan2(x[:, 0], x[:, 1]), lambda x: x.any(1)),
        order=2,
    ),
    "hypot": Formula(
        "origin",
        "hypot",
        lambda x: x[:, 0].hypot(x[:, 1]),
        zero_rows,
        by_rows(lambda x: x[:, :2].square().sum(1).sqrt(), lambda x: x.any(1)),
    ),
    "a masked row": Formula(
        "masked_row",
        "softmax",
        lambda x: x.softmax(-1),
        masked,
        by_rows(lambda x: x.softmax(1), lambda x: x[:, 0] > -9),
    ),
    "a masked row's total": Formula(
        "masked_row",
        "logsumexp",
        lambda x: x.logsumexp(1).exp(),
        masked,
        by_rows(lambda x: x.exp().sum(1), lambda x: x[:, 0] > -9),
    ),
    "exp behind where": Formula("discarded_branch", "exp", lambda x: torch.where(x < 0, x.exp(), x), large),
    "a root behind an index": Formula(
        "discarded_branch", "sqrt", lambda x: x.sqrt()[x > 0], lambda: zero_rows().round(), lambda x: x[x > 0].sqrt()
    ),
    "a quotient behind a mask": Formula(
        "discarded_branch",
        "div",
        lambda x: (x.sin() / x).masked_fill(x == 0, 1),
        lambda: zero_rows() * 9,
        lambda x: torch.sinc(x / math.pi),
    ),
    "a mask that is multiplied in": Formula(
        "masked_product",
        "mul",
        lambda x: x.masked_fill(KEPT == 0, -math.inf) * KEPT,
        normal,
        lambda x: x * KEPT,
    ),
    "log of a product": Formula("logsigmoid", "log", lambda x: x.sigmoid().prod(1).log(), lambda: -large(30, 60)),
    "an eps in float16": Formula(
        "eps_in_float32", "add", lambda x: x / (x.abs().sum(1, True) + 1e-8) * x, zero_rows, dtype=torch.float16
    ),
    "an eps in bfloat16": Formula(
        "eps_in_float32",
        "clamp",
        lambda x: (1 - x.clamp(max=1 - 1e-3)).log(),
        lambda: rows(torch.ones(SHAPE), uniform(0, 0.9)),
        dtype=torch.bfloat16,
    ),
    "a square in float16": Formula(
        "square_in_float32", "pow", lambda x: x.pow(2).sum(1).sqrt(), lambda: large(300), dtype=torch.float16
    ),
}


def measured(function, x, order):
    """The value, and the derivatives of a weighted sum of it."""
    x = x.clone().requires_grad_()
    found = [function(x)]
    for _ in range(order):
        weights = torch.linspace(0.5, 1.5, found[-1].numel()).view(found[-1].shape).to(found[-1].dtype)
        found += torch.autograd.grad((found[-1] * weights).sum(), x, create_graph=True)
    return [tensor.detach().double() for tensor in found]


def test_every_form_has_a_formula():
    assert {formula.form for formula in FORMULAS.values()} == set(FORMS)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_form_has_the_value_and_gradient_of_float64(name):
    formula = FORMULAS[name]
    tolerance = max(2e-4, 4 * torch.finfo(formula.dtype).eps)
    for seed in range(20):
        torch.manual_seed(seed)
        x, trial = formula.draw().to(formula.dtype), Trial()
        with formula.repaired(trial):
            ours = measured(formula.written, x, formula.order)
        exact = measured(formula.exact or formula.written, x.double(), formula.order)
        torch.testing.assert_close(ours, exact, rtol=tolerance, atol=tolerance)
        assert trial.replaced and not trial.disagrees


@pytest.mark.parametrize("name", FORMULAS)
def test_as_it_is_written_a_formula_fails_at_its_edge(name):
    torch.manual_seed(0)
    formula = FORMULAS[name]
    bare = measured(formula.written, formula.draw().to(formula.dtype), formula.order)
    assert not all(tensor.isfinite().all() for tensor in bare)


@pytest.mark.parametrize(
    "name", [name for name, formula in FORMULAS.items() if formula.form in ("root", "arc", "norm", "std")]
)
def test_elements_away_from_the_edge_keep_their_bits(name):
    torch.manual_seed(0)
    formula = FORMULAS[name]
    x = formula.draw()
    with formula.repaired():
        ours = measured(formula.written, x, 1)
    assert all(
        torch.equal(one[3:], other[3:]) for one, other in zip(ours, measured(formula.written, x, 1), strict=True)
    )


@pytest.mark.parametrize(
    ("name", "argument"),
    [("sqrt", -2.0), ("sqrt", math.nan), ("a small power", -1e-3), ("acos", 1.01), ("log of 1 less exp", 2.0)],
)
def test_a_form_does_not_hide_an_argument_that_is_wrong(name, argument):
    with FORMULAS[name].repaired():
        assert FORMULAS[name].written(torch.tensor([argument])).isnan().all()


def test_a_discarded_value_that_is_used_after_all_still_fails():
    formula = Formula("discarded_branch", "log", lambda x: x.log(), None)
    with formula.repaired():
        assert formula.written(torch.tensor([-2.0])).isnan().all()


def test_the_same_operator_on_another_line_is_left_alone():
    with FORMULAS["sqrt"].repaired():
        assert measured(lambda x: x.sqrt(), torch.zeros(1), 1)[1].isinf().all()


def test_a_probability_that_was_changed_in_place_is_taken_as_it_is():
    formula = Formula("log_softmax", "log", lambda x: x.softmax(0).mul_(2).log(), None)
    with formula.repaired():
        assert formula.written(torch.zeros(2)).tolist() == [0, 0]


def test_a_probability_made_without_gradients_gets_none_through_its_logarithm():
    formula = Formula("logsigmoid", "log", lambda x: torch.no_grad()(lambda: x.sigmoid())().log(), None)
    with formula.repaired():
        result = formula.written(torch.tensor(-200.0, requires_grad=True))
    assert (result.item(), result.requires_grad) == (-200, False)


@pytest.mark.parametrize("can_redispatch", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["sqrt", "log of softmax"])
def test_a_checkpoint_is_recomputed_with_the_form(name, reentrant, can_redispatch, monkeypatch):
    if not can_redispatch:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    formula = FORMULAS[name]
    direct, recomputed = (x.clone().requires_grad_() for x in [formula.draw()] * 2)
    with formula.repaired():
        formula.written(direct).sum().backward()
        checkpoint(formula.written, recomputed, use_reentrant=reentrant).sum().backward()
    assert direct.grad.isfinite().all() and torch.equal(direct.grad, recomputed.grad)
