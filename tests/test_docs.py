"""Every snippet in the manual runs, every link leads somewhere, and the reference agrees with the code."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hugging_face import forget_accelerate, on_digits
from kit import NAN, Toy, batches, fit, loader, put
from loops import records_for

import lightning_nanwatch
from lightning_nanwatch import Incident, LoopWatch, NanDetector, NanWatch, RunSummary, cli
from lightning_nanwatch.incident import KINDS
from lightning_nanwatch.reporting import records_csv

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
REFERENCE = ROOT / "docs/reference"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
WITH_ARGUMENTS = [
    name for name in lightning_nanwatch.__all__ if name not in ("Incident", "NonFiniteError", "RunSummary")
]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(language):
    return [(page, text) for page in PAGES for named, text in FENCE.findall(page.read_text()) if named == language]


def commands():
    return [shlex.split(line, comments=True) for _, text in blocks("sh") for line in text.splitlines()]


def loop_of(code):
    return next((name for name in ("watch_hf_trainer", "LoopWatch") if name in code), "Lightning")


def snippets(loop):
    found = [pytest.param(code, id=name_of(page)) for page, code in blocks("python") if loop_of(code) == loop]
    return pytest.mark.parametrize("code", found)


def section(page, title):
    return re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", (REFERENCE / page).read_text(), re.DOTALL | re.MULTILINE)[1]


@pytest.fixture
def _leave_no_accelerator():
    yield
    forget_accelerate()


def test_no_block_is_of_a_kind_that_these_tests_would_miss():
    assert {named for page in PAGES for named, _ in FENCE.findall(page.read_text())} == {"python", "sh", "text"}
    assert {words[0] for words in commands()} == {"python", "nanwatch", "make", "pip", "git"}


@snippets("Lightning")
def test_a_lightning_snippet_trains_through_a_bad_batch(code):
    exec(code, {"model": (model := Toy()), "data": loader(batches(put(NAN), bad=[7]))})
    assert model.trainer.state.finished
    (watch,) = [callback for callback in model.trainer.callbacks if isinstance(callback, NanWatch)]
    assert [incident.kind for incident in watch.incidents] == ["bad_data"]


@snippets("watch_hf_trainer")
@pytest.mark.usefixtures("_leave_no_accelerator")
def test_a_hugging_face_snippet_trains_through_a_bad_sample(code):
    exec(code, names := {"trainer": on_digits("missing values", max_steps=1)})
    assert [incident.kind for incident in names["watch"].incidents] == ["bad_data"]


@snippets("LoopWatch")
@pytest.mark.usefixtures("_leave_no_accelerator")
def test_a_snippet_of_a_plain_loop_meets_its_bad_samples(code):
    model, data = torch.nn.Linear(64, 10), torch.utils.data.Subset(records_for("missing values"), range(32, 96))
    names = {"torch": torch, "F": torch.nn.functional, "loader": torch.utils.data.DataLoader(data, 16)}
    names |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    names |= {"generator": torch.nn.Linear(8, 64), "critic": torch.nn.Linear(64, 1)}
    exec(code, names)
    names["watch"].close()
    assert [incident.kind for incident in names["watch"].incidents] == ["bad_data"]


@pytest.mark.parametrize("words", [words[1:] for words in commands() if words[0] == "python"], ids=" ".join)
def test_a_cli_command_runs(words, monkeypatch):
    pytest.importorskip("jsonargparse")
    pytest.importorskip("sklearn")
    import cli as example

    monkeypatch.setattr("sys.argv", words[:1])
    arguments = [str(ROOT / word) if word.startswith("configs/") else word for word in words[1:]]
    assert (ROOT / words[0]).samefile(example.__file__)
    assert example.main([*arguments, "--trainer.max_steps=10"]).trainer.callbacks[0].incidents


def test_the_nanwatch_commands_run():
    digits = pytest.importorskip("digits")
    digits.train("demo", [NanWatch(), NanDetector(save="replay")], max_steps=45)
    fit(Toy(), batches()).save_checkpoint("last.ckpt")
    safetensors.torch.save_model(Toy().body, "model.safetensors")
    for arguments in {tuple(words[1:]) for words in commands() if words[0] == "nanwatch"}:
        assert cli.main(arguments) == (1 if arguments[0] == "replay" else 0), arguments


def test_the_make_targets_exist():
    pattern = re.compile(r"(?:^|`)make ([a-z-]+)", re.MULTILINE)
    named = {target for page in PAGES for target in pattern.findall(page.read_text())}
    assert {"demo", "test"} <= named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_paths_lead_somewhere(page):
    text = FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
    paths = re.findall(r"`((?:benchmarks|configs|docs|examples|tests)/[\w./]*)", text)
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [name_of(page) for page in PAGES if f"({name_of(page)}" not in readme] == ["README.md"]


@pytest.mark.parametrize("name", WITH_ARGUMENTS)
def test_the_reference_and_the_docstring_have_every_argument(name):
    public = getattr(lightning_nanwatch, name)
    if public is LoopWatch or inspect.isfunction(public):
        text = section("loops.md", name if public is LoopWatch else "Hugging Face's Trainer")
    else:
        text = section("callbacks.md", name)
    if name == "NumericsLogger":
        text += re.sub(r".*`norm_type`.*", "", section("callbacks.md", "GradNormLogger"))
    rows = re.findall(r"^\| `(\w+)` \| (?:`([^`|]*)` )?\| ", text, re.MULTILINE)
    documented = {argument: eval(default) if default else inspect.Parameter.empty for argument, default in rows}
    assert documented == {key: value.default for key, value in inspect.signature(public).parameters.items()}
    assert not [argument for argument in documented if f"    {argument}: " not in public.__doc__]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("diagnosis.md", [*KINDS, *(field.name for field in dataclasses.fields(Incident))]),
        ("summary.md", [field.name for field in dataclasses.fields(RunSummary)]),
        ("files.md", records_csv.HEADER),
        ("../guide/summary.md", Incident(step=0).sections()),
    ],
    ids=["incident", "summary", "records.csv", "report"],
)
def test_every_kind_and_field_is_documented(page, names):
    text = (REFERENCE / page).read_text()
    assert not [name for name in names if f"`{name}`" not in text]
