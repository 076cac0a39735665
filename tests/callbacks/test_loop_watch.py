import contextlib
import io
from pathlib import Path

import pytest
import torch
from kit import events, is_finite, scalars, texts
from lightning.fabric import Fabric
from loops import BAD, Net, by_hand, half, loader_for, optimizer_for, with_a_trainer, with_fabric
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lightning_nanwatch import LoopWatch, NanDetector, NanWatch, NonFiniteError, SampleFilter
from lightning_nanwatch.reporting.incident_files import incident_folders

TROUBLES = {
    "missing values": ("bad_data", "filtered"),
    "blank records": ("division_by_zero", "filtered"),
    "raising": ("bad_data", "filtered"),
    "formula": ("singular_derivative", "repaired"),
    "divergence": ("divergence", "rolled_back"),
    "outlier": ("outlier", "filtered"),
    "overflow": ("overflow", "fallback"),
}


def assert_equal(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def findings(incidents):
    names = "kind", "phase", "op", "line", "step", "onset", "records", "count", "outcome", "patch"
    return [{name: getattr(each, name) for name in names} for each in incidents]


@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_trouble_ends_as_it_does_under_a_trainer(trouble):
    expected_model, expected = with_a_trainer(trouble)
    assert [(each.kind, each.outcome) for each in expected] == [TROUBLES[trouble]]
    for train in (by_hand, with_fabric):
        model, incidents = train(trouble)
        assert findings(incidents) == findings(expected)
        assert is_finite(model)
        if trouble != "overflow" or train is by_hand:  # Fabric casts the inputs itself
            assert_equal(model, expected_model)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_healthy_loop_is_bit_identical_and_silent(dtype, accumulate, caplog):
    def parts():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, enabled=dtype == torch.float16)
        return (model := Net(None)), *optimizer_for(None, model), scaler

    bare, optimizer, scheduler, scaler = parts()
    for at, batch in enumerate(loader_for(None), 1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = bare(*batch)
        scaler.scale(loss / accumulate).backward()
        if at % accumulate == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(bare.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
    drawn = torch.rand(())
    model, optimizer, scheduler, scaler = parts()
    options = {"autocast": dtype, "scaler": scaler, "clip_norm": 0.5, "accumulate": accumulate, "scheduler": scheduler}
    loader, writer = loader_for(None), SummaryWriter("run")
    with LoopWatch(model, optimizer, dataloader=loader, logger=writer, log_every_n_steps=2, **options) as watch:
        losses = [watch.step(lambda batch: model(*batch), batch) for batch in loader]
    assert_equal(model, bare)
    assert (losses[-1], torch.rand(())) == (loss, drawn) and not caplog.text
    assert "_get_iterator" not in vars(loader)


@pytest.mark.parametrize("plugins", [list, lambda: [half()]])
def test_a_healthy_fabric_loop_is_bit_identical(plugins):
    fabric = Fabric(accelerator="cpu", plugins=plugins())
    optimizer, scheduler = optimizer_for(None, bare := Net(None))
    model, optimizer = fabric.setup(bare, optimizer)
    for batch in fabric.setup_dataloaders(loader_for(None)):
        optimizer.zero_grad()
        fabric.backward(model(*batch))
        optimizer.step()
        scheduler.step()
    assert_equal(with_fabric(None, 1, plugins())[0], bare)


def test_under_accumulation_the_records_are_named_and_left_out():
    model, (incident,) = by_hand("blank records", accumulate=4)
    assert (list(incident.records), incident.outcome) == (BAD, "filtered") and is_finite(model)


def test_it_has_the_panels_the_files_and_the_verdict():
    with SummaryWriter("run") as writer:
        by_hand("missing values", logger=writer, log_every_n_steps=5)
    assert scalars("run", "nanwatch/filtered_records")[39] > len(BAD)
    assert {"nanwatch/grad_norm", "nanwatch.activation_max/layers.0"} <= set(events("run").Tags()["scalars"])
    assert "nanwatch/headroom_map" in events("run").Tags()["images"]
    assert "updates were lost" in texts("run", "nanwatch/summary")[0]
    assert len(incident_folders("run/nanwatch")) == 1 and Path("run/nanwatch/records.csv").exists()


@pytest.mark.parametrize("trouble", ["blank records", "formula", "divergence", "overflow"])
def test_a_resumed_loop_goes_on_as_if_it_had_never_stopped(trouble):
    def begin():
        optimizer, scheduler = optimizer_for(trouble, model := Net(trouble))
        scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
        options = {"autocast": torch.float16, "scaler": scaler} if trouble == "overflow" else {}
        loader = loader_for(trouble)
        watch = LoopWatch(model, optimizer, scheduler=scheduler, dataloader=loader, **options)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "watch": watch}, loader

    def epoch(parts, loader):
        torch.manual_seed(1)
        for batch in loader:
            parts["watch"].step(lambda batch: parts["model"](*batch), batch)

    epoch(*(whole := begin()))
    epoch(*whole)
    torch.save({name: each.state_dict() for name, each in whole[0].items()}, file := io.BytesIO())
    resumed = begin()
    for name, state in torch.load(io.BytesIO(file.getvalue()), weights_only=True).items():
        resumed[0][name].load_state_dict(state)
    for each in (whole, resumed):
        epoch(*each)
    assert_equal(resumed[0]["model"], whole[0]["model"])
    # A bad sample has to fail again after a resume, so it is counted again.
    ignored = {"count": None} if trouble == "blank records" else {}
    after, expected = ([found | ignored for found in findings(run[0]["watch"].incidents)] for run in (resumed, whole))
    assert after == expected


def test_when_it_gives_up_it_saves_the_last_good_state():
    with pytest.raises(NonFiniteError, match="too many samples are bad".replace(" ", r"\s+")):
        by_hand("missing values", callbacks=[NanWatch(), SampleFilter(0.001)])
    assert torch.load("nanwatch/last-good.ckpt")["state_dict"]["layers.0.weight"].isfinite().all()


def test_on_incident_stop_asks_the_loop_to_leave():
    optimizer = torch.optim.SGD((model := Net(None)).parameters(), 0.1)
    watch = LoopWatch(model, optimizer, callbacks=[NanDetector(on_incident="stop")])
    batch = loader_for("missing values").dataset[:8]
    assert watch.step(lambda batch: model(*batch), batch).isnan() and watch.should_stop and is_finite(model)
    assert "was not given the loop's dataloader=" in watch.incidents[0].about_records
    with pytest.raises(RuntimeError, match="should_stop"):
        watch.step(lambda batch: model(*batch), batch)


def test_a_loop_that_fetches_ahead_and_changes_its_batches_gets_no_wrong_name():
    optimizer = torch.optim.SGD((model := Net(None)).parameters(), 0.02)
    watch = LoopWatch(model, optimizer, dataloader=(loader := loader_for("missing values")))
    batches = iter(loader)
    present = next(batches)
    for coming in batches:
        watch.step(lambda batch: model(*batch), [each.clone() for each in present])
        present = coming
    assert watch.incidents[0].records
    assert loader.dataset[list(watch.incidents[0].records)][0].isnan().any(1).all()
    assert is_finite(model)


def steps(watch, model, between=lambda: None, context=contextlib.nullcontext, loss_fn=None):
    for _ in range(2):
        with context():
            watch.step(loss_fn or (lambda batch: model(*batch)), loader_for(None).dataset[:8])
        between()


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda m, o, s: steps(LoopWatch(m, o), m), "scheduler="),
        (lambda m, o, s: steps(LoopWatch(m, o, scheduler=s), m, s.step), "Take scheduler.step"),
        (lambda m, o, s: steps(LoopWatch(m, o, scheduler=s), m, o.step), "Take optimizer.step"),
        (lambda m, o, s: steps(LoopWatch(m, o, scheduler=s), m, context=lambda: torch.autocast("cpu")), "autocast="),
        (lambda m, o, s: steps(LoopWatch(m, o, scheduler=s), m, loss_fn=lambda b: m(*b).backward()), "leave backward"),
        (lambda m, o, s: LoopWatch(m, o, autocast=torch.float16), "scaler="),
        (lambda m, o, s: LoopWatch(m, o, scaler=torch.amp.GradScaler("cpu")), "autocast=torch.float16"),
        (lambda m, o, s: LoopWatch(*Fabric(accelerator="cpu").setup(m, o)), "fabric=fabric"),
        (lambda m, o, s: LoopWatch(m, o, fabric=Fabric(accelerator="cpu")), "fabric.setup"),
        (lambda m, o, s: LoopWatch(Net(None), o), "none of this model's parameters"),
        (lambda m, o, s: LoopWatch(o, m), "a torch module and then one optimizer"),
        (lambda m, o, s: LoopWatch(m, o, callbacks=NanWatch()), "a list of callbacks"),
        (lambda m, o, s: LoopWatch(m, o, dataloader=[]), "torch DataLoader"),
        (lambda m, o, s: LoopWatch(m, o, logger="runs"), "SummaryWriter"),
    ],
)
def test_what_was_forgotten_is_named(mistake, named):
    with pytest.raises((ValueError, RuntimeError), match=named):
        mistake(model := Net(None), *optimizer_for(None, model))


@pytest.mark.parametrize("is_wrapped_again", [False, True])
def test_an_optimizer_that_obeys_an_accelerator_is_refused_without_it(is_wrapped_again):
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups

    model = Net(None)
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=3)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ValueError, match="Pass accelerator= too"):
        LoopWatch(model, Outer(optimizer) if is_wrapped_again else optimizer)
