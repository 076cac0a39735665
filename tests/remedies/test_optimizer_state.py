"""Adam state whose second moments were lost is named before the first update, and mended."""

import pytest
import torch
import torch.nn.functional as F
from kit import Toy, assert_same, batches, fit

from lightning_nanwatch import NanDetector, NanWatch


def faint():
    return Toy(lambda model, x, y: 1e-4 * F.mse_loss(model.body(x), y))


def saved(dtype):
    fit(faint(), batches()).save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=False)
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state.update({key: state[key].to(dtype) for key in ("exp_avg", "exp_avg_sq")})
    torch.save(checkpoint, "run.ckpt")
    return {"ckpt_path": "run.ckpt", "max_epochs": 2}


def distance(one, other):
    pairs = zip(one.lightning_module.parameters(), other.lightning_module.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


def test_it_is_mended_and_the_run_ends_near_the_one_with_whole_state():
    whole, resume = fit(faint(), batches(), **saved(torch.float32)), saved(torch.float16)
    bare, mended = fit(faint(), batches(), **resume), fit(faint(), batches(), watch := NanWatch(), **resume)
    assert distance(mended, whole) < 0.08 < distance(bare, whole)
    (incident,) = watch.incidents
    assert (incident.kind, incident.step, incident.outcome) == ("bad_state", 8, "repaired")
    assert "exp_avg_sq is 0" in incident.cause
    assert watch.summary.status == "rescued"


def test_a_detector_alone_changes_nothing_and_doubts_the_run():
    resume = saved(torch.float16)
    assert_same(fit(faint(), batches(), detector := NanDetector(), **resume), fit(faint(), batches(), **resume))
    assert [incident.outcome for incident in detector.incidents] == ["reported"]
    assert "exp_avg_sq is 0" in detector.summary.reasons[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_that_is_whole_is_left_alone(dtype):
    resume = saved(dtype)
    assert_same(fit(faint(), batches(), watch := NanWatch(), **resume), fit(faint(), batches(), **resume))
    assert watch.incidents == []


def test_a_divergence_that_comes_of_it_is_not_blamed_on_the_learning_rate():
    def loaded(parameters):
        optimizer = torch.optim.Adam(parameters, 1e-2)
        for param in optimizer.param_groups[0]["params"]:
            moments = {"exp_avg": torch.randn_like(param) * 1e-6, "exp_avg_sq": torch.zeros_like(param)}
            optimizer.state[param] = {"step": torch.tensor(1000.0), **moments}
        return optimizer

    model = Toy(lambda model, x, y: 1e-6 * F.mse_loss(model.body(x), y), loaded)
    fit(model, batches(count=80), detector := NanDetector())
    (divergence,) = [incident for incident in detector.incidents if incident.kind == "divergence"]
    assert "broken optimizer state" in divergence.advice
    assert not any("peak learning rate" in step for step in detector.summary.next_steps)
