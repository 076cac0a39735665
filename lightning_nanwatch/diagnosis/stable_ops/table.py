"""The stable forms. A new one is an entry here and a test.

A form belongs here only if the mathematics gives one value where the call fails: not for 0/0, ``log(-2)`` or bad data.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.diagnosis.stable_ops import functions, log_space, matchers, source_edits
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.stable_ops.source import Replaced, Source, Written
from lightning_nanwatch.diagnosis.stable_ops.source_edits import logarithm


@dataclass(frozen=True)
class Form:
    words: str
    """What it does, as advice."""
    sign: Callable[[matchers.MatchContext], list[matchers.Match]]
    """Where a traced failure calls for it."""
    compute: Callable[[Invocation, Repair], Tensor | None] | None
    """``None`` for a logarithm, which takes its argument's twin."""
    write: Callable[[Source, Written, Replaced, Repair], str]
    ops: frozenset[str] = frozenset()
    """The calls that it takes. Without any, whichever the failure was in."""


def _logarithm(words: str, sign: Callable[[matchers.MatchContext], list[matchers.Match]]) -> Form:
    return Form(words, sign, None, logarithm, frozenset(log_space.BASES))


FORMS = {
    "eps_in_float32": Form("apply the eps in float32", matchers.lost_eps, functions.widen, source_edits.widen),
    "log_softmax": _logarithm("take log_softmax of the logits", matchers.log_of("softmax")),
    "logsigmoid": _logarithm(
        "take logsigmoid of the logits, as binary_cross_entropy_with_logits does", matchers.log_of("sigmoid")
    ),
    "log_tanh_slope": _logarithm("compute log(1 - tanh(x)**2) from x, with softplus", matchers.log_of("tanh")),
    "log1mexp": _logarithm("compute log(1 - exp(x)) with expm1", matchers.log_of("exp", "rsub", "sub")),
    "logsumexp": _logarithm("take logsumexp of the exponents", matchers.log_of("exp", "sum", "mean")),
    "softplus": _logarithm("stay in log space, with softplus or logaddexp", matchers.log_of("exp")),
    "square_in_float32": Form(
        "call .float() before the square", matchers.lost_square, functions.widen, source_edits.widen
    ),
    "root": Form(
        "give the root no slope at 0, as an eps inside the root does; masking its result afterwards does not help",
        matchers.root,
        functions.root,
        source_edits.root,
        functions.ROOTS,
    ),
    "arc": Form(
        "keep the argument within [-1 + eps, 1 - eps], since rounding takes it to the edge or just past",
        matchers.arc,
        functions.arc,
        source_edits.arc,
        functions.ARCS,
    ),
    "norm": Form(
        "keep all-zero vectors out of the norm, and give them 0",
        matchers.slope_of("linalg_vector_norm", "norm"),
        functions.spread,
        source_edits.spread,
        frozenset({"norm", "vector_norm"}),
    ),
    "std": Form(
        "keep rows of equal values out of the deviation, and give them 0",
        matchers.slope_of("std"),
        functions.spread,
        source_edits.spread,
        frozenset({"std"}),
    ),
    "origin": Form(
        "give points at the origin no slope",
        matchers.slope_of("atan2", "hypot"),
        functions.origin,
        source_edits.origin,
        frozenset({"atan2", "hypot"}),
    ),
    "masked_row": Form(
        "give a fully masked row the weights 0",
        matchers.masked_row,
        functions.masked_row,
        source_edits.masked_row,
        frozenset({"softmax", "log_softmax", "logsumexp"}),
    ),
    "discarded_branch": Form(
        "mask before the operator, not after it, so that the discarded elements pass no gradient",
        matchers.discarded,
        functions.discarded,
        source_edits.discarded,
    ),
    "masked_product": Form(
        "select with the mask instead of multiplying by it, since 0 x inf is NaN",
        matchers.masked_product,
        functions.masked_product,
        source_edits.masked_product,
    ),
}
"""They are tried in this order."""
