"""TRL's trainers with LoRA on distilgpt2. trl, peft and datasets are installed only by ``make test-models``."""

import functools
import importlib
import math

import pytest
import torch
from hugging_face import forget_accelerate
from jobs import assert_equal

from lightning_nanwatch import watch_hf_trainer

pytestmark = [pytest.mark.download, pytest.mark.timeout(3600)]


@pytest.fixture
def example():
    forget_accelerate()
    yield importlib.import_module("trl_sft")
    forget_accelerate()


def trained(trainer):
    return {name: param for name, param in trainer.model.named_parameters() if param.requires_grad}


def held_out_loss(trainer):
    """In float32, and without the Trainer, which leaves NaN out of its mean."""
    tokens = torch.tensor(list(trainer.eval_dataset["input_ids"]), device=trainer.args.device)
    with torch.no_grad():
        return trainer.model.float().eval()(input_ids=tokens, labels=tokens).loss.item()


@functools.cache
def mended_run(example, **arguments):
    """Its held-out loss before and after."""
    trainer = example.make_trainer(**arguments)
    before = held_out_loss(trainer)
    trainer.train()
    return before, held_out_loss(trainer)


def assert_as_good_as(mended, trainer):
    (before, after), ours = mended, held_out_loss(trainer)
    print(f"held-out loss from {before:.3f}: mended {after:.3f}, watched {ours:.3f}")
    assert before > 1.04 * after
    assert ours == pytest.approx(after, rel=0.02)


def test_a_healthy_sft_run_has_the_same_weights_and_metrics(example):
    arguments = {"max_steps": 3, "gradient_accumulation_steps": 2, "activation_checkpointing": True, "logging_steps": 1}
    (bare := example.make_trainer(kind=example.SFTTrainer, **arguments)).train()
    watch = watch_hf_trainer(watched := example.make_trainer(kind=example.SFTTrainer, **arguments))
    watched.train()
    assert_equal(trained(watched), trained(bare))
    assert watched.state.log_history[:-1] == bare.state.log_history[:-1]
    assert watch.summary.status == "healthy"


def test_sft_with_bad_samples_ends_as_its_mended_run(example):
    watch = watch_hf_trainer(trainer := example.make_trainer(example.MISSING))
    trainer.train()
    (incident,) = watch.incidents
    assert (incident.records, incident.outcome) == (example.MISSING, "filtered")
    used = example.TRAINING - len(example.MISSING) - 2 * 3  # two steps are skipped before samples are left out
    assert trainer.state.log_history[-1]["num_tokens"] == used * example.LENGTH
    assert_as_good_as(mended_run(example), trainer)


def test_sft_in_float16_ends_as_its_float32_run(example):
    arguments = {"kind": example.SFTTrainer, "max_steps": 10, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    (bare := example.make_trainer(dtype=torch.float16, **arguments | {"max_steps": 1})).train()
    assert not all(param.isfinite().all() for param in trained(bare).values())
    watch = watch_hf_trainer(trainer := example.make_trainer(dtype=torch.float16, **arguments))
    trainer.train()
    assert [(incident.kind, incident.outcome) for incident in watch.incidents] == [("eps_underflow", "fallback")]
    assert_as_good_as(mended_run(example, **arguments), trainer)


def test_dpo_survives_a_bad_pair(example):
    from trl import DPOConfig, DPOTrainer

    tokenizer = example.AutoTokenizer.from_pretrained(example.MODEL)
    pairs = [{"prompt": f"{n} plus one is", "chosen": f" {n + 1}", "rejected": f" {n + 7}"} for n in range(8)]
    arguments = example.settings(precompute_ref_log_probs=True, num_train_epochs=4, logging_steps=2)

    def make():
        options = {"train_dataset": example.Dataset.from_list(pairs), "processing_class": tokenizer}
        trainer = DPOTrainer(example.with_lora(), args=DPOConfig(**arguments), **options)
        scores = [math.nan if at == 5 else score for at, score in enumerate(trainer.train_dataset["ref_chosen_logps"])]
        without = trainer.train_dataset.remove_columns("ref_chosen_logps")
        trainer.train_dataset = without.add_column("ref_chosen_logps", scores)
        return trainer

    bare = make()
    bare.args.num_train_epochs = 1
    bare.train()
    assert not all(param.isfinite().all() for param in trained(bare).values())
    watch = watch_hf_trainer(trainer := make())
    trainer.train()
    (incident,) = watch.incidents
    assert (incident.records, incident.outcome, watch.summary.status) == ((5,), "filtered", "rescued")
    *rows, _ = trainer.state.log_history
    print("DPO's loss:", [round(row["loss"], 3) for row in rows])
    assert all(math.isfinite(value) for row in rows for value in row.values())
    assert rows[-1]["loss"] < rows[0]["loss"]


def test_a_trainer_that_generates_in_its_step_is_refused(example):
    from trl import GRPOConfig, GRPOTrainer

    trainer = GRPOTrainer(
        example.with_lora(),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(**example.settings(num_generations=2)),
        train_dataset=example.Dataset.from_list([{"prompt": "one"}] * 4),
    )
    with pytest.raises(ValueError, match="generates completions"):
        watch_hf_trainer(trainer)
