"""The digits with blank scans, in a loop without Lightning. The three marked lines are all that NanWatch needs."""

import torch
import torch.nn.functional as F
from digits import Digits, DigitsData

from lightning_nanwatch import LoopWatch  # 1


def main(epochs=12):
    torch.manual_seed(0)
    model, data = Digits(), DigitsData()
    loader, optimizer = data.train_dataloader(), torch.optim.AdamW(model.parameters(), lr=2e-3)
    watch = LoopWatch(model, optimizer, dataloader=loader)  # 2
    for _ in range(epochs):
        for batch in loader:
            watch.step(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), batch)  # 3
    images, labels = data.val_dataloader().dataset.tensors
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    print(f"held-out accuracy {accuracy:.1%}")
    return accuracy, watch.incidents


if __name__ == "__main__":
    main()
