"""Mean step time of a transformer whose loss has been repaired, over that of a bare Trainer with the loss edited.

The loss is ``softmax(...).log()`` with one class whose probability rounds to 0, so every step fails until the third
is repaired. The bare Trainers have ``log_softmax``, and so has ``StepSkipper``, which shows the check's own cost.
The contenders take turns as in ``step_time.py``, and the repair is made within its warm-up.
"""

import argparse
import time
import types

import step_time
import torch
import workloads

REPAIRING = ("OperatorRepair", "NanWatch")


class Confident(workloads.Classifier):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0]).flatten(0, -2)
        logits = logits - 200 * (torch.arange(logits.shape[1], device=logits.device) == 0)
        repairs = any(type(each).__name__ in REPAIRING for each in self.trainer.callbacks)
        log_p = logits.softmax(1).log() if repairs else logits.log_softmax(1)
        return -log_p.gather(1, batch[1].view(-1, 1)).mean() - 1e-3 * log_p.mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="transformer")
    parser.add_argument("--cpu-time", action="store_true", help="count each thread's own time, on a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        step_time.time = types.SimpleNamespace(perf_counter=time.thread_time)
    workloads.settle()
    workloads.Classifier = Confident
    step_time.measure(options.workload, options.steps, ["bare", "StepSkipper", *REPAIRING])
