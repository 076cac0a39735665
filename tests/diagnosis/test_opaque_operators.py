"""Operators whose insides a replay cannot see, or cannot run with other arguments."""

import pytest
import torch
from kit import NAN, Toy, batches, diagnose, fit, put
from torch import Tensor

from lightning_nanwatch import NanDetector


@torch.library.custom_op("nanwatch_tests::exp", mutates_args=())
def float32_exp(x: Tensor) -> Tensor:
    assert x.dtype == torch.float32
    return x.exp()


def test_a_custom_operator_that_refuses_a_wider_dtype_is_still_named():
    model = Toy(lambda model, x, y: (model.body(x) + float32_exp(y)).mean())
    incident = diagnose(model, batches(put(100.0, into="y")))
    assert (incident.phase, incident.op) == ("forward", "exp")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_blame_passes_through_flex_attention_in_evaluation():
    from torch.nn.attention.flex_attention import flex_attention

    class Attends(Toy):
        def validation_step(self, batch, batch_idx):
            tokens = self.body(batch[0]).repeat(1, 16).view(6, 1, 3, 16)
            return flex_attention(tokens, tokens, tokens).mean()

    fit(Attends(), batches(count=1), detector := NanDetector(), validation=batches(put(NAN), bad=[1], count=2))
    assert [(incident.phase, incident.samples) for incident in detector.incidents] == [("input", (2,))]
