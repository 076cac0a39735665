"""TRL's SFTTrainer with LoRA on distilgpt2, with a few samples whose weight is missing. One line guards it.

It needs `pip install trl peft`, and downloads the model. The text is Python's own help.
"""

import math
import pydoc_data.topics

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from lightning_nanwatch import watch_hf_trainer

MODEL, LENGTH, TRAINING, HELD_OUT = "distilbert/distilgpt2", 16, 96, 32
MISSING = (5, 23, 42, 61, 77, 90)


class WeightedSFTTrainer(SFTTrainer):
    """Each text counts by its weight."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs = dict(inputs)
        weight = inputs.pop("weight").mean()
        return weight * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


def texts(tokenizer):
    """Pieces of the same length, in a fixed random order."""
    tokens = tokenizer(" ".join(pydoc_data.topics.topics["specialnames"].split()[:2000]), verbose=False).input_ids
    pieces = torch.tensor(tokens[: (TRAINING + HELD_OUT) * LENGTH]).view(-1, LENGTH)
    return pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))].tolist()


def with_lora(dtype=torch.float32):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).to(dtype)


def settings(**arguments):
    quiet = {"output_dir": "sft", "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    training = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 3e-3, "bf16": False}
    return quiet | training | {"use_cpu": not torch.cuda.is_available(), "activation_checkpointing": False} | arguments


def make_trainer(missing=(), *, kind=WeightedSFTTrainer, dtype=torch.float32, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pieces = texts(tokenizer)
    rows = [{"input_ids": piece, "weight": math.nan if at in missing else 1.0} for at, piece in enumerate(pieces)]

    def collate(samples):
        tokens = torch.tensor([sample["input_ids"] for sample in samples])
        batch = {"input_ids": tokens, "labels": tokens.clone(), "attention_mask": torch.ones_like(tokens)}
        return batch | {"weight": torch.tensor([sample["weight"] for sample in samples])}

    return kind(
        with_lora(dtype),
        SFTConfig(**settings(remove_unused_columns=kind is SFTTrainer, **arguments)),
        data_collator=None if kind is SFTTrainer else collate,
        train_dataset=Dataset.from_list(rows[:TRAINING]),
        eval_dataset=Dataset.from_list(rows[TRAINING:]),
        processing_class=tokenizer,
    )


if __name__ == "__main__":
    trainer = make_trainer(MISSING)
    watch = watch_hf_trainer(trainer)  # the one line
    trainer.train()
    print(f"held-out loss {trainer.evaluate()['eval_loss']:.3f}; bad samples {watch.incidents[0].records}")
