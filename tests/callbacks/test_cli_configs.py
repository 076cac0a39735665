import inspect
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.callbacks import LearningRateMonitor

import lightning_nanwatch
from lightning_nanwatch import GradNormLogger, NanDetector, NanWatch

pytest.importorskip("jsonargparse")
pytest.importorskip("sklearn")
CONFIGS = Path(__file__).parents[2] / "configs"
QUICK = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


@pytest.fixture
def run(monkeypatch):
    import cli

    monkeypatch.setattr("sys.argv", ["cli.py"])
    return lambda *arguments: cli.main(["fit", *map(str, arguments)])


def only(finished, kind):
    (callback,) = [each for each in finished.trainer.callbacks if isinstance(each, kind)]
    return callback


@pytest.mark.filterwarnings("ignore:You passed `Trainer")
@pytest.mark.parametrize("config", sorted(CONFIGS.iterdir()), ids=lambda path: path.name)
def test_every_config_runs_on_top_of_a_users_own_and_round_trips(config, run, capsys):
    Path("own.yaml").write_text("trainer:\n  callbacks: [LearningRateMonitor]\nmodel:\n  lr: 1e-4\n")
    arguments = "--config", "own.yaml", "--config", config, *QUICK
    with pytest.raises(SystemExit):
        run(*arguments, "--print_config")
    Path("printed.yaml").write_text(printed := capsys.readouterr().out)
    with pytest.raises(SystemExit):
        run("--config", "printed.yaml", "--print_config")
    assert capsys.readouterr().out == printed
    finished = run(*arguments)
    assert only(finished, LearningRateMonitor)
    assert only(finished, NanDetector if config.stem == "watch_only" else NanWatch).incidents[0].op == "div"


def test_one_flag_adds_it(run):
    assert only(run("--trainer.callbacks+=lightning_nanwatch.NanWatch", *QUICK), NanWatch).incidents


def test_all_arguments_lists_every_argument_at_its_default():
    listed = yaml.safe_load((CONFIGS / "all_arguments.yaml").read_text())["trainer"]["callbacks+"]
    found = {each["class_path"].rpartition(".")[2]: each["init_args"] for each in listed}
    for name in set(lightning_nanwatch.__all__) - {
        "Incident",
        "LoopWatch",
        "NonFiniteError",
        "RunSummary",
        "watch_hf_trainer",
    }:
        parameters = inspect.signature(getattr(lightning_nanwatch, name)).parameters
        assert found[name] == {key: [] if each.default == () else each.default for key, each in parameters.items()}


def config_with(name, arguments):
    text = f"trainer:\n  callbacks:\n    - class_path: lightning_nanwatch.{name}\n      init_args: {{{arguments}}}\n"
    Path("typed.yaml").write_text(text)
    return "--config", "typed.yaml", "--trainer.max_steps=1", *QUICK


@pytest.mark.parametrize(("typed", "value"), [("1e0", 1), ("2", 2), (".inf", float("inf")), ("inf", float("inf"))])
def test_numbers_as_people_type_them(run, typed, value):
    logger = only(run(*config_with("GradNormLogger", f"norm_type: {typed}, include: head")), GradNormLogger)
    assert (logger.norm_type, logger.include) == (value, ("head",))


def test_one_name_needs_no_list(run):
    assert only(run(*config_with("NanWatch", "without: NumericsLogger")), NanWatch).without == ("NumericsLogger",)


def test_a_misspelt_key_names_itself(run, capsys):
    with pytest.raises(SystemExit):
        run(*config_with("StepSkipper", "max_consecutiv: 3"))
    assert "max_consecutiv'" in capsys.readouterr().err.replace('"', "'")
