"""Mean step time under each contender, over a bare Trainer's in the same run.

Each contender trains its own copy of the model in its own thread, and they take turns step by step, in a new order
each round. So a drift in the machine's speed, and the cache that a predecessor leaves, fall on all alike.
"""

import argparse
import gc
import random
import tempfile
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import workloads
from lightning.pytorch.utilities import grad_norm

import lightning_nanwatch

WARM_UP = 5


class DetectAnomaly(pl.Callback):
    """The mode is global, so it is on only during this contender's turn."""

    def on_train_batch_start(self, *args):
        torch.set_anomaly_enabled(True)

    def on_train_batch_end(self, *args):
        torch.set_anomaly_enabled(False)


class DebugUnderflowOverflow(pl.Callback):
    def on_train_start(self, trainer, module):
        from transformers import debug_utils

        debug_utils.DebugUnderflowOverflow(module)


class GradNormRecipe(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, norm_type=2))


class IsfiniteLoop(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        for parameter in module.parameters():
            if not parameter.grad.isfinite().all():
                optimizer.zero_grad()
                return


CLASSES = [name for name in lightning_nanwatch.__all__ if isinstance(getattr(lightning_nanwatch, name), type)]
OURS = [name for name in CLASSES if issubclass(getattr(lightning_nanwatch, name), pl.Callback)]
CONTENDERS = {
    "bare": pl.Callback,
    **{peer.__name__: peer for peer in (DetectAnomaly, DebugUnderflowOverflow, GradNormRecipe, IsfiniteLoop)},
    **{name: getattr(lightning_nanwatch, name) for name in OURS},
    "NanWatchFailing": lightning_nanwatch.NanWatch,  # every tenth step fails
}


class Contender(threading.Thread):
    """It is also its Trainer's data loader, and waits there for its turn."""

    def __init__(self, name, workload, steps, folder, precision):
        super().__init__(daemon=True)
        self.label, self.steps, self.folder, self.seconds, self.error = name, steps, folder, [], None
        self.precision = precision
        self.module, self.batch = workloads.make(workload)
        self.turn, self.finished = threading.Semaphore(0), threading.Semaphore(0)

    def __len__(self):
        return self.steps + 1

    def __iter__(self):
        for index in range(self.steps + 1):
            self.finished.release()
            self.turn.acquire()
            start = time.perf_counter()
            yield self.batch(bad=self.label == "NanWatchFailing" and workloads.fails(index))
            if workloads.DEVICE == "cuda":
                torch.cuda.synchronize()
            self.seconds.append(time.perf_counter() - start)

    def fit(self):
        callbacks = [] if self.label == "bare" else [CONTENDERS[self.label]()]
        workloads.trainer(callbacks, self.folder, precision=self.precision).fit(self.module, self)

    def run(self):
        try:
            self.fit()
        except BaseException as error:
            self.error = error
        self.finished.release()

    def wait(self):
        self.finished.acquire()
        if self.error:
            raise self.error


def take_turns(everyone, steps):
    """Each contender's seconds, for so many steps after the warm-up."""
    for contender in everyone:
        contender.start()
        contender.wait()
    gc.collect()
    gc.freeze()  # or one contender would pay for a collection of everyone's objects
    order = random.Random(0)
    for _ in range(WARM_UP + steps + 1):
        for contender in order.sample(everyone, len(everyone)):
            contender.turn.release()
            contender.wait()
    return [sum(contender.seconds[WARM_UP : WARM_UP + steps]) for contender in everyone]


def measure(workload, steps, names, precision="32-true"):
    with tempfile.TemporaryDirectory() as root:
        everyone = [
            Contender(name, workload, WARM_UP + steps, f"{root}/{index}", precision)
            for index, name in enumerate(["bare", *names])
        ]
        totals = take_turns(everyone, steps)
        print(f"{workload}: {steps} steps on {workloads.DEVICE}, bare step {totals[0] / steps * 1e3:.1f} ms")
        for contender, total in zip(everyone[1:], totals[1:], strict=True):
            events = sum(file.stat().st_size for file in Path(contender.folder).rglob("events*"))
            print(f"  {contender.label:24}{total / totals[0]:7.3f}{events / 1e3:9.0f} kB of events", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("steps", type=int)
    parser.add_argument("contenders", nargs="*", help=f"default: all of {', '.join(CONTENDERS)}")
    parser.add_argument("--precision", default="32-true")
    options = parser.parse_args()
    workloads.settle()
    measure(options.workload, options.steps, options.contenders or list(CONTENDERS), options.precision)
