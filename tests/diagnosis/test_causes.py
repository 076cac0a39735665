"""One fault of each kind: the right operator, line, cause and advice."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, INF, NAN, Toy, batches, diagnose, fp16, marked_line, put

FAULTS = []


def fault(corrupt, op, kind, advice, *, phase="forward", half=False, cause=""):
    def register(objective):
        FAULTS.append(pytest.param(objective, corrupt, op, kind, advice, phase, half, cause, id=objective.__name__))
        return objective

    return register


def zero_row(x, y):
    y[2] = 0


def negate(x, y):
    y.neg_()


@fault(put(200.0), "exp", "overflow", "logsumexp", cause="float32 ends at 3.4e38")
def softmax_by_hand(model, x, y):
    weights = (model.body(x) + x).exp()  # here
    return F.mse_loss(weights / weights.sum(1, keepdim=True), y)


@fault(put(5000.0), "exp", "overflow", "logsumexp")
def exp_past_float64(model, x, y):
    return (model.body(x) + x).exp().mean()  # here


@fault(put(400.0), "matmul", "overflow", "scale before the product", half=True, cause="would reach 1.6e5")
def product_scaled_late(model, x, y):
    query = model.body(x) + x
    scores = query @ query.T  # here
    return (scores / 100).softmax(-1)[:, 0].mean()


@fault(put(300.0), "pow", "overflow", ".float()", half=True)
def square_in_half(model, x, y):
    h = model.body(x) + x.half()
    return h.pow(2).float().mean() * 1e-3  # here


@fault(put(1e5), "linear", "overflow", "normalise", half=True, cause="would reach 1e5")
def input_too_large_for_autocast(model, x, y):
    return F.mse_loss(model.body[2](model.body[0](x)), y)  # here


@fault(put(-200.0), "exp", "overflow", "mask before the operator", cause="hides it")
def sigmoid_by_hand(model, x, y):
    decay = torch.exp(-(model.body(x) + x))  # here
    return F.mse_loss(1 / (1 + decay), y)


@fault(zero_row, "div", "eps_underflow", "float32", half=True, cause="1e-08 in add")
def eps_added_in_half(model, x, y):
    h = model.body(x) * y.half()
    return (h / (h.abs().amax(1, keepdim=True) + 1e-8)).mean()  # here


@fault(zero_row, "normalize", "eps_underflow", "float32", half=True, cause="1e-12")
def eps_of_normalize_in_half(model, x, y):
    return F.normalize(model.body(x) * y.half()).mean()  # here


@fault(put(50.0), "log", "eps_underflow", "float32", half=True, cause="rounds to 1")
def one_minus_eps_in_half(model, x, y):
    p = (model.body(x) + x.half()).sigmoid().clamp(1e-4, 1 - 1e-4)
    return -(1 - p).log().mean()  # here


@fault(put(300.0), "log", "probability_underflow", "log_softmax")
def log_of_softmax(model, x, y):
    return -((model.body(x) + x).softmax(1).log() * y).mean()  # here


@fault(put(40.0), "log", "probability_underflow", "binary_cross_entropy_with_logits", cause="exactly 1")
def log_of_one_minus_sigmoid(model, x, y):
    p = (model.body(x) + x).sigmoid()
    return -torch.log(1 - p).mean()  # here


@fault(zero_row, "log1p", "probability_underflow", "keep x below 0", cause="log-probability of exactly 0")
def odds_of_a_certain_answer(model, x, y):
    log_p = -(model.body(x) * y).square().mean(1) - y[:, 0]
    return (log_p - torch.log1p(-torch.exp(log_p))).mean()  # here


@fault(zero_row, "log", "probability_underflow", "keep x below 0", cause="log-probability of exactly 0")
def odds_by_subtraction(model, x, y):
    log_p = -(model.body(x) * y).square().mean(1) - y[:, 0]
    return (log_p - (1 - log_p.exp()).log()).mean()  # here


@fault(zero_row, "log", "probability_underflow", "keep x below 0", cause="log-probability of exactly 0")
def odds_by_expm1(model, x, y):
    log_p = -(model.body(x) * y).square().mean(1) - y[:, 0]
    return (log_p - torch.log(-torch.expm1(log_p))).mean()  # here


@fault(negate, "div", "division_by_zero", "max(count, 1)", cause="the denominator is the Python number 0")
def divided_by_a_python_count(model, x, y):
    return model.body(x).square().sum() / int((y > 0).sum())  # here


@fault(zero_row, "div", "division_by_zero", "eps", cause="the denominator comes from amax")
def divided_by_integers(model, x, y):
    return (model.body(x) / (y > 0).long().amax(1, keepdim=True)).mean()  # here


@fault(negate, "div", "empty_reduction", "check batch[1]. Only if other", cause="the selection comes from batch[1]")
def masked_mean_by_hand(model, x, y):
    mask = y > 0
    return (model.body(x).square() * mask).sum() / mask.sum()  # here


@fault(put(1e-5, into="y", at=2), "div", "underflow", "float32", half=True)
def square_rounded_to_zero(model, x, y):
    square = (y @ y.T).diagonal()[:, None]
    return (model.body(x) * square / square).mean()  # here


@fault(put(-2.0, into="y"), "log", "domain", "why batch[1] holds", cause="log(-2) is nan")
def log_of_a_negative(model, x, y):
    return F.mse_loss(model.body(x), y.log())  # here


@fault(put(-1e-7, into="y"), "sqrt", "domain", "eps inside the root", cause="sqrt(-1e-7)")
def root_of_a_negative(model, x, y):
    return F.mse_loss(model.body(x), y.sqrt())  # here


@fault(put(-2.0, into="y"), "pow", "domain", "would hide the mistake")
def fractional_power_of_a_negative(model, x, y):
    return F.mse_loss(model.body(x), y**0.3)  # here


@fault(put(2.0000005, into="y"), "acos", "domain", "-1 + eps")
def acos_past_one(model, x, y):
    return F.mse_loss(model.body(x), torch.acos(y / 2))  # here


@fault(zero_row, "div", "division_by_zero", "eps", cause="0/0")
def zero_over_zero(model, x, y):
    return F.mse_loss(model.body(x), y / y.sum(1, keepdim=True))  # here


@fault(negate, "mean", "empty_reduction", "clamp_min(1)", cause="[0]); the selection comes from batch[1]")
def mean_of_nothing(model, x, y):
    return model.body(x)[y > 0].mean()  # here


@fault(negate, "mse_loss", "empty_reduction", "clamp_min(1)")
def loss_of_nothing(model, x, y):
    return F.mse_loss(model.body(x)[y > 0], y[y > 0])  # here


@fault(negate, "cross_entropy", "empty_reduction", "clamp_min(1)", cause="ignore_index")
def all_targets_ignored(model, x, y):
    return F.cross_entropy(model.body(x), torch.where(y[:, 0] > 0, 1, -100), label_smoothing=0.1)  # here


@fault(put(-1.0, into="y", at=(slice(1, None), 0)), "var", "empty_reduction", "correction=0")
def variance_of_one(model, x, y):
    return model.body(x)[y[:, 0] > 0].var(0).sum()  # here


@fault(zero_row, "softmax", "masked_softmax", "weights 0", cause="1 row")
def row_masked_by_fill(model, x, y):
    scores = model.body(x).masked_fill(y == 0, -INF)
    return scores.softmax(1)[:, 0].mean()  # here


@fault(zero_row, "log_softmax", "masked_softmax", "finfo")
def row_masked_by_log_of_zero(model, x, y):
    scores = model.body(x) + (y > 0).float().log()
    return scores.log_softmax(1)[:, 0].mean()  # here


@fault(put(0.0, into="y", at=(2, 0)), "softmax", "masked_softmax", "weights 0")
def row_masked_by_two_masks_together(model, x, y):
    future = torch.full((6, 3), -INF).triu(-1)
    future[:, 0] = 0
    future[2, 1:] = -INF
    scores = model.body(x) + future + torch.zeros(6, 3).masked_fill(y == 0, -INF)
    return scores.softmax(1)[:, 0].mean()  # here


@fault(put(0.0, into="y"), "mul", "masked_value_used", "finite value")
def entropy_of_masked_logits(model, x, y):
    log_p = model.body(x).masked_fill(y == 0, -INF).log_softmax(1)
    terms = log_p.exp() * log_p  # here
    return terms.sum()


@fault(put(0.0, into="y"), "cross_entropy", "masked_value_used", "masked class")
def target_is_a_masked_class(model, x, y):
    logits = model.body(x).masked_fill(y == 0, -INF)
    return F.cross_entropy(logits, torch.ones(6, dtype=torch.long))  # here


@fault(zero_row, "sqrt", "singular_derivative", "eps inside the root", phase="backward")
def root_of_zero(model, x, y):
    return (model.body(x) * y).square().sum(1).sqrt().mean()  # here


@fault(zero_row, "sqrt", "singular_derivative", "does not help", phase="backward")
def root_of_zero_behind_where(model, x, y):
    energy = (model.body(x) * y).square().sum(1)
    root = energy.sqrt()  # here
    return torch.where(energy > 0, root, 0).mean()


@fault(zero_row, "sqrt", "singular_derivative", "eps", phase="backward")
def root_in_place_on_a_view(model, x, y):
    energy = (model.body(x) * y).square() * 1
    energy[:, :2].sqrt_()  # here
    return energy.sum()


@fault(zero_row, "acos", "singular_derivative", "-1 + eps", phase="backward")
def acos_of_exactly_one(model, x, y):
    cosine = 1 - (model.body(x) * y).sigmoid().sub(0.5).abs().mul(1.0)
    return cosine.acos().mean()  # here


@fault(put(-3.0, into="y"), "sqrt", "discarded_branch", "mask before the operator", cause="where")
def root_behind_where(model, x, y):
    h = model.body(x).exp() * y
    root = h.sqrt()  # here
    return torch.where(h > 0, root, h).mean()


@fault(put(0.0, into="y"), "div", "discarded_branch", "mask before the operator", phase="backward", cause="index")
def quotient_behind_an_index(model, x, y):
    ratio = model.body(x) / y  # here
    return ratio[y > 0].mean()


@fault(zero_row, "ctc_loss", "ctc_lengths", "zero_infinity", cause="sample 2 has 2 input frames")
def ctc_target_with_repeats(model, x, y):
    log_p = model.body(x).log_softmax(1).expand(5, 6, 3)
    frames = torch.where(y[:, 0] > 0, 5, 2)
    return F.ctc_loss(log_p, torch.ones(6, 2, dtype=torch.long), frames, torch.full((6,), 2))  # here


@fault(put(0.0, into="y"), "where", "constant", "finite value")
def nan_written_by_hand(model, x, y):
    return F.mse_loss(model.body(x), torch.where(y > 0, y, NAN))  # here


@fault(put(0.0, into="y"), "index_put", "constant", "finite value")
def infinity_assigned_by_hand(model, x, y):
    target = y.clone()
    target[y == 0] = torch.inf  # here
    return F.mse_loss(model.body(x), target)


@fault(put(-300.0, into="y"), "index_put", "probability_underflow", "log-probabilities", cause="rounded to exactly 0")
def divergence_from_a_probability_of_zero(model, x, y):
    own, other = torch.distributions.Categorical(logits=model.body(x)), torch.distributions.Categorical(logits=y)
    return torch.distributions.kl_divergence(own, other).mean()  # here


@fault(put(-1.0, into="y"), "tensor", "outside_torch", "NumPy")
def born_in_numpy(model, x, y):
    with np.errstate(invalid="ignore"):
        target = torch.from_numpy(np.log(y.numpy()))  # here
    return F.mse_loss(model.body(x), target)


@fault(put(-1.0, into="y"), "log", "domain", "would hide the mistake")
def carried_by_a_python_number(model, x, y):
    weight = y.log().mean().item()  # here
    return F.mse_loss(model.body(x), y) * weight


@fault(put(-1.0, into="y"), "normal", "constant", "use a finite value")
def noise_around_nan(model, x, y):
    noise = torch.empty(6, 3).normal_(NAN if y.min() < 0 else 0.0)  # here
    return (model.body(x) + noise).mean()


@torch.library.custom_op("nanwatch_tests::denormalise", mutates_args=())
def denormalise(x: torch.Tensor) -> torch.Tensor:
    return x.log()


def test_an_operator_with_norm_in_its_name_is_not_taken_for_a_norm():
    incident = diagnose(Toy(lambda model, x, y: (model.body(x) + denormalise(y)).mean()), batches(negate))
    assert ("denormalise" in incident.op, incident.kind) == (True, "unknown")


@torch.library.custom_op("nanwatch_tests::new_state_like", mutates_args=())
def new_state_like(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_an_operator_that_is_named_like_a_factory_passes_a_nan_on():
    incident = diagnose(Toy(lambda model, x, y: (model.body(x) + new_state_like(y.log())).mean()), batches(negate))
    assert incident.op == "log"


@pytest.mark.parametrize(("objective", "corrupt", "op", "kind", "advice", "phase", "half", "cause"), FAULTS)
def test_a_fault_is_named_and_explained(objective, corrupt, op, kind, advice, phase, half, cause):
    incident = diagnose(Toy(objective), batches(corrupt), **fp16(4.0) if half else {})
    print(incident)
    assert (incident.step, incident.batch_idx, incident.phase) == (BAD, BAD, phase)
    assert (incident.op, incident.file, incident.line) == (op, __file__, marked_line(objective))
    assert incident.kind == kind
    assert advice in incident.advice
    assert cause in incident.cause


def test_the_report_gives_ranges_path_samples_and_wider_dtypes():
    incident = diagnose(Toy(product_scaled_late), batches(put(400.0)), **fp16())
    assert incident.finite_in == ("bfloat16", "float32")
    assert incident.samples == (2,)
    assert incident.path[0] == "matmul (inf)"
    assert "softmax (nan)" in incident.path
    assert incident.path[-1] == "loss"
    assert "float16[6, 3]" in incident.cause
    assert "to 400" in incident.cause


def test_a_fault_that_float32_shares_is_finite_in_nothing():
    incident = diagnose(Toy(log_of_a_negative), batches(put(-2.0, into="y")), **fp16())
    assert (incident.finite_in, incident.fails_in) == ((), ("bfloat16", "float32"))


def test_a_step_that_casts_to_half_itself_is_not_said_to_fail_in_float32():
    incident = diagnose(Toy(square_in_half), batches(put(300.0)), **fp16())
    assert incident.finite_in == ("bfloat16", "float32")
    incident = diagnose(
        Toy(lambda model, x, y: model.body(x).half().add(x.half()).pow(2).mean()), batches(put(300.0)), **fp16()
    )
    assert (incident.finite_in, incident.fails_in) == ((), ())
    assert "casts to float16 itself" in incident.notes[0]


def test_true_half_is_tried_wider_without_casting_the_parameters():
    model = Toy(square_in_half, lambda parameters: torch.optim.SGD(parameters, 1e-3))
    model.objective = lambda model, x, y: (model.body(x) + x).pow(2).mean()
    incident = diagnose(model, batches(put(300.0)), precision="16-true")
    assert incident.finite_in == ("bfloat16", "float32")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


def test_the_report_says_where_the_magnitude_first_jumped():
    def objective(model, x, y):
        inflated = model.body(x) / y.half()
        return F.linear(inflated.relu() + inflated.abs(), torch.full((2, 3), 30.0)).mean()

    incident = diagnose(Toy(objective), batches(put(1e-5 * 3, into="y")), **fp16())
    assert incident.op == "linear"
    assert "first jumped in div" in incident.notes[0]


def test_rows_of_a_weight_are_not_called_rows_of_the_batch():
    def objective(model, x, y):
        prototypes = model.prototypes / model.prototypes.norm(dim=1, keepdim=True)
        return (model.body(x) @ prototypes.T).mean()

    as_many_as_samples = torch.ones(6, 3).index_fill(0, torch.tensor(4), 0)
    incident = diagnose(Toy(objective, prototypes=lambda: torch.nn.Parameter(as_many_as_samples)), batches())
    assert (incident.op, incident.samples) == ("div", ())


def test_an_operator_in_a_custom_backward_is_not_called_a_derivative():
    class Steep(torch.autograd.Function):
        @staticmethod
        def forward(context, h, x):
            context.save_for_backward(x)
            return h.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].exp(), None

    incident = diagnose(Toy(lambda model, x, y: Steep.apply(model.body(x), x).mean()), batches(put(200.0)))
    assert "exp in a custom backward or hook would reach" in incident.cause
    assert "derivative of" not in str(incident)
    assert incident.path[0] == "exp (inf)"
    assert "clamp the exponent" in incident.advice
