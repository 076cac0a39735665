import functools

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, fit, fp16, is_finite, loader, put, scalars, texts
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import Precision
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, PrecisionFallback, StepSkipper

DTYPES = []
"""What ``body`` computed in, step by step. It is outside the module, where no undo reaches."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow = nn.Linear(3, 3, bias=False)
        self.grow.weight.data = torch.eye(3) * 100

    def forward(self, x):
        return (self.grow(x) / 1e4).sin()


class Outgrowing(Toy):
    """Overflows float16 on a bright batch, in one layer of each block."""

    def __init__(self, optimizer=None, check=None):
        super().__init__(optimizer=optimizer, blocks=lambda: nn.ModuleList([Block(), Block()]))
        self.check = check
        DTYPES.clear()

    def loss(self, x, y):
        raw = [block.grow(x) for block in self.blocks]
        h = self.body(sum(each / 1e5 for each in raw))
        DTYPES.append(h.dtype)
        if self.check:
            self.check(self, h)
        return F.mse_loss(h, y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch) + self.blocks[0](batch[0]).mean())


def bright(bad=range(3, 10)):
    return batches(put(2000.0), bad=bad, count=10)


def updates(finished):
    return int(next(iter(finished.optimizers[0].state.values()))["step"])


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (None, {}),
        (None, {"gradient_clip_val": 0.5}),
        (functools.partial(torch.optim.AdamW, fused=True), {}),
    ],
)
def test_it_goes_on_in_bfloat16_after_two_steps(optimizer, options):
    plugins, board = fp16(1.0), TensorBoardLogger(".")
    finished = fit(Outgrowing(optimizer), bright(), watch := NanWatch(), logger=board, **plugins, **options)
    assert (finished.precision, finished.scaler, DTYPES[-1], updates(finished)) == (
        "bf16-mixed",
        None,
        torch.bfloat16,
        8,
    )
    assert [(each.module, each.count, each.outcome) for each in watch.incidents] == [("blocks.0.grow", 2, "fallback")]
    assert plugins["plugins"][0].precision == "16-mixed"
    assert "bf16-mixed" in texts(board.log_dir, "nanwatch/action")[-1]
    assert scalars(board.log_dir, "nanwatch/fallback") == {3: 0, 4: 1}


def test_after_the_switch_it_is_the_run_that_bfloat16_would_be_with_accumulation_and_clipping():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    fit(switched := Outgrowing(), bright(range(10)), NanWatch(), **fp16(1.0), **options)
    fit(straight := Outgrowing(), bright(range(10))[4:], precision="bf16-mixed", **options)
    torch.testing.assert_close(switched.state_dict(), straight.state_dict(), rtol=0, atol=0)


def test_alone_it_keeps_bad_steps_from_the_weights_afterwards():
    data = bright()
    data[7][0][0, 0] = NAN
    finished = fit(model := Outgrowing(), data, PrecisionFallback(), **fp16(1.0))
    assert (finished.precision, updates(finished), is_finite(model)) == ("bf16-mixed", 7, True)


@pytest.mark.parametrize(("bad", "precision"), [([1, 8], "16-mixed"), ([1, 5], "bf16-mixed")])
def test_patience_counts_within_the_window(bad, precision):
    assert fit(Outgrowing(), bright(bad), PrecisionFallback(window=5), **fp16(1.0)).precision == precision


def test_a_fault_that_float32_shares_is_no_reason_to_switch():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x), y.log()))
    finished = fit(
        model, batches(put(-1.0, into="y"), bad=[1, 2, 3, 4]), watch := NanWatch(without=["SampleFilter"]), **fp16(1.0)
    )
    assert finished.precision == "16-mixed"
    assert "no precision problem" in watch.incidents[0].action


def test_routine_overflows_are_no_reason_either():
    assert fit(Toy(), batches(count=25), PrecisionFallback(patience=1), **fp16(2.0**32)).precision == "16-mixed"


@pytest.mark.parametrize("replay", [True, False])
def test_gradients_that_overflow_at_any_scale_end_in_a_switch(replay):
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x), y) * 1e12)
    finished = fit(model, batches(count=12), NanWatch(), NanDetector(replay=replay), **fp16(16.0))
    assert (finished.precision, updates(finished)) == ("bf16-mixed", 6)


def test_the_scale_never_reaches_zero():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x), y) * 1e30)
    finished = fit(model, batches(count=200), StepSkipper(), NanDetector(on_incident="warn"), **fp16(16.0))
    assert finished.scaler.get_scale() == 2**-14


def test_layers_widens_the_guilty_module_and_its_namesakes_only():
    finished = fit(model := Outgrowing(), bright(), fallback := PrecisionFallback(to="layers"), **fp16(1.0))
    assert fallback.state_dict()["layers"] == ["blocks.0.grow", "blocks.1.grow"]
    assert (finished.precision, DTYPES[-1], updates(finished)) == ("16-mixed", torch.float16, 8)
    assert "forward" not in vars(model.blocks[0].grow)


def test_layers_takes_in_the_next_module_if_that_overflows_in_turn():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(model.down(model.up.grow(x))), y), up=Block, down=Block)
    fit(model, bright(), fallback := PrecisionFallback(to="layers"), **fp16(1.0))
    assert fallback.state_dict()["layers"] == ["up.grow", "down.grow"]


def test_layers_reaches_a_compiled_module():
    torch.compiler.reset()
    model = Toy(lambda model, x, y: F.mse_loss(model.body(model.block(x)), y), block=Block)
    model.block.compile(backend="eager", fullgraph=True)
    assert updates(fit(model, bright(), PrecisionFallback(to="layers"), **fp16(1.0))) == 8


def no_bfloat16(model, h):
    h.detach().numpy()


@pytest.mark.parametrize(("to", "precision"), [("bf16", "32-true"), ("fp32", "32-true"), ("auto", "16-mixed")])
def test_an_operator_without_bfloat16_means_float32_and_no_crash(to, precision):
    finished = fit(Outgrowing(check=no_bfloat16), bright(), PrecisionFallback(to=to), **fp16(1.0))
    assert (finished.precision, updates(finished)) == (precision, 8)


def test_code_that_bfloat16_breaks_only_later_means_float32_too(capsys):
    model = Outgrowing(check=lambda model, h: model.global_step >= 7 and no_bfloat16(model, h))
    finished = fit(model, bright(), NanWatch(), **fp16(1.0))
    assert (finished.precision, updates(finished)) == ("32-true", 8)
    model = Outgrowing(check=lambda model, h: model.training or no_bfloat16(model, h))
    finished = fit(model, bright(), NanWatch(), validation=bright(), **fp16(1.0))
    assert (finished.precision, DTYPES[-1]) == ("bf16-mixed", torch.float32)
    assert "validation_step does not run in bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_run_that_fails_only_in_bfloat16_goes_to_float32(precision):
    model = Toy(lambda model, x, y: -(1 - (model.body(x) * 0 + 7).sigmoid()).log().mean() + model.body(x).mean())
    finished = fit(model, batches(), NanWatch(), precision=precision)
    assert (finished.precision, updates(finished), model.dtype) == ("32-true", 6, torch.float32)


def out_of_memory(model, h):
    if h.dtype != torch.float16 or model.blocks[0].grow(h).dtype != torch.float16:
        raise torch.OutOfMemoryError("no room")


def test_without_memory_it_skips_while_that_is_rare_and_then_stops_with_a_checkpoint():
    finished = fit(Outgrowing(check=out_of_memory), bright([2, 4, 6]), NanWatch(without=["SampleFilter"]), **fp16(1.0))
    assert (finished.precision, updates(finished)) == ("16-mixed", 7)
    callbacks = NanWatch(without=["SampleFilter"]), StepSkipper(max_consecutive=4)
    with pytest.raises(NonFiniteError) as raised:
        fit(model := Outgrowing(check=out_of_memory), bright(), *callbacks, **fp16(1.0))
    action = raised.value.incident.action
    assert "nothing wider works" in action
    assert "no room" in action
    torch.testing.assert_close(torch.load(action.rpartition(" is in ")[2])["state_dict"], model.state_dict())


@pytest.mark.parametrize("options", [fp16, lambda: {"precision": "16-true"}])
def test_if_only_validation_overflows_only_evaluation_goes_wider(options):
    def run(*callbacks):
        model = Outgrowing(functools.partial(torch.optim.SGD, lr=0.01))
        return fit(model, batches(), *callbacks, validation=bright([4]), max_epochs=2, **options())

    bare, watched = run(), run(watch := NanWatch())
    assert watched.precision == bare.precision
    assert bare.callback_metrics["val_loss"].isnan() or bare.callback_metrics["val_loss"].isinf()
    assert watched.callback_metrics["val_loss"].isfinite()
    assert [(each.stage, each.outcome, each.count) for each in watch.incidents] == [("validate", "fallback", 1)]
    torch.testing.assert_close(watched.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)


def test_true_half_gets_master_weights_before_the_first_update():
    finished = fit(model := Toy(), batches(), watch := NanWatch(), precision="16-true")
    assert [(each.phase, each.step, each.outcome) for each in watch.incidents] == [("setup", 0, "fallback")]
    assert (finished.precision, finished.optimizers[0].param_groups[0]["eps"]) == ("16-mixed", 1e-8)
    fit(plain := Toy(), batches())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=5e-3)


def test_true_half_that_overflows_takes_its_optimizer_state_along():
    finished = fit(Outgrowing(functools.partial(torch.optim.Adam, eps=1e-2)), bright(), NanWatch(), precision="16-true")
    state = finished.optimizers[0].state[finished.model.body[0].weight]
    assert (finished.precision, state["exp_avg"].dtype, updates(finished)) == ("bf16-mixed", torch.float32, 8)


@pytest.mark.parametrize(
    ("to", "options", "precision"),
    [
        ("auto", lambda: fp16(1.0), "bf16-mixed"),
        ("layers", lambda: fp16(1.0), "16-mixed"),
        ("auto", lambda: {"precision": "16-true"}, "bf16-mixed"),
    ],
)
def test_a_resumed_run_continues_in_the_fallback_bit_for_bit_and_says_so(to, options, precision, capsys):
    def run(**more):
        return fit(Outgrowing(), bright(), NanWatch(), PrecisionFallback(to=to), **options(), **more)

    run().save_checkpoint("switched.ckpt")
    resumed = run(ckpt_path="switched.ckpt", max_epochs=2)
    assert "continues in" in capsys.readouterr().err
    assert (resumed.precision, updates(resumed)) == (precision, 18)
    torch.testing.assert_close(resumed.model.state_dict(), run(max_epochs=2).model.state_dict(), rtol=0, atol=0)


def test_a_later_test_run_keeps_the_layers_in_float32():
    finished = fit(model := Outgrowing(), bright(), watch := NanWatch(), PrecisionFallback(to="layers"), **fp16(1.0))
    assert finished.validate(model, loader(bright()), verbose=False)[0]["val_loss"] < 10
    assert [each.stage for each in watch.incidents] == ["train"]


def test_a_plugin_that_it_cannot_replace_is_refused_and_nanwatch_does_without(capsys):
    class Custom(Precision):
        precision = "16-mixed"

    with pytest.raises(ValueError, match="cannot replace Custom"):
        fit(Toy(), batches(), PrecisionFallback(), plugins=[Custom()])
    fit(Toy(), batches(), NanWatch(), Callback(), plugins=[Custom()])
    assert capsys.readouterr().err.count("leaves PrecisionFallback out") == 1
