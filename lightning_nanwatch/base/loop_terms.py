"""What the user of each kind of loop types, for the settings that advice names."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class LoopTerms:
    bfloat16: str
    float32: str
    mixed_precision: str
    """Float32 weights under autocast."""
    clipping: str
    custom_clipping: str
    optimizer_setup: str
    warm_up: str
    """What to do about a warm-up that stays at a learning rate of 0."""

    def reword(self, advice: str | None) -> str | None:
        """A diagnosis does not know its loop, and gives its advice in Lightning's terms.

        >>> HUGGING_FACE.reword("clip the gradients (gradient_clip_val)")
        'clip the gradients (max_grad_norm)'
        """
        for name, term in vars(self).items():
            advice = advice and advice.replace(getattr(LIGHTNING, name), term)
        return advice


LIGHTNING = LoopTerms(
    bfloat16="precision='bf16-mixed'",
    float32="precision='32-true'",
    mixed_precision="precision='16-mixed' or 'bf16-mixed'",
    clipping="gradient_clip_val",
    custom_clipping="configure_gradient_clipping",
    optimizer_setup="configure_optimizers",
    warm_up="give a warm-up scheduler 'interval': 'step', since by default Lightning steps it once an epoch",
)
HUGGING_FACE = LoopTerms(
    bfloat16="bf16=True and fp16=False in TrainingArguments",
    float32="bf16=False and fp16=False in TrainingArguments",
    mixed_precision="fp16=True or bf16=True in TrainingArguments, and load the model in float32",
    clipping="max_grad_norm",
    custom_clipping="your own gradient clipping",
    optimizer_setup="the optimizer's set-up",
    warm_up="that the scheduler starts to raise it",
)
PLAIN = LoopTerms(
    bfloat16="autocast=torch.bfloat16 in LoopWatch, with no GradScaler",
    float32="autocast=None in LoopWatch, with float32 weights and no GradScaler",
    mixed_precision="autocast= in LoopWatch, and keep the weights in float32",
    clipping="clip_norm",
    custom_clipping="your own gradient clipping",
    optimizer_setup="the optimizer's set-up",
    warm_up="pass a warm-up scheduler to LoopWatch as scheduler=, which steps it after each update",
)
FABRIC = replace(
    PLAIN, bfloat16=LIGHTNING.bfloat16, float32=LIGHTNING.float32, mixed_precision=LIGHTNING.mixed_precision
)
ACCELERATE = replace(
    PLAIN,
    bfloat16="mixed_precision='bf16' in the Accelerator",
    float32="mixed_precision='no' in the Accelerator",
    mixed_precision="mixed_precision='fp16' or 'bf16' in the Accelerator, and keep the weights in float32",
)
