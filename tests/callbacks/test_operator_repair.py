"""A culprit that recurs gets a stable form at its line, and nothing else does."""

import functools
import importlib.util
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, fp16, is_finite, marked_line, put, scalars, texts
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, OperatorRepair, StepSkipper
from lightning_nanwatch.diagnosis.stable_ops import table

LIBRARY = """\
def size(model, x, y):
    energy = (model.body(x) * y).square().sum(1)
    return energy.sqrt().mean()
"""


def zero_row(x, y):
    y[2] = 0


def failing(first=2, count=12):
    return batches(zero_row, bad=range(first, count), count=count)


def size(model, x, y):
    return (model.body(x) * y).square().sum(1).sqrt().mean()  # here


def mended(model, x, y):
    energy = (model.body(x) * y).square().sum(1)
    return energy.where(energy > 0, 1).sqrt().where(energy > 0, 0).mean()


@pytest.fixture
def library(tmp_path, monkeypatch):
    def install(text, folder="site-packages"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (path := tmp_path / folder / "geometry.py").write_text(text)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("geometry", path))
        exec(compile(text, str(path), "exec"), vars(module))
        monkeypatch.setitem(sys.modules, "geometry", module)
        return module

    return install


def test_from_the_third_strike_the_run_is_that_of_the_mended_formula():
    repaired = fit(Toy(size), failing(), repair := OperatorRepair())
    assert_same(repaired, fit(Toy(mended), [batch for at, batch in enumerate(failing()) if at not in (2, 3)]))
    assert [(each.form, each.op, each.file, each.line) for each in repair.repairs] == [
        ("root", "sqrt", __file__, marked_line(size))
    ]
    assert repaired.global_step == 12


@pytest.mark.parametrize(("bad", "count"), [([2, 5], 8), ([2, 5, 102], 104)])
def test_stray_failures_are_skipped_whole(bad, count):
    watched = fit(Toy(size), batches(zero_row, bad=bad, count=count), repair := OperatorRepair())
    assert_same(watched, fit(Toy(size), batches(zero_row, bad=bad, count=count, without_bad=True)))
    assert repair.repairs == []


def test_a_repair_is_announced_with_its_edit_and_logged(caplog):
    logger = TensorBoardLogger("logs")
    fit(Toy(size), failing(), watch := NanWatch(), logger=logger, log_every_n_steps=1)
    (incident,) = watch.incidents
    assert (incident.outcome, incident.count) == ("repaired", 3)
    assert ".sqrt().masked_fill(edge, 0)" in incident.patch and incident.patch in incident.action
    assert "repaired for the rest of the run" in " ".join(caplog.text.split())  # where it wraps depends on the path
    assert "is repaired" in texts(logger.log_dir, "nanwatch/action")[-1]
    assert scalars(logger.log_dir, "nanwatch/repairs")[11] == 1


@pytest.mark.parametrize("options", [lambda: {"accumulate_grad_batches": 2}, lambda: fp16(4.0)])
def test_it_works_under_accumulation_and_behind_a_scaler(options):
    fit(model := Toy(size), failing(count=16), watch := NanWatch(), **options())
    assert [(each.outcome, each.count) for each in watch.incidents] == [("repaired", 3)] and is_finite(model)


def test_every_pass_of_a_manual_step_is_repaired():
    class Manual(Toy):
        def training_step(self, batch, batch_idx):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(*batch))
                self.optimizers().step()

    model = Manual(size)
    model.automatic_optimization = False
    fit(model, failing(), watch := NanWatch())
    assert [(each.outcome, each.count) for each in watch.incidents] == [("repaired", 3)]


def test_the_second_pass_of_an_optimizer_that_makes_two_is_repaired():
    class TwoPasses(torch.optim.SGD):
        def step(self, closure):
            closure()
            return super().step(closure)

    fit(model := Toy(size, lambda parameters: TwoPasses(parameters, 0.01)), failing(), watch := NanWatch())
    assert [(each.outcome, each.count) for each in watch.incidents] == [("repaired", 3)] and is_finite(model)


def root(h):
    return h.square().sum(1).sqrt().mean()


class Head(nn.Sequential):
    is_late = False

    def forward(self, h):
        self.had_a_mode = torch.overrides.has_torch_function((h,))
        return root(h) if self.is_late else h.mean()


def test_modules_beside_the_line_run_without_the_mode_until_one_reaches_it():
    def objective(model, x, y):
        h, model.head.is_late = model.body(x) * y, model.global_step >= 9
        return root(h) + model.head(h)

    modes = []
    noting = LambdaCallback(on_train_batch_end=lambda trainer, model, *_: modes.append(model.head.had_a_mode))
    fit(model := Toy(objective, head=lambda: Head(nn.Identity())), failing(), watch := NanWatch(), noting)
    assert [step for step in range(5, 12) if modes[step]] == [9, 10, 11] and is_finite(model)
    assert [(each.outcome, each.count) for each in watch.incidents] == [("repaired", 3), ("repaired", 1)]


