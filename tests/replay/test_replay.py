"""A replay reproduces steps of every shape, and leaves nothing behind."""

import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, diagnose, fit, fp16, marked_line, put, state_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nanwatch import NanDetector, NanWatch

negative_label = put(-1.0, into="y")


def silence(x, y):
    y[2] = 0


class Root(nn.Module):
    def forward(self, h):
        return h.sqrt()  # here


def through_root(model, x, y):
    return model.root((model.body(x) * y).square()).mean()


@pytest.mark.parametrize("bad", [3, 4, 5])
def test_any_micro_batch_of_an_accumulation_is_found(bad):
    incident = diagnose(Toy(through_root, root=Root), batches(silence, bad=[bad]), accumulate_grad_batches=3)
    assert (incident.step, incident.batch_idx, incident.module, incident.line) == (1, bad, "root", marked_line(Root))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("spoil", "phase"), [(silence, "backward"), (negative_label, "forward")])
def test_activation_checkpointing(reentrant, spoil, phase):
    def objective(model, x, y):
        return checkpoint(lambda h: model.root(h.exp() * y), model.body(x), use_reentrant=reentrant).mean()

    incident = diagnose(Toy(objective, root=Root), batches(spoil))
    assert (incident.phase, incident.module, incident.op, incident.line) == (phase, "root", "sqrt", marked_line(Root))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_discarded_branch_inside_a_checkpoint_is_a_forward_fault(reentrant):
    def objective(model, x, y):
        return checkpoint(lambda h: model.root(h.exp() * y)[y > 0], model.body(x), use_reentrant=reentrant).mean()

    incident = diagnose(Toy(objective, root=Root), batches(negative_label))
    assert (incident.phase, incident.module, incident.line) == ("forward", "root", marked_line(Root))


def test_a_custom_backward_is_blamed_at_its_own_line():
    class Magnitude(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return h.abs()

        @staticmethod
        def backward(ctx, gradient):
            (h,) = ctx.saved_tensors
            return gradient * h / h.abs()  # here

    class Layer(nn.Module):
        def forward(self, h):
            return Magnitude.apply(h)

    model = Toy(lambda model, x, y: model.layer(model.body(x) * y).mean(), layer=Layer)
    incident = diagnose(model, batches(silence))
    assert (incident.phase, incident.module, incident.op) == ("backward", "layer", "div")
    assert incident.line == marked_line(Magnitude)


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_is_diagnosed_and_stays_compiled(whole):
    runs, compilations = [], []

    def backend(graph, inputs):
        compilations.append(graph)
        return lambda *args: runs.append(None) or graph(*args)

    torch.compiler.reset()
    model = Toy(through_root, root=Root)
    if whole:
        model = torch.compile(model, backend=backend)
    else:
        model.root.compile(backend=backend, fullgraph=True)
    fit(model, batches(silence), watch := NanWatch())
    assert [(incident.op, incident.line) for incident in watch.incidents] == [("sqrt", marked_line(Root))]
    assert (len(runs), len(compilations)) == (8, 1)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.rand, random.random, "own"])
def test_the_replay_draws_the_same_random_numbers(draw):
    def objective(model, x, y):
        chance = torch.rand((), generator=model.generator).item() if draw == "own" else draw()
        return model.body(x).mean() * torch.tensor(chance - 0.1).log()

    model = Toy(objective, generator=lambda: torch.Generator().manual_seed(3))
    assert diagnose(model, batches(count=60)).op == "log"


def test_the_replay_sees_the_batch_as_it_came():
    class Consuming(Toy):
        def training_step(self, batch, batch_idx):
            y = batch.pop("y").log_()  # here
            return self.loss(batch["x"], y)

    incident = diagnose(Consuming(), [{"x": x, "y": y} for x, y in batches(negative_label)])
    assert (incident.phase, incident.op, incident.line) == ("forward", "log", marked_line(Consuming))


