"""A callback that is given to another run starts afresh. A resume and a second fit go on."""

import copy

import pytest
import torch
from kit import NAN, Toy, batches, fit, fp16, loader, put

from lightning_nanwatch import LoopWatch, NanWatch, Rollback, StepSkipper


class WritesNan(Toy):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if self.global_step % 8 == 2:
            self.body[0].weight.grad.mul_(NAN)


@pytest.mark.parametrize("reuse", [lambda callbacks: callbacks, copy.deepcopy], ids=["itself", "a copy"])
def test_each_trial_has_its_own_rollbacks_and_incidents(reuse):
    callbacks = NanWatch(), Rollback(max_rollbacks=1)
    for _ in range(2):
        watch, rollback = callbacks = reuse(callbacks)
        fit(WritesNan(), batches(), *callbacks)
        assert rollback.rollbacks == 1
        assert [incident.count for incident in watch.incidents] == [1]


def test_the_next_trial_runs_in_its_own_precision():
    watch, overflowing = NanWatch(), Toy(lambda model, x, y: (model.body(x) * 1e6).float().mean() * 1e-6)
    assert fit(overflowing, batches(), watch, **fp16()).precision != "16-mixed"
    assert fit(Toy(), batches(), watch, **fp16()).precision == "16-mixed"
    assert not watch.incidents


def test_a_second_fit_and_a_resume_count_on():
    finished = fit(model := WritesNan(), batches(), rollback := Rollback())
    finished.fit_loop.max_epochs = 2
    finished.fit(model, loader(batches()))
    assert rollback.rollbacks == 2
    finished.save_checkpoint("two.ckpt")
    fit(WritesNan(), batches(), rollback, ckpt_path="two.ckpt", max_epochs=3)
    assert rollback.rollbacks == 3


def test_a_state_that_was_loaded_by_hand_holds_for_one_run():
    (rollback := Rollback()).load_state_dict({"rollbacks": 1})
    for expected in (2, 1):
        fit(WritesNan(), batches(), rollback)
        assert rollback.rollbacks == expected


def test_each_plain_loop_has_its_own_counts():
    skipper = StepSkipper()
    for _ in range(2):
        model = Toy()
        with LoopWatch(model, torch.optim.SGD(model.parameters(), 0.1), callbacks=[skipper]) as watch:
            for batch in batches(put(NAN)):
                watch.step(lambda batch, model=model: model.loss(*batch), batch)
        assert skipper.skipped_steps == 1
