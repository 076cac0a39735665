"""Targets outside a loss's range get a report although nothing is NaN, unless they pass no gradient."""

import pytest
import torch.nn.functional as F
from kit import Toy, assert_same, batches, fit, marked_line
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch import NanWatch


def masks(low, high, count=4):
    return [(x, (y > 1) * (high - low) + low) for x, y in batches(count=count)]


def pixel_loss(model, x, y):
    return F.binary_cross_entropy_with_logits(model.body(x), y.float())  # here


@pytest.mark.parametrize(("low", "high", "said"), [(0, 255, "255"), (-1, 1, "-1"), (1, 2, "2")])
def test_they_are_named_with_their_field_and_line_and_the_run_is_left_alone(low, high, said):
    assert_same(fit(Toy(pixel_loss), masks(low, high), watch := NanWatch()), fit(Toy(pixel_loss), masks(low, high)))
    (incident,) = watch.incidents
    assert (incident.kind, incident.tensor, incident.line) == ("bad_data", "batch[1]", marked_line(pixel_loss))
    assert (incident.step, incident.count, incident.outcome) == (0, 1, "reported")
    assert f"those from batch[1] reach `{said}`" in incident.cause
    assert watch.summary.status == "suspect"
    assert "255" not in str(watch.summary.published().reasons)


def test_they_are_seen_in_a_later_sampled_step():
    fit(Toy(pixel_loss), masks(0, 1, 5) + masks(0, 255, 5), watch := NanWatch())
    assert [incident.step for incident in watch.incidents] == [8]


def masked_afterwards(model, x, y):
    return F.binary_cross_entropy_with_logits(model.body(x), y.float(), reduction="none")[y != 255].mean()


def weighted_with_zero(model, x, y):
    return F.binary_cross_entropy_with_logits(model.body(x), y.float(), weight=(y != 255).float())


def resampled(model, x, y):
    return F.binary_cross_entropy_with_logits(model.body(x), y / 255 * 1.4 - 0.2)


def recomputed(model, x, y):
    model.calls.append(None)
    return pixel_loss(model, x, y / 255)


def in_a_checkpoint(model, x, y):
    return checkpoint(recomputed, model, x, y, use_reentrant=False)


@pytest.mark.parametrize("objective", [masked_afterwards, weighted_with_zero, resampled, in_a_checkpoint])
def test_a_healthy_run_is_silent_and_the_same(objective):
    watched = fit(model := Toy(objective, calls=list), masks(0, 255), watch := NanWatch())
    assert_same(watched, fit(bare := Toy(objective, calls=list), masks(0, 255)))
    assert (watch.incidents, watch.summary.status, model.calls) == ([], "healthy", bare.calls)
