"""Weights and optimizer state of bitsandbytes and torchao, which hold codes and scales in place of numbers."""

import copy

import hardware
import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, fit, put
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanwatch import NanWatch, Rollback

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.__version__ < "2.11", reason="the present torchao needs a newer torch"),
]
WIDTH = 128


def around(layer, optimizer=None, dtype=torch.float32):
    """A trainable model with ``layer()`` in its middle."""

    def objective(model, x, y):
        hidden = model.layer(model.up(x).repeat(8, 1).to(dtype)).float()
        return F.mse_loss(model.down(hidden[:6]), y) + model.gate.sqrt()

    parts = {"up": lambda: nn.Linear(3, WIDTH), "layer": layer, "down": lambda: nn.Linear(WIDTH, 3)}
    model = Toy(objective, optimizer, gate=lambda: nn.Parameter(torch.ones(())), **parts)
    del model.body
    return model


def dense():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def four_bit(storage=torch.uint8):
    def layer():
        made = pytest.importorskip("bitsandbytes").nn.Linear4bit(
            WIDTH, WIDTH, bias=False, quant_type="nf4", quant_storage=storage, compute_dtype=torch.float32
        )
        return made.to(hardware.TYPE)

    return around(layer)


def bitsandbytes_optimizer(name):
    return around(dense, lambda weights: getattr(pytest.importorskip("bitsandbytes").optim, name)(weights, 1e-2))


def int8_base():
    quantization = pytest.importorskip("torchao.quantization")

    def layer():
        made = nn.Sequential(dense()).requires_grad_(False)
        quantization.quantize_(made, quantization.Int8WeightOnlyConfig())
        return made

    return around(layer)


def torchao_optimizer():
    return around(dense, lambda weights: pytest.importorskip("torchao.optim").AdamW8bit(weights, 1e-2))


def float8_training():
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig(emulate=hardware.CHOICE != "cuda")
    return around(lambda: float8.convert_to_float8_training(nn.Sequential(dense()), config=config))


SET_UPS = {
    "4-bit": four_bit,
    "4-bit in bfloat16": lambda: four_bit(torch.bfloat16),
    "AdamW8bit of bitsandbytes": lambda: bitsandbytes_optimizer("AdamW8bit"),
    "paged AdamW": lambda: bitsandbytes_optimizer("PagedAdamW8bit"),
    "int8": int8_base,
    "AdamW8bit of torchao": torchao_optimizer,
    "float8": float8_training,
}


@pytest.fixture(params=SET_UPS)
def make(request):
    with torch.compiler.set_stance("force_eager"):  # torchao's optimizers would each compile for a minute
        yield SET_UPS[request.param]


def trainable(module):
    return {name: each.detach().cpu().clone() for name, each in module.named_parameters() if each.requires_grad}


def test_a_bad_batch_is_named_and_leaves_no_trace(make):
    fit(watched := make(), batches(put(NAN)), watch := NanWatch(), logger=True, log_every_n_steps=2)
    fit(bare := make(), batches(put(NAN), without_bad=True))
    torch.testing.assert_close(trainable(watched), trainable(bare), rtol=0, atol=0)
    assert [(each.tensor, each.samples, each.outcome) for each in watch.incidents] == [("batch[0]", (2,), "skipped")]


def test_a_rollback_brings_back_the_weights_and_the_optimizers_state(make):
    def spoil(trainer, module, batch, batch_idx):
        if batch_idx == 5:
            module.gate.data.fill_(NAN)

    data = batches()
    callbacks = NanWatch(), Rollback(every_n_steps=3), LambdaCallback(on_train_batch_start=spoil)
    fit(watched := make(), copy.deepcopy(data), *callbacks)
    fit(bare := make(), data[:3] + data[6:])
    torch.testing.assert_close(trainable(watched), trainable(bare), rtol=0, atol=0)
