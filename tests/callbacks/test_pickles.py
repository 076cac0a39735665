"""Libraries pickle callbacks inside their saved models, so a pickle has to open in every later release."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from kit import NAN, Toy, batches, fit, fp16, is_finite, put

import lightning_nanwatch
from lightning_nanwatch import NanWatch, StepSkipper

RELEASED = Path(__file__).parents[1] / "stored" / "callbacks-0.1.0.pkl"
"""A NanWatch and a list of the seven parts, each after a run with a bad batch, a fallback and a rollback."""
OUTCOMES = [(4, "skipped", 1), (15, "fallback", 2), (24, "rolled_back", 1)]


def released():
    return pickle.loads(RELEASED.read_bytes())


def outcomes(detector):
    return [(each.step, each.outcome, each.count) for each in detector.incidents]


def classes_in(stored):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Noting(io.BytesIO(stored)).load()
    return named


def test_the_releases_pickle_opens_with_its_arguments_and_its_state():
    stored = released()
    detector, skipper, fallback, tuner, rollback, norms, numerics = stored["parts"]
    assert outcomes(stored["whole"]) == outcomes(detector) == OUTCOMES
    assert "body.0" in str(detector.incidents[1])
    assert (detector.save, skipper.max_consecutive, fallback.to, rollback.max_rollbacks) == ("none", 7, "fp32", 5)
    assert (norms.norm_type, numerics.max_layers) == (1, 9)
    assert (skipper.skipped_steps, rollback.rollbacks, [each["step"] for each in tuner.changes]) == (3, 1, [10, 16])


@pytest.mark.parametrize(("name", "precision"), [("whole", "bf16-mixed"), ("parts", "32-true")])
def test_the_releases_pickle_guards_another_run_and_counts_on(name, precision):
    callbacks = released()["parts"] if name == "parts" else [released()["whole"]]
    finished = fit(model := Toy(), batches(put(NAN)), *callbacks, logger=True, **fp16())
    finished.save_checkpoint("saved.ckpt")
    assert (finished.precision, is_finite(model)) == (precision, True)
    assert outcomes(callbacks[0]) == [(4, "skipped", 2), *OUTCOMES[1:]]
    assert torch.load("saved.ckpt")["callbacks"]["StepSkipper"]["skipped_steps"] == 4


def after_a_run():
    fit(Toy(), batches(put(NAN), count=20), watch := NanWatch(), skipper := StepSkipper(spike_sigma=6), **fp16())
    return [watch, skipper]


def in_mid_run():
    stored = []
    model, watch = Toy(), NanWatch()
    model.on_train_epoch_end = lambda: stored.append(pickle.dumps(watch))
    fit(model, batches(put(NAN)), watch)
    return stored[0]


@pytest.mark.parametrize(
    "pickled",
    [lambda: pickle.dumps(after_a_run()), in_mid_run, lambda: pickle.dumps(released())],
    ids=["after a run", "in mid-run", "the release's, pickled again"],
)
def test_a_new_pickle_names_public_classes_only(pickled):
    names = {name for _, name in classes_in(pickled())}
    assert "NanWatch" in names and names <= set(lightning_nanwatch.__all__)


def test_a_new_pickle_keeps_the_state():
    watch, skipper = pickle.loads(pickle.dumps(after_a_run()))
    assert (outcomes(watch), skipper.skipped_steps, skipper.spike_sigma) == ([(4, "skipped", 1)], 1, 6)


def test_a_pickle_from_a_newer_release_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="Upgrade lightning_nanwatch"):
        StepSkipper().__setstate__(StepSkipper().__getstate__() | {"pickle_version": 99})