def test_a_repaired_run_leaves_no_mode_behind():
    fit(Toy(size), failing(), NanWatch(), logger=True, log_every_n_steps=2)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_line_under_activation_checkpointing_is_repaired(reentrant):
    def objective(model, x, y):
        return checkpoint(lambda h: (h * y).square().sum(1).sqrt(), model.body(x), use_reentrant=reentrant).mean()

    fit(Toy(objective), failing(), watch := NanWatch())
    assert [(each.outcome, each.count) for each in watch.incidents] == [("repaired", 3)]


def test_validation_has_the_repair_too():
    class Validates(Toy):
        def loss(self, x, y):
            return -(self.body(x) - 200 * (y == 0)).sigmoid().log().mean()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(*batch))

    finished = fit(Validates(), failing(), OperatorRepair(), validation=failing(0, 2))
    assert finished.callback_metrics["val_loss"].isfinite()


class Pooled(nn.TransformerEncoderLayer):
    """Its repaired line lies inside the encoder, around torch's own layer."""

    def forward(self, tokens, **masks):
        encoded = super().forward(tokens, **masks)
        size(self, torch.ones(1, 3), torch.ones(1, 3))
        return encoded


def frozen_encoder():
    layer = Pooled(4, 2, 8, batch_first=True)
    layer.body = nn.Identity()
    return nn.TransformerEncoder(layer, 2).requires_grad_(False).eval()


def encode(model, x):
    tokens = F.pad(x, (0, 1)).view(2, 3, 4)
    padding = torch.tensor([[False, False, False], [False, True, True]])
    attended, _ = model.encoder.layers[0].self_attn(tokens, tokens, tokens, key_padding_mask=padding)
    return model.encoder.forward(tokens, src_key_padding_mask=padding) + attended


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_frozen_encoder_beside_a_repair_gives_the_same_bits_in_training():
    seen = []

    def objective(model, x, y):
        model.encoder.eval()
        seen.append(encode(model, torch.arange(18.0).view(6, 3).sin()))
        return size(model, x, y)

    fit(Toy(objective, encoder=frozen_encoder), failing(count=7), repair := OperatorRepair())
    assert len(repair.repairs) == 1
    torch.testing.assert_close(seen[-3:], seen[:1] * 3, rtol=0, atol=0)
    assert nn.modules.transformer.torch is torch


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, functools.partial(torch.compile, backend="eager", fullgraph=True)]
)
def test_attention_can_be_scripted_or_compiled_under_a_repair(convert):
    attention, tokens, seen = nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.rand(2, 3, 4), []

    class Validating(Toy):
        def validation_step(self, batch, batch_idx):
            seen.append(convert(attention)(tokens, tokens, tokens)[0])

    fit(Validating(size), failing(count=6), OperatorRepair(), validation=batches(count=1))
    torch.testing.assert_close(seen, [attention(tokens, tokens, tokens)[0]])


def test_attention_that_is_itself_repaired_keeps_the_repair_in_validation():
    def objective(model, x, y):
        tokens = model.body(x)[..., None].expand(6, 3, 2)
        mixed, _ = model.attention(tokens, tokens, tokens, key_padding_mask=y == 0)
        return mixed.square().mean()

    class Validating(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(*batch), batch_size=1)

    model = Validating(objective, attention=lambda: nn.MultiheadAttention(2, 2, batch_first=True))
    finished = fit(model, failing(count=6), OperatorRepair(), validation=failing(first=0, count=1))
    assert finished.callback_metrics["loss"].isfinite()


def test_a_later_failure_is_replayed_with_the_repair_in_force():
    def objective(model, x, y):
        return size(model, x, y) + (model.body(x) * x[:, :1]).abs().sum(1).pow(0.3).mean()

    data = failing()
    data[8][0][4] = 0
    fit(Toy(objective), data, watch := NanWatch())
    assert [(each.op, each.outcome) for each in watch.incidents] == [("sqrt", "repaired"), ("pow", "skipped")]


def test_an_argument_that_goes_far_outside_later_is_not_hidden_by_the_repair():
    data = failing()
    data[8][1][3] = -5
    fit(Toy(lambda model, x, y: (model.body(x).exp() * y).sqrt().mean()), data, watch := NanWatch())
    assert [(each.kind, each.outcome) for each in watch.incidents] == [
        ("singular_derivative", "repaired"),
        ("domain", "skipped"),
    ]


@pytest.mark.parametrize(
    ("objective", "spoil"),
    [
        (lambda model, x, y: F.mse_loss(model.body(x), y / y.std(1, keepdim=True)), zero_row),
        (lambda model, x, y: F.mse_loss(model.body(x), y.sqrt()), put(-2.0, into="y")),
        (size, put(NAN)),
    ],
)
def test_zero_over_zero_a_wrong_argument_and_bad_data_are_never_repaired(objective, spoil):
    with pytest.raises(NonFiniteError, match="steps in a row"):
        fit(Toy(objective), batches(spoil, bad=range(12), count=12), repair := OperatorRepair())
    assert repair.repairs == []


