"""The models of loops.py under Hugging Face's Trainer and under accelerate, and a tiny language model."""

import os

import pytest
import torch
from kit import loader
from lightning_utilities.core.imports import RequirementCache
from loops import Net, optimizer_for, records_for
from torch.utils.data import SequentialSampler, default_collate

OLDEST = "5.27"
needs_its_trainer = pytest.mark.skipif(
    not RequirementCache(f"transformers>={OLDEST}"), reason=f"needs transformers {OLDEST}, and so Python 3.11"
)


def forget_accelerate():
    """It keeps one precision and one accumulation for a whole process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def with_float16(accelerator, scale=128.0):
    """What it does by itself on a GPU. On a CPU, mixed_precision="fp16" does nothing."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=scale)


def new_accelerator(**options):
    from accelerate import Accelerator

    forget_accelerate()
    accelerator = Accelerator(cpu=True, **options)
    if options.get("mixed_precision") == "fp16":
        with_float16(accelerator)
    return accelerator


def new_trainer(kind, model, arguments, **parts):
    from transformers import PrinterCallback, TrainingArguments

    pytest.importorskip("transformers", OLDEST)
    forget_accelerate()
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    defaults = quiet | {"use_cpu": True, "max_grad_norm": 0, "num_train_epochs": 1, "remove_unused_columns": False}
    trainer = kind(model, TrainingArguments("run", **defaults | arguments), **parts)
    trainer.remove_callback(PrinterCallback)
    trainer.accelerator.free_memory = lambda: None  # a full collection takes longer than these runs
    if arguments.get("fp16"):
        with_float16(trainer.accelerator)
    return trainer


def over_batches(model, optimizer, scheduler, batches):
    """``model(batch)`` gives the loss, and each rank has its own list of batches."""
    from transformers import Trainer

    class OverBatches(Trainer):
        def get_train_dataloader(self):
            return loader([{"batch": batch} for batch in batches])

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(inputs["batch"])

    return new_trainer(OverBatches, model, {}, optimizers=(optimizer, scheduler))


class DictNet(Net):
    def forward(self, x, labels):
        return {"loss": super().forward(x.to(self.layers[0].weight.dtype), labels)}


def rows_of(trouble):
    return [{"x": x, "labels": y} for x, y in records_for(trouble)]


def on_digits(trouble, model=None, rows=None, optimizers=None, **arguments):
    """Its batches are those of ``loops.by_hand``."""
    from transformers import Trainer

    class InOrder(Trainer):
        def _get_train_sampler(self, dataset):
            return SequentialSampler(dataset)

    model, rows = model or DictNet(trouble), rows or rows_of(trouble)
    defaults = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32, "num_train_epochs": 2}
    parts = {"train_dataset": rows, "eval_dataset": rows[:64], "data_collator": default_collate}
    arguments = defaults | {"fp16": trouble == "overflow"} | arguments
    return new_trainer(InOrder, model, arguments, optimizers=optimizers or optimizer_for(trouble, model), **parts)


def language(bad=(), *, without_bad=False, kind=None, **arguments):
    """48 texts with answers of different lengths. The bad ones have a NaN embedding, which the collator may drop."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer

    class InOrder(kind or Trainer):
        def _get_train_sampler(self, dataset):
            return SequentialSampler(dataset)

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    model, rows = GPT2LMHeadModel(config), []
    for index in range(48):
        labels = torch.randint(20, (8,)).masked_fill(torch.arange(8) < index % 5, -100)
        rows.append({"inputs_embeds": torch.randn(8, 8) * (torch.nan if index in bad else 1), "labels": labels})

    def collate(samples):
        return default_collate([row for row in samples if not without_bad or row["inputs_embeds"].isfinite().all()])

    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
    defaults |= {"learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 1.0, "logging_steps": 1}
    return new_trainer(InOrder, model, defaults | arguments, train_dataset=rows, data_collator=collate)
