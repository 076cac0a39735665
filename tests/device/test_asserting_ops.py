"""A NaN never reaches a kernel that asserts on it."""

import hardware
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, INF, NAN, Toy, assert_same, batches, fit, is_finite, loader, put, trainer
from records import in_batches, index_batches, run, table
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_nanwatch import LoopWatch, NanWatch

pytestmark = [hardware.needs_a_device, pytest.mark.as_cuda_only]


@pytest.fixture(autouse=True)
def _asserts_are_fatal(_on_a_new_card):
    if hardware.IS_SIMULATED:
        hardware.simulator.card.asserts_are_fatal = True


def cross_entropy(model, x, y):
    return F.binary_cross_entropy(model.body(x).sigmoid(), y.sigmoid())


def policy_gradient(model, x, y):
    chances = model.body(x).softmax(1)
    return -(chances.gather(1, torch.multinomial(chances, 1)).log() * y[:, :1]).mean()


def gated(model, x, y):
    return F.mse_loss(model.body(x) * torch.bernoulli(model.body(x).detach().sigmoid()), y)


def counted(model, x, y):
    return F.mse_loss(model.body(x), torch.poisson(x.abs()))


def recomputed(model, x, y):
    return checkpoint(cross_entropy, model, x, y, use_reentrant=False)


def only_in_the_bad_step(model, x, y):
    return cross_entropy(model, x, y) if x.isnan().any() else F.mse_loss(model.body(x), y)


@pytest.mark.parametrize(
    "objective", [cross_entropy, policy_gradient, gated, counted, recomputed, only_in_the_bad_step]
)
def test_the_step_is_skipped_and_the_others_keep_their_bits(objective):
    watched = fit(Toy(objective), batches(put(NAN)), watch := NanWatch())
    assert_same(watched, fit(Toy(objective), batches(put(NAN), without_bad=True)))
    (incident,) = watch.incidents
    assert (incident.phase, incident.samples, incident.outcome) == ("input", (2,), "skipped")
    assert incident.symptom.startswith("NaN going into")


def test_the_step_fails_also_where_its_loss_stays_finite():
    def with_negatives(model, x, y):
        negatives = torch.multinomial(y[:, 1], 6, replacement=True)
        return F.mse_loss(model.body(x), x[negatives])

    fit(Toy(with_negatives), batches(put(INF, into="y")), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.symptom, incident.tensor, incident.step) == ("Inf going into multinomial", "batch[1]", BAD)


def test_a_value_that_is_born_in_the_model_gets_its_line():
    def objective(model, x, y):
        return F.binary_cross_entropy((model.body(x) * y.log()).sigmoid(), y.abs() / 2)

    fit(Toy(objective), batches(put(-1.0, into="y")), watch := NanWatch())
    assert [(incident.op, incident.kind) for incident in watch.incidents] == [("log", "domain")]


def test_bad_samples_are_filtered_in_training_and_in_validation():
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(*batch))

    bad, validation = (3, 12, 17, 29, 42), DataLoader(table([5], count=16), 8)
    watched = run(Validated(cross_entropy), DataLoader(table(bad, count=48), 8), NanWatch(), validation=validation)
    clean = in_batches(table(count=48), index_batches(48, 8, bad, lost=(0, 1)))
    validation = in_batches(table(count=16), index_batches(16, 8, [5]))
    assert_same(watched, run(Validated(cross_entropy), clean, validation=validation))


def test_a_prediction_from_a_safe_value_is_never_handed_out():
    class Sampling(Toy):
        def predict_step(self, batch, batch_idx):
            return torch.multinomial(self.body(batch[0]).softmax(1), 1)

    with pytest.raises(RuntimeError, match="NaN going into multinomial"):
        trainer(NanWatch()).predict(Sampling(), loader(batches(put(NAN))))
    assert torch.ones(2, device=hardware.TYPE).sum().item() == 2


def test_a_plain_loop_is_guarded_and_the_operator_is_left_as_it_was():
    model = Toy(cross_entropy).to(hardware.TYPE)
    with LoopWatch(model, model.configure_optimizers()) as watch:
        for batch in batches(put(NAN)):
            watch.step(lambda batch: model.loss(*(tensor.to(hardware.TYPE) for tensor in batch)), batch)
    assert [incident.outcome for incident in watch.incidents] == ["skipped"]
    assert is_finite(model)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::binary_cross_entropy", "BackendSelect")
