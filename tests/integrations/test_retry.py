"""A step that is taken again under a change is the step of a run that had the change beforehand."""

import functools

import pytest
import torch
from kit import NAN, batches, fit, fp16, is_finite, put
from retries import (
    Counted,
    CountedByHand,
    HookCounts,
    Retrying,
    WidensBefore,
    assert_same_outcome,
    bright,
    cleaning,
    outcome_of,
    widening,
    without_nan,
)

from lightning_nanwatch import NanDetector, StepSkipper
from lightning_nanwatch.guard.results import MAX_RETRIES
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.state.recorded_batch import MicroBatch

LOOPS = {
    "automatic": (Counted, 1),
    "accumulating": (Counted, 3),
    "manual": (CountedByHand, 1),
    "manual accumulating": (functools.partial(CountedByHand, 3), 3),
}


def run(loop, data, *callbacks, **options):
    model, accumulation = LOOPS[loop][0](), LOOPS[loop][1]
    if model.automatic_optimization:
        options["accumulate_grad_batches"] = accumulation
    return outcome_of(fit(model, data, *callbacks, HookCounts(), **options))


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "32-true"), (torch.bfloat16, "bf16-mixed")])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_first_step_that_is_retried_wider_begins_the_run_of_that_precision(loop, dtype, precision):
    data = batches(bright, bad=[LOOPS[loop][1] // 2], count=9)
    retried = run(loop, data, widening(dtype), detector := NanDetector(), skipper := StepSkipper(), **fp16())
    assert [(each.step, each.outcome, each.count) for each in detector.incidents] == [(0, "fallback", 1)]
    assert skipper.skipped_steps == 0
    assert_same_outcome(retried, run(loop, data, precision=precision))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_later_step_that_is_retried_wider_is_that_of_a_run_that_switched_just_before(loop):
    data, step = batches(bright, count=9), 4 // LOOPS[loop][1]
    retried = run(loop, data, widening(torch.float32), **fp16())
    assert_same_outcome(retried, run(loop, data, WidensBefore(step, torch.float32), **fp16()))


@pytest.mark.parametrize("loop", ["automatic", "accumulating"])
def test_a_step_of_16_bit_weights_is_retried_with_master_weights(loop):
    data, step = batches(bright, count=9), 4 // LOOPS[loop][1]
    retried = run(loop, data, widening(torch.float32), precision="16-true")
    assert retried[1]["precision"][0] == "32-true"
    assert {each.dtype for each in retried[0]["model"].values() if each.is_floating_point()} == {torch.float32}
    if loop == "automatic":  # the later batches of an accumulation have been rounded to 16 bits before it fails
        assert_same_outcome(retried, run(loop, data, WidensBefore(step, torch.float32), precision="16-true"))


@pytest.mark.parametrize("options", [dict, lambda: fp16(growth_interval=2)], ids=["float32", "scaler"])
@pytest.mark.parametrize("bad", [[3, 8], [4, 5]], ids=str)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_that_is_retried_with_other_batches_is_that_of_a_run_that_was_given_them(loop, bad, options):
    data = batches(put(NAN), bad=bad, count=9)
    retried = run(loop, data, cleaning(), **options())
    assert_same_outcome(retried, run(loop, list(map(without_nan, data)), **options()))


def test_the_short_accumulation_at_the_end_of_an_epoch_is_retried_too():
    data = batches(put(NAN), bad=[6], count=8)
    retried = run("accumulating", data, cleaning(), max_epochs=2)
    assert_same_outcome(retried, run("accumulating", list(map(without_nan, data)), max_epochs=2))


def test_a_change_that_no_replay_confirms_is_not_used():
    data = batches(put(NAN))
    finished = fit(Counted(), data, widening(torch.float32), skipper := StepSkipper(), **fp16())
    assert (finished.precision, finished.global_step, skipper.skipped_steps) == ("16-mixed", 8, 1)


def test_a_step_that_fails_however_often_it_is_retried_is_skipped_in_the_end():
    tries = []
    stubborn = Retrying(lambda failure: tries.append(failure))
    finished = fit(model := Counted(), batches(put(NAN)), stubborn, skipper := StepSkipper())
    assert (len(tries), finished.global_step, skipper.skipped_steps) == (MAX_RETRIES, 8, 1)
    assert is_finite(model)


def test_a_change_whose_replay_raises_is_no_cure():
    misfit = Retrying(lambda failure: Change(micro_batches={0: MicroBatch((torch.ones(6, 7), torch.ones(6, 3)))}))
    fit(Counted(), batches(put(NAN)), misfit, detector := NanDetector(), StepSkipper())
    assert [each.outcome for each in detector.incidents] == ["skipped"]
