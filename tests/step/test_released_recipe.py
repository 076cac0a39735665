"""Callbacks that were written to the recipe of release 0.1.0 still work, and are told that it is deprecated."""

import pytest
from kit import BAD, NAN, Toy, assert_same, batches, fit, put
from lightning.pytorch import Callback

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, StepSkipper
from lightning_nanwatch.step.guard import Guard
from lightning_nanwatch.step.listener import Listener
from lightning_nanwatch.step.response import Remedy, Rescuer
from lightning_nanwatch.step.spikes import Spike


class Listens(Callback, Listener):
    def setup(self, trainer, pl_module, stage):
        Guard.of(trainer).members.listeners.append(self)


class Rescues(Callback, Rescuer):
    severity = 1

    def setup(self, trainer, pl_module, stage):
        Guard.of(trainer).members.rescuers.append(self)


class Validated(Toy):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


def fit_warned(*args, **options):
    with pytest.warns(DeprecationWarning, match="Adding a callback") as caught:
        finished = fit(*args, **options)
    assert [each.filename for each in caught if "Adding a callback" in str(each.message)] == [__file__]
    return finished


@pytest.mark.parametrize("others", [[], [NanWatch]])
def test_the_released_example(others):
    class LargestNorm(Listens):
        largest = 0.0

        def before_update(self, run, update):
            if update.finite:
                self.largest = max(self.largest, update.norm)

    fit_warned(Toy(), batches(put(NAN)), callback := LargestNorm(), *(make() for make in others))
    assert 0 < callback.largest < 100


def test_a_listener_hears_each_event_with_the_released_fields():
    heard = []

    class Everything(Listens):
        def before_step(self, run, record):
            heard.append(("step", record.hook, record.batch_idx, tuple(record.arguments[0][0].shape)))

        def after_backward(self, run):
            heard.append(("backward", run.trainer.global_step))

        def after_update(self, run, update):
            heard.append(("update", update.record.batch_idx, run.index_of(update.optimizer)))

        def after_step(self, run, record, *, passed):
            heard.append(("passed", passed))

        def evaluation_ended(self, run):
            heard.append("evaluation")

        def training_ended(self, run):
            heard.append("end")

    fit_warned(Validated(), batches(count=1), Everything(), validation=batches(count=1))
    step = [("step", "training_step", 0, (6, 3)), ("backward", 0), ("update", 0, 0), ("passed", True)]
    assert heard == [*step, "evaluation", "end"]


@pytest.mark.own_failure
def test_a_listener_that_raises_costs_one_warning_with_its_name(caplog):
    class Broken(Listens):
        def before_update(self, run, update):
            raise KeyError("oops")

    assert fit_warned(Toy(), batches(), Broken()).global_step == 8
    assert caplog.text.count("Broken failed") == 1


def test_a_rescuer_alone_decides_what_becomes_of_a_dropped_step():
    class GoesOn(Rescues):
        passed = fresh_starts = 0

        def rescue(self, run, failure, so_far):
            assert (failure.dropped, failure.damaged, failure.records[0].batch_idx, so_far) == (True, False, BAD, None)
            return Remedy("skipped", "never mind", mends=True)

        def step_passed(self):
            self.passed += 1

        def fresh_start(self):
            self.fresh_starts += 1

    finished = fit_warned(Toy(), batches(put(NAN)), rescuer := GoesOn(), detector := NanDetector())
    assert_same(finished, fit(Toy(), batches(put(NAN), without_bad=True)))
    assert ([each.action for each in detector.incidents], rescuer.passed, rescuer.fresh_starts) == (
        ["never mind"],
        7,
        1,
    )


def test_a_rescuer_is_given_the_skippers_remedy_and_may_give_up():
    class GivesUp(Rescues):
        def rescue(self, run, failure, so_far):
            return Remedy(so_far.outcome, so_far.adding("once is enough").action, gives_up=True)

    with pytest.raises(NonFiniteError) as raised:
        fit_warned(Toy(), batches(put(NAN)), GivesUp(), StepSkipper())
    assert raised.value.incident.action.startswith("step skipped, weights untouched; once is enough")


def test_a_rescuer_may_object_to_a_finite_update():
    class Objects(Rescues):
        def objects_to(self, run, update):
            return Spike("loss", "it is the fifth") if update.record.batch_idx == BAD else None

    finished = fit_warned(Toy(), batches(), Objects(), StepSkipper())
    assert_same(finished, fit(Toy(), batches(without_bad=True)))


def test_a_rescuer_may_have_an_evaluation_step_or_a_step_that_raised_run_again():
    settings = {}

    class Mends(Rescues):
        def rescue_evaluation(self, run, incident):
            settings["fill"] = 0.0
            return Remedy("fallback", "the input is cleaned from now on")

        def rescue_exception(self, run, record, error):
            settings["fill"] = NAN
            return isinstance(error, KeyError)

    model = Validated(lambda model, x, y: model.body(x.nan_to_num(settings["fill"])).mean())
    finished = fit_warned(model, batches(), Mends(), validation=batches(put(NAN)))
    assert finished.global_step == 8 and finished.callback_metrics["val_loss"].isfinite()
