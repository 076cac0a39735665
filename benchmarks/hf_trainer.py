"""NanWatch's cost under Hugging Face's Trainer and under Lightning's, each over its own bare Trainer, in one run.

All four train the same model with the same optimizer, log to TensorBoard every 50 steps, and take turns step by step.
"""

import argparse
import tempfile

import transformers
import workloads
from step_time import WARM_UP, Contender, take_turns

from lightning_nanwatch import watch_hf_trainer


class HfContender(Contender):
    def fit(self):
        contender = self

        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                return Batches(contender)

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return model.training_step(inputs["batch"], 0)

        logs = {"report_to": "tensorboard", "logging_steps": 50, "save_strategy": "no", "disable_tqdm": True}
        plain = {"num_train_epochs": 1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
        arguments = transformers.TrainingArguments(self.folder, use_cpu=workloads.DEVICE == "cpu", **logs, **plain)
        trainer = Trainer(self.module, arguments, optimizers=(self.module.configure_optimizers(), None))
        trainer.remove_callback(transformers.PrinterCallback)
        if self.label != "bare":
            watch_hf_trainer(trainer)
        trainer.train()


class Batches:
    def __init__(self, contender):
        self.contender = contender

    def __len__(self):
        return len(self.contender)

    def __iter__(self):
        return ({"batch": batch} for batch in self.contender)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("steps", type=int)
    options = parser.parse_args()
    workloads.settle()
    pairs = [(kind, name) for kind in (Contender, HfContender) for name in ("bare", "NanWatch")]
    with tempfile.TemporaryDirectory() as root:
        everyone = [
            kind(name, options.workload, WARM_UP + options.steps, f"{root}/{index}", "32-true")
            for index, (kind, name) in enumerate(pairs)
        ]
        totals = take_turns(everyone, options.steps)
    print(f"{options.workload}: {options.steps} steps on {workloads.DEVICE}")
    for name, (bare, watched) in (("Lightning", totals[:2]), ("Hugging Face", totals[2:])):
        print(f"  {name:14}bare step {bare / options.steps * 1e3:7.1f} ms, with NanWatch {watched / bare:6.3f}")
