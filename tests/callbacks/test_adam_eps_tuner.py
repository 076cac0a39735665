import functools

import pytest
import torch
import torch.nn.functional as F
from kit import Toy, assert_same, batches, fit, is_finite, scalars
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn, optim

from lightning_nanwatch import AdamEpsTuner, NanDetector, NanWatch


def eps_of(finished):
    return [group["eps"] for group in finished.optimizers[0].param_groups]


def faint(model, x, y):
    return F.mse_loss(model.body(x), y) * 1e-13


def error_of(model):
    x, y = batches(count=1)[0]
    return F.mse_loss(model.body(x), y).item()


@pytest.mark.parametrize(
    "kind", [optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax, optim.RMSprop, optim.Adagrad]
)
def test_in_float16_the_first_update_is_bounded_and_not_merely_finite(kind):
    model = Toy(lambda model, x, y: model.body(x)[:, 0].mean() * 5e-3, functools.partial(kind, lr=1e-2))
    before = [each.detach().half() for each in model.parameters()]
    fit(model, batches(count=1), AdamEpsTuner(), detector := NanDetector(), precision="16-true")
    largest = max((now - old).abs().max() for now, old in zip(model.parameters(), before, strict=True))
    assert 0 < largest <= 1e-2 * (11 if kind is optim.RMSprop else 1.2)  # RMSprop's first step is 10 x lr in any dtype
    assert [(each.phase, each.outcome) for each in detector.incidents] == [("setup", "eps_raised")]


@pytest.mark.filterwarnings("ignore:NanWatch")
def test_only_the_group_that_casts_itself_to_half_is_changed():
    def objective(model, x, y):
        return F.mse_loss(model.body[2].half()(model.body[:2](x).half()).float(), y)

    model = Toy(objective)
    model.make_optimizer = lambda _: optim.Adam([{"params": model.body[index].parameters()} for index in (0, 2)])
    assert eps_of(fit(model, batches(), NanWatch())) == [1e-8, 5.5e-3]
    assert is_finite(model)


def test_an_eps_that_the_user_chose_gets_advice_from_nanwatch_and_a_raise_from_the_tuner(capsys):
    def run(*callbacks):
        return fit(Toy(optimizer=functools.partial(optim.Adam, eps=1e-4)), batches(), *callbacks, precision="16-true")

    assert_same(run(NanWatch()), run())
    assert "updates of 55 x lr" in capsys.readouterr().err
    assert eps_of(run(AdamEpsTuner())) == [5.5e-3]


def test_a_network_whose_gradients_are_far_below_eps_stalls_bare_and_learns_with_the_tuner():
    fit(bare := Toy(faint), batches(count=100))
    finished = fit(tuned := Toy(faint), batches(count=100), tuner := AdamEpsTuner(), logger=TensorBoardLogger("."))
    assert error_of(bare) > 0.95 * error_of(Toy())
    assert error_of(tuned) < 0.15 * error_of(Toy())
    assert [change["new"] for change in tuner.changes] == [1e-10, 1e-12, 1e-14, 1e-16]
    logged = scalars(finished.logger.log_dir, "nanwatch.eps/optimizer0.group0")
    assert logged == pytest.approx({change["step"]: change["new"] for change in tuner.changes}, rel=1e-6, abs=0)


def test_a_change_survives_a_resume():
    fit(Toy(faint), batches(count=12), AdamEpsTuner()).save_checkpoint("tuned.ckpt")
    resumed = fit(Toy(faint), batches(count=2), tuner := AdamEpsTuner(), ckpt_path="tuned.ckpt", max_epochs=2)
    assert (eps_of(resumed), len(tuner.changes)) == ([1e-10], 1)


def test_without_adapt_it_only_advises_once(capsys):
    assert_same(fit(Toy(faint), batches(count=40), AdamEpsTuner(adapt=False)), fit(Toy(faint), batches(count=40)))
    assert capsys.readouterr().err.count("so the updates are too small") == 1


def test_rows_that_are_no_longer_read_do_not_fool_it():
    def objective(model, x, y):
        once = model.table.weight.sum() * 1e-12 * (model.global_step == 0)
        return F.mse_loss(model.body(x + model.table(torch.arange(6))), y) + once

    fit(Toy(objective, table=lambda: nn.Embedding(5000, 3)), batches(count=60), tuner := AdamEpsTuner())
    assert not tuner.changes


def test_on_the_digits_it_changes_nothing():
    digits = pytest.importorskip("digits")
    options = {"blank": False, "enable_progress_bar": False}
    assert digits.train("tuned", [tuner := AdamEpsTuner()], **options) == digits.train("bare", [], **options)
    assert not tuner.changes


def test_other_optimizers_are_left_alone_and_it_says_so_once(capsys):
    fit(Toy(optimizer=optim.Adafactor), batches(), AdamEpsTuner())
    assert capsys.readouterr().err.count("leaves Adafactor alone") == 1
