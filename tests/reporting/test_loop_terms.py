"""Advice names what the user of each loop would type."""

import pytest
import torch
from hugging_face import DictNet, forget_accelerate, language, new_accelerator, on_digits
from lightning.fabric import Fabric
from loops import Net, half, loader_for

from lightning_nanwatch import LoopWatch, watch_hf_trainer


@pytest.fixture(autouse=True)
def _leave_no_accelerator():
    yield
    forget_accelerate()


def sgd(trouble, model):
    return torch.optim.SGD(model.parameters(), 50.0 if trouble == "divergence" else 0.02, momentum=0.9)


def watched(trouble, model, optimizer, **options):
    with LoopWatch(model, optimizer, **options) as watch:
        for batch in loader_for(trouble):
            watch.step(lambda batch: model(*batch), batch)
    return watch


def plain(trouble):
    model = Net(trouble)
    amp = {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu", init_scale=128.0)}
    return watched(trouble, model, sgd(trouble, model), **(amp if trouble == "overflow" else {}))


def fabric(trouble):
    model, made = Net(trouble), Fabric(accelerator="cpu", plugins=[half()])
    return watched(trouble, *made.setup(model, sgd(trouble, model)), fabric=made)


def accelerate(trouble):
    model, made = Net(trouble), new_accelerator(mixed_precision="fp16")
    return watched(trouble, *made.prepare(model, sgd(trouble, model)), accelerator=made)


def hugging_face(trouble, model=None, optimizer=None):
    model = model or DictNet(trouble)
    trainer = on_digits(trouble, model, optimizers=(optimizer or sgd(trouble, model), None), max_steps=20)
    watch = watch_hf_trainer(trainer)
    trainer.train()
    return watch


def hugging_face_in_float16(trouble):
    model = DictNet(trouble).half()
    return hugging_face(trouble, model, torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize(
    ("loop", "trouble", "typed"),
    [
        (plain, "overflow", "autocast=torch.bfloat16"),
        (plain, "divergence", "clip_norm"),
        (fabric, "overflow", "precision='bf16-mixed'"),
        (accelerate, "overflow", "mixed_precision='bf16'"),
        (hugging_face, "overflow", "bf16=True"),
        (hugging_face, "divergence", "max_grad_norm"),
        (hugging_face_in_float16, None, "fp16=True or bf16=True"),
    ],
)
def test_the_report_and_the_summary_name_the_loops_own_argument(loop, trouble, typed):
    watch = loop(trouble)
    for advice in (watch.incidents[0].advice, watch.summary.next_steps[0]):
        assert typed in advice
        assert "gradient_clip_val" not in advice
        assert (" precision=" in advice) == (loop is fabric)


def test_a_trainers_batch_whose_labels_are_all_ignored_is_told_so_and_not_to_add_an_eps():
    trainer = language(per_device_train_batch_size=1, gradient_accumulation_steps=1, max_steps=2)
    trainer.train_dataset[1]["labels"].fill_(-100)
    watch = watch_hf_trainer(trainer)
    trainer.train()
    (incident,) = watch.incidents
    assert incident.records == (1,)
    assert (incident.kind, incident.emptied_by) == ("empty_reduction", ('batch["labels"]',))
    assert "a label that is not ignored" in incident.advice


def test_a_warning_at_the_start_names_no_hook_of_lightnings():
    model = Net(None)
    with pytest.warns(UserWarning, match="No optimizer owns .* Add them in the optimizer's set-up"):
        watched(None, model, torch.optim.SGD(model.layers[0].parameters(), 0.02))
