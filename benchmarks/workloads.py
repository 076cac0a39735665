"""Models and one batch for each."""

import logging
import warnings

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Classifier(pl.LightningModule):
    """A weight of 0 in the batch makes the loss NaN."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs):
        output = self.net(inputs)
        return getattr(output, "logits", output)

    def training_step(self, batch, batch_idx):
        inputs, labels, weight = batch
        return F.cross_entropy(self(inputs).flatten(0, -2), labels.flatten()) * weight / weight

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def transformer():
    block = nn.TransformerEncoderLayer(192, 4, 4 * 192, dropout=0, batch_first=True, norm_first=True)
    layers = nn.Embedding(256, 192), nn.TransformerEncoder(block, 6, enable_nested_tensor=False), nn.Linear(192, 256)
    return nn.Sequential(*layers), *torch.randint(256, (2, 8, 64))


def convnet():
    def block():
        return nn.Conv2d(48, 48, 3, padding=1, bias=False), nn.BatchNorm2d(48), nn.ReLU()

    body = [layer for _ in range(12) for layer in block()]
    net = nn.Sequential(nn.Conv2d(3, 48, 3, padding=1), *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))
    return net, torch.randn(32, 3, 16, 16), torch.randint(10, (32,))


def small():
    """A tabular model, whose step is so short that any fixed cost shows."""
    hidden = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, 10)), torch.randn(128, 64), torch.randint(10, (128,))


def gpt():
    """For a GPU: 12 layers of width 768, and 8,192 tokens a batch."""
    block = nn.TransformerEncoderLayer(768, 12, 4 * 768, dropout=0, batch_first=True, norm_first=True)
    layers = nn.Embedding(8192, 768), nn.TransformerEncoder(block, 12, enable_nested_tensor=False), nn.Linear(768, 8192)
    return nn.Sequential(*layers), *torch.randint(8192, (2, 16, 512))


def tiny(modules):
    """Python and kernel launches are the whole cost, as on a fast GPU."""
    kinds = [lambda: nn.Linear(32, 32), lambda: nn.LayerNorm(32), nn.GELU]
    return (
        nn.Sequential(*(kinds[index % 3]() for index in range(modules))),
        torch.randn(16, 32),
        torch.randint(32, (16,)),
    )


def distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), *torch.randint(50_000, (2, 2, 64))


WORKLOADS = {
    "transformer": transformer,
    "convnet": convnet,
    "small": small,
    "gpt": gpt,
    "tiny300": lambda: tiny(300),
    "tiny3000": lambda: tiny(3000),
    "distilgpt2": distilgpt2,
}


def make(name):
    """The module, and a function from ``bad`` to a batch."""
    torch.manual_seed(0)
    net, inputs, labels = WORKLOADS[name]()
    return Classifier(net), lambda bad=False: (inputs, labels, torch.tensor(float(not bad)))


def fails(step):
    """Every tenth step, but none of those that are logged: a dropped step would spare their cost."""
    return step % 10 == 7


def trainer(callbacks, folder, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": DEVICE, "devices": 1, "max_epochs": 1} | quiet
    return pl.Trainer(callbacks=callbacks, default_root_dir=folder, **defaults | options)


def settle():
    """One thread and no chatter."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_nanwatch"):
        logging.getLogger(name).setLevel(logging.ERROR)
