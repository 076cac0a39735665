"""Steps that a skip reaches although they raise, and steps on which it stops insisting."""

import pytest
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, put

from lightning_nanwatch import NanDetector, StepSkipper


def cross_entropy(model, x, y):
    return F.binary_cross_entropy(model.body(x).sigmoid(), y - 0.5)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_step_that_raises_on_a_nan_is_skipped(accumulation):
    data, options = batches(put(NAN)), {"accumulate_grad_batches": accumulation}
    rescued = fit(Toy(cross_entropy), data, StepSkipper(), detector := NanDetector(), **options)
    assert [(each.phase, each.outcome) for each in detector.incidents] == [("input", "skipped")]
    assert_same(rescued, fit(Toy(cross_entropy), data[:4] + data[4 + accumulation :], **options))


def test_steps_whose_loss_alone_is_bad_are_applied_where_it_would_give_up():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + (-y).log().mean()

    finished = fit(Toy(objective), batches(), skipper := StepSkipper(max_consecutive=3))
    assert (skipper.skipped_steps, skipper.state_dict()["applies_bad_losses"]) == (3, True)
    assert_same(finished, fit(Toy(objective), batches()[3:]))
