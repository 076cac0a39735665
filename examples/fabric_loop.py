"""The digits with blank scans under Lightning Fabric. For two processes: python examples/fabric_loop.py 2"""

import sys

import torch
import torch.nn.functional as F
from digits import Digits, DigitsData
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger

from lightning_nanwatch import LoopWatch


def main(devices=1, epochs=12):
    fabric = Fabric(accelerator="cpu", devices=devices, loggers=TensorBoardLogger("runs", "fabric"))
    fabric.launch()
    torch.manual_seed(0)
    model, data = Digits(), DigitsData()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=2e-3))
    loader = fabric.setup_dataloaders(data.train_dataloader())

    def loss_of(batch):
        images, labels = batch
        return F.cross_entropy(model(images), labels)

    with LoopWatch(model, optimizer, fabric=fabric, dataloader=loader, clip_norm=1.0) as watch:
        for _ in range(epochs):
            for batch in loader:
                watch.step(loss_of, batch)
    images, labels = data.val_dataloader().dataset.tensors
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    fabric.print(f"held-out accuracy {accuracy:.1%}")
    return accuracy, watch.incidents


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
