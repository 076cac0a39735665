"""Remake docs/tensorboard.png: train the drifting example, start TensorBoard on it, and photograph it in Chromium.

Needs chromium on PATH. With a folder as its argument, it also leaves a picture of every other panel there.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from tensorboard import program

from lightning_nanwatch import NanWatch

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "examples"))
PANELS = ["custom_scalars", "images", "text", "histograms", "scalars"]


def open_panel(page, url, panel):
    page.goto(f"{url}?smoothing=0#{panel}&_smoothingWeight=0")
    page.wait_for_timeout(3000)
    for heading in page.locator("tf-category-paginated-view button.heading:not([open-button])").all():
        if heading.is_visible() and panel != "scalars":
            heading.click()
    page.wait_for_timeout(3000)


def main():
    import digits
    import drift

    chromium = shutil.which("chromium") or sys.exit("This needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as logs, sync_playwright() as playwright:
        drift.train([NanWatch()], folder=logs, enable_progress_bar=False)
        if sys.argv[1:]:
            digits.train("digits", [NanWatch()], folder=logs, enable_progress_bar=False)
        board = program.TensorBoard()
        board.configure(logdir=logs, host="127.0.0.1", port=0, load_fast="false")
        url = board.launch()
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 1860, "height": 1620})
        for panel in PANELS if sys.argv[1:] else PANELS[:1]:
            open_panel(page, url, panel)
            page.screenshot(path=Path(sys.argv[1], f"{panel}.png") if sys.argv[1:] else DOCS / "tensorboard.png")
        browser.close()


if __name__ == "__main__":
    main()