def test_the_replay_sees_the_same_global_step_and_what_the_start_hook_did():
    class Scheduled(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            self.offset = torch.rand(()) * 0 + BAD

        def training_step(self, batch, batch_idx):
            return self.loss(*batch) / (self.global_step - self.offset)

    assert diagnose(Scheduled(), batches()).op == "div"


def test_a_fault_in_a_library_also_shows_the_users_line(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "some_losses.py").write_text("def log_error(h, y):\n    return (h - y.log()).square().mean()\n")
    monkeypatch.syspath_prepend(folder)
    import some_losses

    def objective(model, x, y):
        return some_losses.log_error(model.body(x), y)  # here

    incident = diagnose(Toy(objective), batches(negative_label))
    assert (incident.file, incident.line) == (some_losses.__file__, 2)
    assert incident.caller == f"{__file__}:{marked_line(objective)}"


def test_a_hook_that_makes_the_gradients_nan_is_named():
    class Normalising(Toy):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad /= parameter.grad.norm()  # here

    incident = diagnose(Normalising(lambda model, x, y: (model.body(x) * y).sum()), batches(lambda x, y: y.zero_()))
    assert (incident.phase, incident.op, incident.line) == ("optimizer", "div", marked_line(Normalising))


def test_gradients_that_a_hook_repairs_are_no_incident():
    class Repairing(Toy):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    watched = fit(Repairing(through_root, root=Root), batches(silence), watch := NanWatch())
    assert not watch.incidents
    assert_same(watched, fit(Repairing(through_root, root=Root), batches(silence)))


def normal(model, x, y):
    centre = model.body(y.log())  # here
    return -torch.distributions.Normal(centre, 1.0, validate_args=True).log_prob(x).mean()


def bce(model, x, y):
    centre = model.body(y.log())  # here
    return F.binary_cross_entropy(centre.sigmoid(), x.sigmoid())


def asserting(model, x, y):
    loss = model.body(y.log()).mean()  # here
    assert loss.item() == loss.item()
    return loss


@pytest.mark.parametrize(
    ("objective", "error"), [(normal, ValueError), (bce, RuntimeError), (asserting, AssertionError)]
)
def test_a_step_that_raises_is_explained_and_its_own_exception_goes_on(objective, error, capsys):
    watch = NanDetector()
    with pytest.raises(error) as raised:
        fit(Toy(objective), batches(negative_label), watch)
    (incident,) = watch.incidents
    assert type(raised.value) is error
    assert (incident.step, incident.op, incident.line, incident.outcome) == (
        BAD,
        "log",
        marked_line(objective),
        "raised",
    )
    assert raised.value.__notes__ == [str(incident)]
    assert (str(incident) in capsys.readouterr().err) == (sys.version_info < (3, 11))


def test_an_unrelated_exception_is_not_pinned_on_a_harmless_nan():
    def objective(model, x, y):
        known = ~y.isnan()
        return F.mse_loss(model.body(x[:, : 2 + int(x[2, 1] != 7)])[known], y[known])

    data, watch = batches(put(7.0)), NanWatch()
    data[BAD][1][0, 0] = NAN
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(Toy(objective), data, watch)
    assert not watch.incidents


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: launch failure")])
def test_a_step_that_ran_out_of_memory_or_lost_its_device_is_not_replayed(error):
    calls = []

    def objective(model, x, y):
        calls.append(None)
        raise error

    with pytest.raises(type(error)):
        fit(Toy(objective), batches(), NanWatch())
    assert len(calls) == 1


@pytest.mark.parametrize("error", [KeyError("only the second time"), torch.OutOfMemoryError("only the second time")])
def test_a_replay_that_raises_gives_unknown_and_training_goes_on(error):
    seen = set()

    def objective(model, x, y):
        if x[0, 0].item() in seen:
            raise error
        seen.add(x[0, 0].item())
        return F.mse_loss(model.body(x), y.log())

    finished = fit(Toy(objective), batches(negative_label), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.phase, incident.op, incident.outcome, finished.global_step) == ("unknown", None, "skipped", 8)
    assert f"the replay raised {type(error).__name__} at {__file__}" in incident.cause


def test_a_fault_that_does_not_recur_is_unknown():
    flips = [NAN]
    model = Toy(lambda model, x, y: model.body(x).mean() * (flips.pop() if x[2, 1] == 7 and flips else 1))
    incident = diagnose(model, batches(put(7.0)))
    assert (incident.phase, incident.module, incident.line) == ("unknown", None, None)
    assert "finite when it was replayed" in incident.cause


def test_replay_false_runs_no_step_twice_and_does_not_accuse_the_usual_nans():
    calls = []

    def objective(model, x, y):
        calls.append(None)
        return F.mse_loss(model.body(x.nan_to_num(0)), y.log())

    data = batches(negative_label)
    for x, _ in data:
        x[0, 0] = NAN
    fit(Toy(objective), data, NanWatch(), detector := NanDetector(replay=False), **fp16(2.0**20))
    assert len(calls) == 8
    assert [incident.phase for incident in detector.incidents] == ["unknown"]


class Busy(Toy):
    """Has every side effect that a step can have."""

    def __init__(self):
        super().__init__(norm=lambda: nn.BatchNorm1d(3), teacher=lambda: nn.Linear(3, 10).requires_grad_(False))
        self.seen, self.calls = [], 0
        self.register_buffer("bank", torch.zeros(20_000))

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.teacher.weight.data.lerp_(self.body[0].weight.data, 0.1)
        self.teacher.bias.data = self.teacher.bias.data * 0.9
        self.bank.data[self.calls] += 1
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        loss = F.mse_loss(self.body(F.dropout(self.norm(x), 0.2)), y) * self.seen[-1]
        self.log("train_loss", loss, on_epoch=True)
        return loss


def test_routine_overflows_change_no_bit():
    watched = fit(one := Busy(), batches(count=20), watch := NanWatch(), **fp16(2.0**24))
    assert_same(watched, fit(other := Busy(), batches(count=20), **fp16(2.0**24)))
    assert (one.seen, one.calls, watch.incidents) == (other.seen, other.calls, [])


def test_watching_only_changes_no_bit_even_of_a_run_that_dies():
    watched = fit(Busy(), batches(put(NAN)), detector := NanDetector(on_incident="warn"))
    torch.testing.assert_close(
        state_of(watched), state_of(fit(Busy(), batches(put(NAN)))), rtol=0, atol=0, equal_nan=True
    )
    assert (detector.incidents[0].phase, detector.incidents[0].outcome) == ("input", "reported")


def test_a_fault_behind_the_scaler_is_found_at_scale_1_and_costs_no_scale():
    data = batches(silence, bad=[1, 3, 5, 7, 9], count=11)
    finished = fit(Toy(through_root, root=Root), data, watch := NanWatch(), **fp16(8.0))
    assert [(incident.step, incident.op, incident.count) for incident in watch.incidents] == [(7, "sqrt", 2)]
    assert "had fallen to 1 for nothing, and is 8 again" in str(watch.incidents[0])
    assert finished.precision_plugin.scaler.get_scale() == 8


def test_repeats_are_counted_but_not_all_replayed():
    calls = []

    def objective(model, x, y):
        calls.append(None)
        return F.mse_loss(model.body(x), y.log())

    data = batches(negative_label, bad=range(0, 90, 3), count=90)
    data[80][0][0, 0] = NAN
    for index in range(0, 90, 3):
        data[index] = (*data[index], torch.zeros(1))  # its rows cannot be told, so no search adds replays
    model = Toy(objective)
    model.training_step = lambda batch, *_: model.loss(*batch[:2])
    data[80] = (*data[80], torch.zeros(1))
    fit(model, data, watch := NanWatch())
    assert [(incident.phase, incident.count) for incident in watch.incidents] == [("forward", 30), ("input", 1)]
    assert len(calls) == 90 + 5 + 1
    assert "not replayed" in watch.incidents[0].notes[0]
