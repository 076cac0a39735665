"""Every snippet in the manual runs, and every link leads somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hugging_face import forget_accelerate, on_digits
from kit import NAN, Toy, batches, fit, loader, put
from lightning.pytorch import Trainer
from loops import records_for

import lightning_nanwatch
from lightning_nanwatch import cli
from lightning_nanwatch.incident import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_LOOPS = [ROOT / "docs" / "loops.md", ROOT / "docs" / "huggingface.md"]
EXPORTED = {name: getattr(lightning_nanwatch, name) for name in lightning_nanwatch.__all__}


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in pages for block in pattern.findall(page.read_text())]


def commands(program):
    lines = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    return [words[1:] for words in lines if words[0] == program]


def snippets(pages):
    found = blocks("python", pages)
    return pytest.mark.parametrize("code", found, ids=range(len(found)))


@snippets([page for page in PAGES if page not in OTHER_LOOPS])
def test_a_python_snippet_trains(code):
    names = EXPORTED | {"Trainer": Trainer, "model": Toy(), "data": loader(batches(put(NAN), bad=[7]))}
    exec(code, names)
    assert names["model"].trainer.state.finished


@snippets(OTHER_LOOPS)
def test_a_snippet_of_another_loop_meets_its_bad_samples(code):
    model, data = torch.nn.Linear(64, 10), torch.utils.data.Subset(records_for("missing values"), range(32, 96))
    names = EXPORTED | {"torch": torch, "F": torch.nn.functional, "loader": torch.utils.data.DataLoader(data, 16)}
    names |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    names |= {"generator": torch.nn.Linear(8, 64), "critic": torch.nn.Linear(64, 1)}
    if "trainer" in code:
        names["trainer"] = on_digits("missing values", max_steps=1)
    try:
        exec(code, names)
    finally:
        forget_accelerate()
    if "trainer" not in code:
        names["watch"].close()
    assert [incident.kind for incident in names["watch"].incidents] == ["bad_data"]


@pytest.mark.parametrize("words", commands("python"), ids=" ".join)
def test_a_cli_command_runs(words, monkeypatch):
    pytest.importorskip("jsonargparse")
    pytest.importorskip("sklearn")
    import cli as example

    monkeypatch.setattr("sys.argv", words[:1])
    arguments = [str(ROOT / word) if word.startswith("configs/") else word for word in words[1:]]
    assert (ROOT / words[0]).samefile(example.__file__)
    assert example.main([*arguments, "--trainer.max_epochs=1"]).trainer.callbacks[0].incidents


def test_the_nanwatch_commands_run():
    digits = pytest.importorskip("digits")
    digits.train("demo", [lightning_nanwatch.NanWatch(), lightning_nanwatch.NanDetector(save="replay")])
    fit(Toy(), batches()).save_checkpoint("last.ckpt")
    safetensors.torch.save_model(Toy().body, "model.safetensors")
    assert [cli.main(words) for words in commands("nanwatch")] == [0, 1, 1, 0, 0]


def test_the_make_targets_exist():
    named = {
        target for page in PAGES for target in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.MULTILINE)
    }
    assert {"demo", "test"} <= named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor


def test_every_kind_and_field_is_documented():
    text = (ROOT / "docs/diagnosis.md").read_text()
    assert [
        name for name in (*KINDS, *lightning_nanwatch.Incident.__dataclass_fields__) if f"`{name}`" not in text
    ] == []


def test_importing_the_package_pulls_in_no_optional_library():
    code = (
        "import sys, lightning.pytorch; before = set(sys.modules); import lightning_nanwatch;"
        "assert not {'PIL', 'matplotlib', 'accelerate', 'transformers', 'trl'} & (sys.modules.keys() - before)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
