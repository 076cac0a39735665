import functools
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import INF, Toy, assert_same, batches, events, fit, fp16, loader, scalars, texts, trainer
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch import NanWatch, NumericsLogger
from lightning_nanwatch.reporting.tensorboard import DASHBOARD


def logged(model, *callbacks, data=None, **options):
    """A function from a tag to its curve."""
    board = TensorBoardLogger(".")
    fit(model, data or batches(), *callbacks, logger=board, **{"log_every_n_steps": 4} | options)
    curve = functools.partial(scalars, board.log_dir)
    curve.folder = board.log_dir
    return curve


class Recorder(Callback):
    """Keeps one layer's tensors of the last step whole."""

    def on_train_batch_start(self, trainer, module, *_):
        self.before = module.body[0].weight.detach().double()
        self.handle = module.body[0].register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.output = output.detach().double()
        output.register_hook(lambda gradient: setattr(self, "gradient", gradient.double()))

    def on_train_batch_end(self, *_):
        self.handle.remove()


@pytest.mark.parametrize("width", [10, 3000])
def test_each_statistic_is_that_of_float64_under_float16_and_a_fused_optimizer(width):
    model = Toy(optimizer=functools.partial(torch.optim.AdamW, lr=1e-4, fused=True))
    model.body = nn.Sequential(nn.Linear(3, width), nn.ReLU(inplace=True), nn.Linear(width, 3))
    curve = logged(model, NumericsLogger(), seen := Recorder(), **fp16(128.0))
    weight, state = model.body[0].weight.detach().double(), model.trainer.optimizers[0].state
    roots = torch.cat([(state[each]["exp_avg_sq"] / (1 - 0.999**8))[each.grad != 0].sqrt() for each in state])
    expected = {
        "activation_max/body.0": seen.output.abs().max(),
        "activation_rms/body.0": seen.output.square().mean().sqrt(),
        "activation_non_finite/body.0": 0,
        "headroom/body.0": (65504 / seen.output.abs().max()).log2(),
        "gradient_max/body.0": seen.gradient.abs().max() / 128,
        "gradient_rms/body.0": seen.gradient.square().mean().sqrt() / 128,
        "gradient_headroom/body.0": (65504 / seen.gradient.abs().max()).log2(),
        "weight_norm/body.0.weight": weight.norm(),
        "weight_max/body.0.weight": weight.abs().max(),
    }
    sampled = {
        "update_ratio/body.0.weight": (weight - seen.before).norm() / seen.before.norm(),
        "sqrt_v_over_eps/optimizer0.group0": roots.double().quantile(0.9, interpolation="higher") / 1e-8,
    }
    for values, tolerance in ((expected, 1e-5), (sampled, 0.05)):
        found = {tag: curve(f"nanwatch.{tag}")[7] for tag in values}
        assert found == pytest.approx({tag: float(value) for tag, value in values.items()}, rel=tolerance)
    assert list(curve("nanwatch/headroom")) == [3, 7]
    assert not any("nanwatch" in key or "peak" in key for key in model.state_dict())


@pytest.mark.parametrize("repeats", [1, 1001])
def test_masks_do_not_hide_the_maximum_and_nested_outputs_are_read(repeats):
    class Masked(nn.Module):
        def forward(self, x):
            values = torch.tensor([-INF, torch.finfo(torch.float32).min, -7.0, 1e-9, 0.0, 2.0, 1e-10]).repeat(repeats)
            return {"scores": (values, "text", None), "ids": torch.tensor([99])}

    model = Toy(lambda model, x, y: model.masked(x) and F.mse_loss(model.body(x), y), masked=Masked)
    curve = logged(model, NumericsLogger())
    found = [curve(f"nanwatch.activation_{kind}/masked")[3] for kind in ("max", "rms", "non_finite", "underflow")]
    assert found == pytest.approx([7, math.sqrt(53 / 5), repeats, 0.5], rel=2e-3)


