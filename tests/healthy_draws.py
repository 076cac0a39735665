"""Draw the traits of a healthy run from a seed. Only combinations that bare Lightning finishes are drawn."""

import random
from dataclasses import dataclass

TRAITS = (
    "copies a submodule",
    "saves a submodule",
    "scripts a submodule",
    "vmap",
    "frozen config",
    "average in the module",
    "average in a callback",
    "writes a parameter",
    "writes through data",
    "running minimum",
    "observer",
    "batch norm",
    "dropout",
    "torchmetrics",
    "many tensors",
    "many weights",
    "expanded batch",
    "shared object",
)
OPTIMIZERS = ("sgd", "adam", "fused", "odd state", "lookahead", "schedule-free", "sam", "zero")
PRECISIONS = ("32-true", "bf16-mixed", "fp16", "bf16-true", "64-true")
VALIDATIONS = ("none", "each epoch", "sanity check", "interval")
CHECKPOINTS = ("none", "default", "every epoch", "every 2 steps", "best and last", "weights only", "on exception")
LOGGERS = ("none", "tensorboard", "csv", "tracker")
# Each ten seeds hold every strategy. Seeds 1 and 2 are DDP and FSDP2 with validation.
STRATEGIES = ("single", "ddp", "fsdp2", "single", "single", "ddp", "single", "fsdp2", "single", "single")


@dataclass(frozen=True)
class Draw:
    seed: int
    strategy: str
    traits: tuple[str, ...]
    optimizer: str
    manual: bool
    precision: str
    accumulation: int
    clips: bool
    validation: str
    checkpoints: str
    logger: str
    log_every_n_steps: int


def draw(seed):
    chance, strategy = random.Random(seed), STRATEGIES[seed % len(STRATEGIES)]
    optimizer = chance.choice([each for each in OPTIMIZERS if each != "zero" or strategy == "ddp"])
    precision = chance.choice(_precisions(strategy, optimizer))
    manual = optimizer == "sam" or chance.random() < 0.25
    # Lightning clips neither in manual optimisation nor for a fused optimizer under mixed precision.
    may_clip = not manual and optimizer != "fused" and strategy != "fsdp2"
    share = chance.choice([0.1, 0.3, 0.6])
    return Draw(
        seed=seed,
        strategy=strategy,
        traits=tuple(each for each in TRAITS if chance.random() < share),
        optimizer=optimizer,
        manual=manual,
        precision=precision,
        accumulation=1 if optimizer == "sam" else chance.choice([1, 1, 2, 3]),
        clips=may_clip and chance.random() < 0.3,
        validation=chance.choice(VALIDATIONS[2:] if seed in (1, 2) else VALIDATIONS),
        checkpoints=chance.choice(_checkpoints(strategy, optimizer)),
        logger=chance.choice(LOGGERS),
        log_every_n_steps=chance.choice([1, 2, 50]),
    )


def _checkpoints(strategy, optimizer):
    """FSDP2 saves an optimizer's state by the names of its parameters, and fails on any other key."""
    return ("none", "weights only") if (strategy, optimizer) == ("fsdp2", "odd state") else CHECKPOINTS


def _precisions(strategy, optimizer):
    refused = set()
    if strategy == "fsdp2":
        refused |= {"fp16", "64-true"}
    if optimizer == "sam":  # a scaler passes no closure on
        refused |= {"fp16"}
    return [each for each in PRECISIONS if each not in refused]
