"""What an accelerator does otherwise than a CPU, and what only its users run."""

import hardware
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, diagnose, fit, fp16, is_finite, marked_line, put
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanwatch import NanWatch, Rollback
from lightning_nanwatch.replay.device_asserts import HostSideAsserts

pytestmark = hardware.needs_a_device


def test_a_bad_batch_is_named_and_leaves_no_trace():
    def run(data, *callbacks):
        model = Toy(lambda model, x, y: F.mse_loss(model.norm(F.dropout(model.body(x))), y))
        model.norm = nn.BatchNorm1d(3)
        return fit(model, data, *callbacks, logger=True, log_every_n_steps=2)

    assert_same(run(batches(put(NAN)), watch := NanWatch()), run(batches(put(NAN), without_bad=True)))
    assert [(each.phase, each.samples) for each in watch.incidents] == [("input", (2,))]


def test_an_overflow_is_measured_in_a_wider_dtype_than_the_device_may_have():
    incident = diagnose(Toy(lambda model, x, y: (model.body(x) + y).exp().mean()), batches(put(100.0, into="y")))
    assert (incident.op, incident.kind) == ("exp", "overflow") and "e43" in incident.cause


def test_batches_that_wait_on_the_host_are_replayed_on_the_device():
    class Padded(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(batch[0] * batch[2].mean(), batch[1])

    data = [(x, y, torch.ones(2**18)) for x, y in batches(put(NAN), bad=[6])]
    incident = diagnose(Padded(), data, accumulate_grad_batches=4)
    assert (incident.tensor, incident.batch_idx, incident.samples) == ("batch[0]", 6, (2,))


@pytest.mark.as_cuda_only
def test_a_trial_in_another_dtype_trips_no_assert():
    def objective(model, x, y):
        output = model.body(x)
        index = (output.new_ones(6) * 1001).long() - 1  # 1,000 in float16, and 999 in bfloat16
        return output.mean() + model.table(index - 1000).mean() + (y + output * 0).log().mean()

    if hardware.IS_SIMULATED:
        hardware.simulator.card.asserts_are_fatal = True
    model = Toy(objective, table=lambda: nn.Embedding(1, 2))
    assert fit(model, batches(put(-1.0, into="y")), watch := NanWatch(), **fp16(2.0)).global_step == 8
    assert watch.incidents[0].op == "log" and any("out of range" in note for note in watch.incidents[0].notes)


ASSERTING = {
    "index": lambda x, at: x[:, at],
    "index after a mask": lambda x, at: x[None][x[:1, 0] < 9, :, at],
    "index_put": lambda x, at: x.index_put([at], x[0]),
    "index_select": lambda x, at: x.index_select(1, at),
    "gather": lambda x, at: x.gather(0, at[None]),
    "scatter_add": lambda x, at: x.scatter_add(0, at[None], x),
    "embedding": lambda x, at: F.embedding(at, x),
    "cross_entropy": lambda x, at: F.cross_entropy(x[:1], at),
    "binary_cross_entropy": lambda x, at: F.binary_cross_entropy(x * at / 2, x),
    "bernoulli": lambda x, at: torch.bernoulli(x * at / 2),
    "multinomial": lambda x, at: torch.multinomial(x * (3 - at), 1),
}


@pytest.mark.as_cuda_only
@pytest.mark.parametrize("name", ASSERTING)
def test_what_would_be_an_assert_is_an_exception_in_a_replay(name):
    if hardware.IS_SIMULATED:
        hardware.simulator.card.asserts_are_fatal = True
    ones = torch.ones(3, 3, device=hardware.TYPE)
    last, beyond = torch.tensor([[2], [3]], device=hardware.TYPE)
    with HostSideAsserts():
        with pytest.raises((IndexError, RuntimeError), match="out of range|probabilit"):
            ASSERTING[name](ones, beyond)
        assert ASSERTING[name](ones, last).isfinite().all()


@hardware.needs_the_simulator
@pytest.mark.as_cuda_only
def test_an_assert_of_the_users_own_gets_a_note():
    hardware.simulator.card.asserts_are_fatal = True
    model = Toy(lambda model, x, y: F.binary_cross_entropy(model.body(x).sigmoid(), y / 2))
    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        fit(model, batches(put(255.0, into="y")), NanWatch())
    error = raised.value
    while not hasattr(error, "__notes__"):
        error = error.__context__
    (note,) = error.__notes__
    assert all(text in note for text in (f"step {BAD}", "batch[0] (float32, [6, 3])", "CUDA_LAUNCH_BLOCKING"))


@hardware.needs_the_simulator
@pytest.mark.as_cuda_only
def test_a_model_on_two_devices_has_both_generators_put_back():
    first, second = (torch.device(hardware.TYPE, index) for index in (0, 1))

    def objective(model, x, y):
        hidden = F.dropout(model.body[:2](x)).to(second)
        return F.mse_loss(model.body[2](F.dropout(hidden)).to(first), y)

    def run(data, *callbacks):
        split = LambdaCallback(on_fit_start=lambda trainer, module: module.body[2].to(second))
        with torch.autograd.set_multithreading_enabled(False):  # the backend has one thread for both
            return fit(Toy(objective), data, split, *callbacks, logger=True, log_every_n_steps=2).lightning_module

    watched, bare = run(batches(put(NAN)), NanWatch()), run(batches(put(NAN), without_bad=True))
    torch.testing.assert_close(watched.state_dict(), bare.state_dict(), rtol=0, atol=0)


def launch_log(x):
    """A kernel that no dispatch mode sees: Triton's on a GPU."""
    result = torch.empty_like(x)  # here
    if hardware.CHOICE == "cuda":
        pytest.importorskip("triton_log").log[(1,)](x, result, x.numel(), BLOCK=32)
    elif hardware.IS_SIMULATED:
        with hardware.simulator.unseen():
            torch.log(hardware.simulator.alias_on_host(x), out=hardware.simulator.alias_on_host(result))
    else:
        pytest.skip("there is no way to launch a kernel here")
    return result


class FusedLog(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return launch_log(x)

    @staticmethod
    def backward(context, gradient):
        return gradient


def fused(model, x, y):
    return FusedLog.apply(model.body(x).sigmoid() * y).mean()


@pytest.mark.as_cuda_only
def test_blame_passes_through_a_custom_kernel():
    incident = diagnose(Toy(fused), batches(put(NAN)))
    assert (incident.phase, incident.tensor, incident.samples) == ("input", "batch[0]", (2,))


@pytest.mark.as_cuda_only
def test_a_custom_kernel_with_finite_inputs_is_itself_named():
    incident = diagnose(Toy(fused), batches(put(-1.0, into="y")))
    assert (incident.phase, incident.kind, incident.line) == ("forward", "outside_torch", marked_line(launch_log))


@hardware.needs_cuda
def test_blame_passes_through_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def objective(model, x, y):
        tokens = model.body(x).repeat(1, 16 * 16).view(6, 1, 48, 16)
        return flex_attention(tokens, tokens, tokens).square().mean()

    fit(model := Toy(objective), batches(put(NAN)), watch := NanWatch())
    assert [(each.phase, each.samples) for each in watch.incidents] == [("input", (2,))] and is_finite(model)


@hardware.needs_cuda
def test_a_replay_leaves_the_dropout_of_a_cudnn_rnn_as_it_was():
    def overflow(trainer, module, batch, batch_idx):
        if batch_idx == BAD:
            trainer.precision_plugin.scaler.update(2.0**40)
        elif batch_idx == BAD + 1:
            trainer.precision_plugin.scaler.update(2.0)

    def run(*callbacks):
        model = Toy(lambda model, x, y: F.mse_loss(model.rnn(model.body(x))[0].float(), y))
        model.rnn = nn.LSTM(3, 3, num_layers=2, dropout=0.5)
        return fit(model, batches(), LambdaCallback(on_train_batch_start=overflow), *callbacks, **fp16(2.0))

    assert_same(run(NanWatch()), run())


@hardware.needs_cuda
def test_a_snapshot_on_a_side_stream_holds_the_weights_from_before_the_update():
    def note_and_spoil(trainer, module, batch, batch_idx):
        seen[batch_idx] = module.large.detach().clone()
        if batch_idx == 7:
            module.body[0].weight.data.fill_(NAN)

    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + model.large.square().mean()

    seen, model = {}, Toy(objective, large=lambda: nn.Parameter(torch.randn(2**26)))
    fit(model, batches(count=9), LambdaCallback(on_train_batch_start=note_and_spoil), Rollback(every_n_steps=3))
    assert torch.equal(seen[8], seen[6])


@hardware.needs_cuda
@pytest.mark.parametrize("bad", [(), (0,), (1,), (5,)])
def test_outputs_of_a_cuda_graph_may_be_kept_in_the_module(bad):
    def objective(model, x, y):
        model.last = model.graph(x, y)
        return model.last[0]

    def run(data, *callbacks):
        torch.compiler.reset()
        model = Toy(objective)
        graph = torch.compile(lambda x, y: (F.mse_loss(model.body(x), y), x * 2), mode="reduce-overhead")
        vars(model)["graph"] = graph
        return fit(model, data, *callbacks)

    assert_same(run(batches(put(NAN), bad=bad), watch := NanWatch()), run(batches(put(NAN), bad=bad, without_bad=True)))
    assert [incident.phase for incident in watch.incidents] == ["input"] * len(bad)
