"""A small transformer on Python's own reference manual, with a warm-up to a rate at which it diverges.

python benchmarks/divergence.py sgd|adamw [steps]
"""

import functools
import sys
import tempfile
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import workloads
from torch import nn
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, Rollback

LENGTH, WIDTH, BATCH, WARM_UP = 32, 64, 16, 150
OPTIMIZERS = {
    "sgd": (functools.partial(torch.optim.SGD, momentum=0.9), 10.0, (0.03, 0.1, 0.3)),
    "adamw": (torch.optim.AdamW, 1.0, (1e-3, 3e-3, 1e-2)),
}
"""Each with the peak rate that is too high, and those of a sweep by hand."""


class Writer(pl.LightningModule):
    def __init__(self, optimizer, rate):
        super().__init__()
        self.make_optimizer = functools.partial(optimizer, lr=rate)
        self.letters, self.places = nn.Embedding(128, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.blocks, self.head = nn.TransformerEncoder(block, 2, enable_nested_tensor=False), nn.Linear(WIDTH, 128)

    def training_step(self, batch, batch_idx):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, batch.device)
        scores = self.head(self.blocks(self.letters(batch[:, :-1]) + self.places, mask))
        return F.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARM_UP))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@functools.cache
def passages():
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "ignore")
    cut = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH + 1)
    cut = cut[torch.randperm(len(cut), generator=torch.Generator().manual_seed(0))]
    return cut[512:], cut[:512]


def held_out_loss(optimizer, rate, steps, callbacks=(), **options):
    torch.manual_seed(0)
    model, (training, held_out) = Writer(optimizer, rate), passages()
    with tempfile.TemporaryDirectory() as folder:
        trainer = workloads.trainer(list(callbacks), folder, max_epochs=-1, max_steps=steps, logger=False, **options)
        trainer.fit(model, DataLoader(training, BATCH, shuffle=True))
    with torch.no_grad():
        return model.cpu().training_step(held_out, 0).item()


def main(name, steps=1500):
    optimizer, too_high, sweep = OPTIMIZERS[name]
    run = functools.partial(held_out_loss, optimizer, steps=int(steps))
    rescuers = {"NanWatch()": []}
    rescuers |= {f"with on_divergence={mode!r}": [Rollback(on_divergence=mode)] for mode in ("warn", "rollback")}
    for label, others in rescuers.items():
        loss = run(too_high, callbacks=[watch := NanWatch(), *others])
        print(f"{label}: {loss:.3f}", *(each.action for each in watch.incidents), flush=True)
    print(f"bare: {run(too_high):.3f}", flush=True)
    print(f"clipped to 1: {run(too_high, gradient_clip_val=1.0):.3f}", flush=True)
    for rate in sweep:
        print(f"by hand, {rate:g}: {run(rate):.3f}", flush=True)


if __name__ == "__main__":
    workloads.settle()
    main(*sys.argv[1:])
