"""Objectives for ``Toy`` that fail when a row of ``y`` is zero, each for want of a stable form.

Tests copy this file, and write patches into the copy.
"""

import math

import torch
import torch.nn.functional as F

FORMULAS = {}
"""By name: the form that is to be proven, and the precision."""


def needs(form, precision="32-true"):
    def register(objective):
        FORMULAS[objective.__name__] = form, precision
        return objective

    return register


def far(y, by):
    """0 in a healthy batch."""
    return (y == 0) * y.new_tensor([by, 0, 0])


@needs("log_softmax")
def log_of_softmax_then_select(model, x, y):
    log_p = torch.log(F.softmax(model.body(x) + far(y, 300), dim=1))
    return -log_p[:, 1].masked_select(y[:, 0] > 0).mean()


@needs("log_softmax")
def probability_from_an_earlier_line(model, x, y):
    scores = model.body(x) + far(y, 300)
    p = scores.softmax(-1)
    picked = p[torch.arange(6), 1]
    return -picked.log().mean()


@needs("logsigmoid")
def cross_entropy_by_hand(model, x, y):
    logits = model.body(x) + far(y, 200) - far(y, 200).flip(1)
    p, target = torch.sigmoid(logits), (y > 0.6).float()
    return -(target * torch.log(p) + (1 - target) * torch.log(1 - p)).mean()


@needs("logsigmoid")
def cross_entropy_on_two_lines(model, x, y):
    logits = model.body(x) + far(y, 200) - far(y, 200).flip(1)
    p, target = logits.sigmoid(), (y > 0.6).float()
    hits = target * p.log()
    misses = (1 - target) * (1 - p).log()
    return -(hits + misses).mean()


@needs("log_tanh_slope")
def squash_correction(model, x, y):
    raw = model.body(x) + far(y, 30)
    action = raw.tanh()
    return -torch.log(1 - action.pow(2)).mean()


@needs("softplus")
def softplus_by_hand(model, x, y):
    return torch.log(1 + torch.exp(model.body(x) + far(y, 200))).mean()


@needs("logsumexp")
def partition_function(model, x, y):
    energies = model.body(x) + far(y, 200)
    weights = energies.exp()
    return weights.sum(dim=1).log().mean()


@needs("logsumexp")
def contrastive_denominator(model, x, y):
    similarity, others = model.body(x) + far(y, 200), torch.tensor([1.0, 1.0, 0.0])
    return (torch.log((torch.exp(similarity) * others).sum(1)) - similarity[:, 2]).mean()


@needs("log1mexp")
def chance_of_any_event(model, x, y):
    log_none = -model.body(x).exp() * (y + 1e-10)
    return -(1 - log_none.exp()).log().mean()


@needs("root")
def magnitude_of_silence(model, x, y):
    power = (model.body(x) * y).pow(2).sum(1)
    return power.sqrt().mean() / math.sqrt(3)


@needs("root")
def power_beside_other_powers(model, x, y):
    return (((model.body(x) * y) ** 2).sum(1) ** 0.5 / len(x) ** 0.5).mean()


@needs("root")
def root_over_several_lines(model, x, y):
    return torch.sqrt(
        (model.body(x) * y)  # the row of zeros
        .square()
        .sum(1)
    ).mean()  # fmt: skip


@needs("root")
def variance_rounded_below_zero(model, x, y):
    mean_square = (model.body(x) * y).square().sum(1) + 100
    return (mean_square - 100.00001).sqrt().mean()


@needs("root")
def gradient_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad((model.body(x) * y).sum(), x, create_graph=True)
    return (slope.pow(2).sum(1).sqrt() - 1).pow(2).mean()


@needs("root", "16-true")
def root_in_half(model, x, y):
    return (model.body(x) * y).abs().sum(1).sqrt().mean()


@needs("arc")
def angle_of_parallel_vectors(model, x, y):
    cosine = 1.0000002 - (model.body(x).sigmoid() * y).mean(1)
    return torch.acos(cosine).mean()


@needs("arc")
def inverse_of_a_saturated_action(model, x, y):
    action = (model.body(x) + far(y, 30)).tanh()
    return action.atanh().square().mean()


@needs("norm")
def forces_through_a_norm(model, x, y):
    x = x.clone().requires_grad_()
    size = torch.norm(model.body(x) * y, dim=1)
    (slope,) = torch.autograd.grad(F.silu(size).sum(), x, create_graph=True)
    return slope.square().mean()


@needs("std")
def penalty_on_a_deviation(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.silu((model.body(x) * (y + 1e-30)).std(dim=1)).sum(), x, create_graph=True)
    return slope.square().mean()


@needs("origin")
def radius_of_the_origin(model, x, y):
    point = model.body(x) * y
    return torch.hypot(point[:, 0], point[:, 1]).mean()


@needs("masked_row")
def row_of_padding(model, x, y):
    weights = F.softmax(model.body(x) + (y > 0).float().log(), dim=-1)
    return weights[:, 0].mean()


@needs("masked_row")
def padding_inside_torchs_attention(model, x, y):
    tokens = model.body(x)[..., None].expand(6, 3, 2)
    mixed, _ = model.attention(tokens, tokens, tokens, key_padding_mask=y == 0)
    return (mixed - 1).square().mean()


@needs("discarded_branch")
def branch_that_where_discards(model, x, y):
    h = model.body(x) + far(y, 200)
    soft = torch.exp(h)
    return torch.where(h <= 0, soft, 1 + h).mean()


@needs("discarded_branch")
def discarded_after_a_learnt_factor(model, x, y):
    h = model.body(x) + far(y, 200)
    soft = h.exp()
    scaled = soft * model.body[2].bias.abs()
    return torch.where(h <= 0, scaled, 1 + h).mean()


@needs("discarded_branch")
def ratio_at_padding(model, x, y):
    ratio = torch.exp(F.logsigmoid(model.body(x)) + far(y, 200))
    return -(torch.min(ratio, ratio.clamp(0.8, 1.2)) * (y > 0)).mean()


@needs("discarded_branch")
def quotient_behind_an_index(model, x, y):
    ratio = model.body(x).square() / (2 * y)
    return ratio[y > 0].mean()


@needs("discarded_branch")
def swish_by_hand(model, x, y):
    h = model.body(x) - far(y, 200)
    return (h / (1 + torch.exp(-h)) - 1).square().mean()


@needs("masked_product")
def mask_that_is_multiplied_in(model, x, y):
    terms = torch.log(model.body(x).abs().add(1) * y)
    return -(terms * (y > 0)).mean()


@needs("logsumexp")
def likelihood_of_a_mixture(model, x, y):
    shares = model.body(x).softmax(1)
    densities = torch.exp(-(model.body(x) - 15 * (y == 0)).square())
    return -(shares * densities).sum(1).log().mean()


@needs("eps_in_float32")
def cost_in_half(model, x, y):
    p = (model.body(x) + far(y, 15)).half().sigmoid()
    with torch.no_grad():
        cost = -(1 - p + 1e-8).log()
    return (cost * p).float().mean()


@needs("eps_in_float32", "16-true")
def eps_before_a_half_layer(model, x, y):
    shares = y / (y.sum(1, keepdim=True) + 1e-8)
    return (model.body(shares) - 1).square().mean()


@needs("square_in_float32")
def square_in_half(model, x, y):
    h = (model.body(x) + far(y, 300)).half()
    return (h * h).sum(1).sqrt().float().mean()
