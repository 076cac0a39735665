"""Remake the pictures in docs/: train, and photograph TensorBoard and report.html in Chromium.

Needs chromium on PATH. With --all FOLDER, that folder gets every panel, and the report of a rescued, a suspect and a
failed run at a laptop's and a phone's width.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from PIL import Image
from playwright.sync_api import sync_playwright
from tensorboard import program
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "examples"))
PANELS = ["custom_scalars", "images", "text", "histograms", "scalars"]
WIDTHS = {"laptop": 1280, "phone": 390}


def open_panel(page, url, panel):
    page.goto(f"{url}?smoothing=0#{panel}&_smoothingWeight=0")
    page.wait_for_timeout(3000)
    for heading in page.locator("tf-category-paginated-view button.heading:not([open-button])").all():
        if heading.is_visible() and panel != "scalars":
            heading.click()
    page.wait_for_timeout(3000)


def photograph_tensorboard(browser, folder):
    with tempfile.TemporaryDirectory() as logs:
        photograph_panels(browser, logs, folder)


def photograph_panels(browser, logs, folder):
    import digits
    import drift

    drift.train([NanWatch()], folder=logs, enable_progress_bar=False)
    if folder:
        digits.train("digits", [NanWatch()], folder=logs, enable_progress_bar=False)
    board = program.TensorBoard()
    board.configure(logdir=logs, host="127.0.0.1", port=0, load_fast="false")
    url = board.launch()
    page = browser.new_page(viewport={"width": 1860, "height": 1620})
    for panel in PANELS if folder else PANELS[:1]:
        open_panel(page, url, panel)
        page.screenshot(path=folder / f"{panel}.png" if folder else DOCS / "tensorboard.png")


def train_to(status):
    """A warm-up goes too high, and a root meets 0. Without a rollback that fails. The suspect run loses its sevens."""
    import digits

    class WarmsUp(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

        def training_step(self, batch, batch_idx):
            scores = self.net(batch[0] / 16)
            loss = (scores - F.one_hot(batch[1], 10)).square().sum(1).mean()
            distances = torch.sqrt((scores[:, None] - scores).square().sum(2)) if self.current_epoch else loss
            return loss + 1e-3 * distances.mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1 if status == "suspect" else 2, momentum=0.9)
            warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 300))
            return [optimizer], [{"scheduler": warm_up, "interval": "step"}]

    torch.manual_seed(0)
    data = digits.DigitsData(blank=False)
    if status == "suspect":
        data.images[data.labels == 7, 3] = torch.nan
    folder = f"runs/screenshot/{status}"  # the page shows this path
    shutil.rmtree(folder, ignore_errors=True)
    watch = NanWatch(without=["Rollback"] if status == "failed" else [])
    callbacks = [watch, NanDetector(on_incident="stop", dirpath=folder)]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=callbacks, accelerator="cpu", max_epochs=8, logger=False, **quiet)
    trainer.fit(WarmsUp(), data.train_dataloader())
    assert watch.summary.status == status, watch.summary
    return Path(folder, "report.html").resolve().as_uri()


def photograph_report(browser, folder):
    for status in ("rescued", "suspect", "failed") if folder else ("rescued",):
        url = train_to(status)
        for name, width in WIDTHS.items() if folder else [("report", 900)]:
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.goto(url)
            if folder:
                page.screenshot(path=folder / f"{status}-{name}.png", full_page=True)
            else:
                box, path = page.locator("section").bounding_box(), DOCS / "report.png"
                top = {"x": 0, "y": 0, "width": width, "height": box["y"] + box["height"] + 10}
                page.screenshot(path=path, clip=top, full_page=True)
                Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)


def main():
    pictures = {"tensorboard": photograph_tensorboard, "report": photograph_report}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=pictures)
    parser.add_argument("--all", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("This needs chromium on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        for name in [options.only] if options.only else pictures:
            pictures[name](browser, options.all)
        browser.close()


if __name__ == "__main__":
    main()