def test_validation_has_its_own_curves_and_the_fused_encoder_keeps_its_bits():
    class Encoding(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.encoder(self.body[0](batch[0])[None]).square().sum(), batch_size=1)

    def make():
        return Encoding(encoder=lambda: nn.TransformerEncoderLayer(10, 2, 8, batch_first=True))

    curve = logged(model := make(), NumericsLogger(), validation=batches(count=1))
    peak = model.body[0](batches(count=1)[0][0]).abs().max().item()
    assert curve("nanwatch.val_activation_max/body.0") == pytest.approx({7: peak})
    assert_same(model.trainer, fit(make(), batches(), validation=batches(count=1)))
    trainer(NumericsLogger(), logger=(board := TensorBoardLogger("alone"))).validate(model, loader(batches(count=1)))
    assert list(scalars(board.log_dir, "nanwatch.val_activation_max/body.0").values()) == pytest.approx([peak])


@pytest.mark.parametrize("form", ["by hand", "fused", "module"])
def test_the_largest_attention_logit(form):
    logits = []

    class Attention(nn.MultiheadAttention):
        def forward(self, h):
            q, k, v = F.linear(h, self.in_proj_weight, self.in_proj_bias).view(6, 3, 2, 5).permute(1, 2, 0, 3)
            logits.append(q @ k.mT / math.sqrt(5))
            if form == "module":
                return super().forward(h, h, h)[0]
            return F.scaled_dot_product_attention(q, k, v) if form == "fused" else logits[-1].softmax(-1) @ v

    curve = logged(
        Toy(lambda model, x, y: model.heads(model.body[0](x)).mean(), heads=lambda: Attention(10, 2)), NanWatch()
    )
    expected = pytest.approx({step: logits[step].max().item() for step in (3, 7)}, rel=1e-5)
    assert curve("nanwatch/attention_logit") == curve("nanwatch.attention_logit/heads") == expected


@pytest.mark.parametrize(("name", "attends"), [("xattn", True), ("flatten", False), ("attributes", False)])
def test_a_softmax_is_taken_for_attention_by_a_word_of_its_modules_name(name, attends):
    class Weighing(nn.Module):
        def forward(self, h):
            return h.softmax(-1)

    model = Toy(lambda model, x, y: F.mse_loss(getattr(model, name)(model.body(x)), y), **{name: Weighing})
    fit(model, batches(), NanWatch(), logger=(board := TensorBoardLogger(".")), log_every_n_steps=4)
    assert ("nanwatch/attention_logit" in events(board.log_dir).Tags()["scalars"]) == attends


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_curves(reentrant):
    def objective(model, x, y):
        return F.mse_loss(checkpoint(model.body, x.requires_grad_(), use_reentrant=reentrant), y)

    one, other = logged(Toy(objective), NumericsLogger()), logged(Toy(), NumericsLogger())
    for tag in ("nanwatch.activation_rms/body.0", "nanwatch.gradient_rms/body.0"):
        assert one(tag) == other(tag)


@pytest.mark.parametrize("side_pass", [False, True])
@pytest.mark.parametrize("form", ["wrapped", "whole", "method"])
def test_a_compiled_model_is_never_recompiled_and_its_panels_are_filled_or_explained(form, side_pass, capsys):
    graphs = []

    def make():
        torch.compiler.reset()
        compile_ = functools.partial(torch.compile, backend=lambda graph, inputs: graphs.append(graph) or graph)
        model = Toy(lambda model, x, y: F.mse_loss(F.dropout(model.body(x), 0.1), y))
        if form == "wrapped":
            model.body = compile_(model.body)
        elif form == "method":
            model.loss = compile_(model.loss)
        return compile_(model) if form == "whole" else model

    curve = logged(model := make(), NanWatch(), NumericsLogger(side_pass=side_pass), log_every_n_steps=2)
    assert len(graphs) == 1
    assert_same(model.trainer, fit(make(), batches()))
    if side_pass:
        eager = logged(Toy(model.objective), NumericsLogger(), log_every_n_steps=2)
        name = "body._orig_mod.0" if form == "wrapped" else "body.0"
        assert curve(f"nanwatch.activation_max/{name}") == eager("nanwatch.activation_max/body.0")
    else:
        assert capsys.readouterr().err.count("side_pass=True") == len(texts(curve.folder, "nanwatch/warning")) == 1