@pytest.mark.parametrize(
    ("callbacks", "count"),
    [(lambda: [NanWatch(), StepSkipper(max_consecutive=2)], 2), (lambda: [NanWatch(without=["StepSkipper"])], 1)],
)
def test_a_run_that_would_end_before_the_third_strike_is_repaired_at_once(callbacks, count):
    fit(Toy(size), failing(), *(given := callbacks()))
    assert [(each.outcome, each.count) for each in given[0].incidents] == [("repaired", count)]


def test_without_replays_nothing_is_repaired():
    with pytest.raises(NonFiniteError):
        fit(Toy(size), failing(), repair := OperatorRepair(), NanDetector(replay=False))
    assert repair.repairs == []


def test_a_line_in_a_library_is_repaired_and_no_file_is_edited(library):
    module = library(LIBRARY)
    fit(Toy(module.size), failing(), repair := OperatorRepair())
    assert [(each.file, each.line) for each in repair.repairs] == [(module.__file__, 3)]
    with open(module.__file__) as file:
        assert file.read() == LIBRARY


@pytest.mark.parametrize(("text", "folder"), [(LIBRARY, "site-packages"), ("import math\n" + LIBRARY, "elsewhere")])
def test_a_resumed_run_keeps_its_repair_also_if_the_line_has_moved(library, text, folder, caplog):
    fit(Toy(library(LIBRARY).size), failing(), NanWatch()).save_checkpoint("saved.ckpt")
    assert len(torch.load("saved.ckpt", weights_only=True)["callbacks"]["OperatorRepair"]["repairs"]) == 1
    caplog.clear()
    fit(Toy(library(text, folder).size), failing(), watch := NanWatch(), ckpt_path="saved.ckpt", max_epochs=2)
    assert [each.count for each in watch.incidents] == [3] and "was repaired earlier" in caplog.text


def test_a_repair_is_dropped_with_a_notice_if_its_line_has_changed(library, caplog):
    fit(Toy(library(LIBRARY).size), failing(), OperatorRepair()).save_checkpoint("saved.ckpt")
    edited = library(LIBRARY.replace("energy.sqrt()", "(energy + 1e-9).sqrt()"))
    fit(Toy(edited.size), failing(), repair := OperatorRepair(), ckpt_path="saved.ckpt", max_epochs=2)
    assert repair.repairs == [] and "is dropped, since that code has changed" in caplog.text


def test_a_pickle_keeps_the_repairs():
    fit(Toy(size), failing(), repair := OperatorRepair())
    assert pickle.loads(pickle.dumps(repair)).repairs == repair.repairs != []


class Size(nn.Module):
    def forward(self, h):
        return h.square().sum(1).sqrt()


def counting(runs):
    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    return backend


def test_compiled_code_beside_the_line_stays_compiled():
    model, runs = Toy(size), []
    model.body = torch.compile(model.body, backend=counting(runs), fullgraph=True)
    fit(model, failing(), watch := NanWatch())
    assert [(each.outcome, each.count) for each in watch.incidents] == [("repaired", 3)] and len(runs) == 13


def test_a_line_in_compiled_code_is_told_why_not_while_skipping_gets_along():
    model, runs = Toy(lambda model, x, y: model.size(model.body(x) * y).mean(), size=Size), []
    model.size.compile(backend=counting(runs), fullgraph=True)
    fit(model, batches(zero_row, bad=[1, 3, 5]), repair := OperatorRepair(), detector := NanDetector())
    assert repair.repairs == [] and len(runs) == 8 and "in compiled code" in detector.incidents[0].action


def test_a_compiled_model_that_cannot_go_on_is_repaired_and_runs_uncompiled():
    model = torch.compile(Toy(size), backend=counting([]))
    fit(model, failing(count=16), OperatorRepair(), detector := NanDetector())
    (incident,) = detector.incidents
    assert (incident.outcome, incident.count) == ("repaired", 10) and "uncompiled from now on" in incident.action
    torch.compile(lambda x: x + 1, backend=counting(runs := []))(torch.ones(1))
    assert runs == [1]


@pytest.mark.own_failure
def test_a_form_that_raises_later_gives_way_to_the_call_as_it_was_written(monkeypatch, caplog):
    fit(Toy(size), failing(), repair := OperatorRepair())
    repair.load_state_dict(repair.state_dict())  # or the next fit would start afresh
    monkeypatch.setitem(vars(table.FORMS["root"]), "compute", lambda call, repair: 1 / 0)
    assert_same(fit(Toy(size), batches(), repair), fit(Toy(size), batches()))
    assert caplog.text.count("a repair failed") == 1
