"""The stable forms. A new one is an entry here and a test.

A form belongs here only if the mathematics gives one value where the call fails: not for 0/0, ``log(-2)`` or bad data.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.diagnosis.forms import edges, edits, log_space, signs, sixteen_bits
from lightning_nanwatch.diagnosis.forms.invocation import Invocation
from lightning_nanwatch.diagnosis.forms.log_edits import logarithm
from lightning_nanwatch.diagnosis.forms.repair import Repair
from lightning_nanwatch.diagnosis.forms.source import Replaced, Source, Written


@dataclass(frozen=True)
class Form:
    words: str
    """What it does, as advice."""
    sign: Callable[[signs.Scene], list[signs.Match]]
    """Where a traced failure calls for it."""
    compute: Callable[[Invocation, Repair], Tensor | None] | None
    """``None`` for a logarithm, which takes its argument's twin."""
    write: Callable[[Source, Written, Replaced, Repair], str]
    ops: frozenset[str] = frozenset()
    """The calls that it takes. Without any, whichever the failure was in."""


def _logarithm(words: str, sign: Callable[[signs.Scene], list[signs.Match]]) -> Form:
    return Form(words, sign, None, logarithm, frozenset(log_space.BASES))


FORMS = {
    "eps_in_float32": Form("apply the eps in float32", signs.lost_eps, sixteen_bits.widen, edits.widen),
    "log_softmax": _logarithm("take log_softmax of the logits", signs.log_of("softmax")),
    "logsigmoid": _logarithm(
        "take logsigmoid of the logits, as binary_cross_entropy_with_logits does", signs.log_of("sigmoid")
    ),
    "log_tanh_slope": _logarithm("compute log(1 - tanh(x)**2) from x, with softplus", signs.log_of("tanh")),
    "log1mexp": _logarithm("compute log(1 - exp(x)) with expm1", signs.log_of("exp", "rsub", "sub")),
    "logsumexp": _logarithm("take logsumexp of the exponents", signs.log_of("exp", "sum", "mean")),
    "softplus": _logarithm("stay in log space, with softplus or logaddexp", signs.log_of("exp")),
    "square_in_float32": Form("call .float() before the square", signs.lost_square, sixteen_bits.widen, edits.widen),
    "root": Form(
        "give the root no slope at 0, as an eps inside the root does; masking its result afterwards does not help",
        signs.root,
        edges.root,
        edits.root,
        edges.ROOTS,
    ),
    "arc": Form(
        "keep the argument within [-1 + eps, 1 - eps], since rounding takes it to the edge or just past",
        signs.arc,
        edges.arc,
        edits.arc,
        edges.ARCS,
    ),
    "norm": Form(
        "keep all-zero vectors out of the norm, and give them 0",
        signs.slope_of("linalg_vector_norm", "norm"),
        edges.spread,
        edits.spread,
        frozenset({"norm", "vector_norm"}),
    ),
    "std": Form(
        "keep rows of equal values out of the deviation, and give them 0",
        signs.slope_of("std"),
        edges.spread,
        edits.spread,
        frozenset({"std"}),
    ),
    "origin": Form(
        "give points at the origin no slope",
        signs.slope_of("atan2", "hypot"),
        edges.origin,
        edits.origin,
        frozenset({"atan2", "hypot"}),
    ),
    "masked_row": Form(
        "give a fully masked row the weights 0",
        signs.masked_row,
        edges.masked_row,
        edits.masked_row,
        frozenset({"softmax", "log_softmax", "logsumexp"}),
    ),
    "discarded_branch": Form(
        "mask before the operator, not after it, so that the discarded elements pass no gradient",
        signs.discarded,
        edges.discarded,
        edits.discarded,
    ),
    "masked_product": Form(
        "select with the mask instead of multiplying by it, since 0 x inf is NaN",
        signs.masked_product,
        edges.masked_product,
        edits.masked_product,
    ),
}
"""They are tried in this order."""