def test_calls_are_intercepted_on_sampled_steps_only():
    attached = []
    model = Toy(lambda model, x, y: attached.append(bool(model.body[0]._compiled_call_impl)) or model.body(x).mean())
    logged(model, NanWatch())
    assert attached == [False, False, False, True] * 2


def test_a_thousand_modules_stay_readable_and_the_worst_is_kept():
    class Loud(nn.Module):
        def forward(self, h):
            self.spare(h * (1e4 if model.global_step > 10 else 1))
            return h

    layers = [each for _ in range(500) for each in (nn.Linear(3, 3), nn.Tanh())]
    layers[777] = Loud()
    layers[777].spare = nn.Identity()
    model = Toy()
    model.body = nn.Sequential(*layers)
    curve = logged(model, NanWatch(), data=batches(count=20))
    tags = events(curve.folder).Tags()
    assert 16 < sum(tag.startswith("nanwatch.activation_max/") for tag in tags["scalars"]) <= 50
    assert 16 < sum(tag.startswith("nanwatch.grad_norm/") for tag in tags["scalars"]) <= 50
    assert curve("nanwatch.activation_max/body.777.spare")[11] > 100
    assert sorted(tags["images"]) == ["nanwatch/exponents", "nanwatch/grad_norm_map", "nanwatch/headroom_map"]
    assert sum(file.stat().st_size for file in Path(curve.folder).glob("events*")) < 400_000


def test_the_histogram_counts_exponents():
    class Constant(nn.Module):
        def forward(self, x):
            return torch.tensor([1.0, 1.9, 0.25, 0.0, 1e30])

    model = Toy(lambda model, x, y: model.body(x * model.constant(x)[0]).mean(), constant=Constant)
    curve = logged(model, NumericsLogger(include="constant"))
    histogram = (
        events(curve.folder).Histograms("nanwatch.log2 (float16 holds -24 to 16)/activations")[0].histogram_value
    )
    assert {limit: n for limit, n in zip(histogram.bucket_limit, histogram.bucket, strict=True) if n} == {
        -1: 1,
        1: 2,
        24: 1,
    }


def test_drift_is_announced_long_before_the_overflow_and_fills_the_dashboard():
    pytest.importorskip("sklearn")
    import drift

    folder = drift.train([watch := NanWatch()], enable_progress_bar=False).logger.log_dir
    (warning,) = [" ".join(text.split()) for text in texts(folder, "nanwatch/warning")]
    step, left = (int(re.search(pattern, warning)[1]) for pattern in (r"At step (\d+)", r"about (\d+) steps"))
    assert warning.startswith("mix is heading")
    assert (watch.incidents[0].module, watch.incidents[0].outcome) == ("mix", "fallback")
    assert watch.incidents[0].step - step >= 50
    assert left == pytest.approx(watch.incidents[0].step - step, rel=0.5)
    tags = events(folder).Tags()
    assert "custom_scalars__config__" in tags["tensors"]
    for pattern in (pattern for charts in DASHBOARD.values() for pattern in charts.values()):
        assert any(re.match(pattern, tag) for tag in [*tags["scalars"], "nanwatch/rate_ceiling", "nanwatch/repairs"]), (
            pattern
        )
    documented = (Path(__file__).parents[2] / "docs/reference/tensorboard.md").read_text()
    assert not [tag for tag in tags["scalars"] if tag.startswith("nanwatch") and _family(tag) not in documented]


def _family(tag):
    return tag.partition("/")[0] + "/" if tag.startswith("nanwatch.") else tag


def test_low_headroom_is_announced_once_even_without_a_logger(capsys):
    model = Toy(lambda model, x, y: F.mse_loss(model.body(model.same(x.half() * 0 + 3e4) / 3e4), y), same=nn.Identity)
    fit(model, batches(), NumericsLogger(every_n_steps=1), **fp16())
    assert capsys.readouterr().err.count("same is heading for an overflow") == 1


def test_the_digits_in_float16_get_no_warning(capsys):
    digits = pytest.importorskip("digits")
    digits.train("healthy", [NanWatch()], blank=False, enable_progress_bar=False, **fp16(2.0**16))
    assert "NanWatch" not in capsys.readouterr().err
