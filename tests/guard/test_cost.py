"""What a healthy step costs, in things that can be counted."""

import sys

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, fp16, put
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from records import run, table
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, StepSkipper

READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "equal", "nonzero", "cpu"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


class During(Callback):
    """Counts from the start of batch 12 to the start of batch 13, which are not sampled."""

    def __init__(self, mode):
        self.mode = mode

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 12:
            self.mode.__enter__()
        elif batch_idx == 13:
            self.mode.__exit__(None, None, None)


def deep(blocks, optimizer=None):
    def tower():
        return nn.Sequential(*(each for _ in range(blocks) for each in (nn.Linear(3, 3), nn.BatchNorm1d(3))))

    return Toy(lambda model, x, y: F.mse_loss(model.body(model.tower(x)), y), optimizer, tower=tower)


def added(counter, blocks, options):
    counts = []
    for callbacks in ([], [NanWatch(), StepSkipper(spike_sigma=50)]):
        fit(deep(blocks), batches(count=14), *callbacks, During(mode := counter()), logger=True, **options())
        counts.append(mode.count)
    return counts[1] - counts[0]


@pytest.mark.parametrize("blocks", [1, 30])
@pytest.mark.parametrize("options", [dict, lambda: fp16(2.0) | {"gradient_clip_val": 1.0}])
def test_a_healthy_unsampled_step_reads_from_the_device_at_most_once(blocks, options):
    assert added(Reads, blocks, options) <= 1


def test_the_number_of_operators_that_are_launched_does_not_grow_with_the_model():
    class Launches(Operators):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count -= func.is_view
            return super().__torch_dispatch__(func, types, args, kwargs)

    assert added(Launches, 20, dict) == added(Launches, 40, dict) < 30


@needs_cuda
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("fused", [False, True])
def test_on_cuda_a_step_adds_at_most_one_synchronisation(precision, fused, recwarn):
    class Warn(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("warn" if batch_idx == 22 else "default")

    def synchronisations(*callbacks):
        recwarn.clear()
        model = deep(3, lambda parameters: torch.optim.AdamW(parameters, fused=fused))
        fit(model, batches(count=24), *callbacks, Warn(), accelerator="cuda", devices=1, precision=precision)
        return sum("synchroniz" in str(each.message) for each in recwarn)

    has_its_own = precision == "16-mixed" and not fused
    assert synchronisations(NanWatch()) - synchronisations() <= (0 if has_its_own else 1)


@needs_cuda
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("compiled", [False, True])
def test_on_cuda_a_bad_batch_is_named_and_leaves_no_trace(precision, compiled):
    def run(data, *callbacks):
        model = deep(2, lambda parameters: torch.optim.AdamW(parameters, fused=True))
        model = torch.compile(model) if compiled else model
        return fit(model, data, *callbacks, accelerator="cuda", devices=1, precision=precision)

    assert_same(run(batches(put(NAN)), watch := NanWatch()), run(batches(put(NAN), without_bad=True)))
    assert [(each.phase, each.samples) for each in watch.incidents] == [("input", (2,))]


def test_a_healthy_step_makes_few_python_calls_however_deep_the_model():
    """A fast device waits for Python."""

    def calls_with(blocks):
        calls = []

        def count(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("lightning_nanwatch."):
                calls.append(frame.f_code.co_name)

        counting = LambdaCallback(on_train_batch_start=lambda *args: sys.setprofile(count if args[-1] == 12 else None))
        run(deep(blocks), DataLoader(table(), 6, shuffle=True), NanWatch(), counting, logger=True)
        return len(calls)

    assert 0 < calls_with(2) == calls_with(20) <= 135


def test_a_loss_whose_memory_the_next_batch_reuses_is_still_seen():
    """So a CUDA graph treats its outputs."""
    output = torch.zeros(())

    class IntoTheSameMemory(torch.autograd.Function):
        @staticmethod
        def forward(context, loss):
            return torch.from_numpy(output.copy_(loss).numpy())

        @staticmethod
        def backward(context, gradient):
            return gradient

    class Accumulating(Toy):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for term in (NAN if batch_idx == 4 else 0.0, 0.0):
                self.manual_backward(IntoTheSameMemory.apply(self.loss(*batch).cpu() + term))
            self.optimizers().step()
            self.optimizers().zero_grad()

    fit(Accumulating(), batches(), watch := NanWatch())
    assert [(incident.step, incident.symptom) for incident in watch.incidents] == [(4, "NaN loss")]
