"""The table of stable forms. A new one is an entry in ``FORMS``, one in ``ADVICE``, and a test.

A form belongs here only if the mathematics gives one value where the call fails: not for 0/0, ``log(-2)`` or bad data.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from lightning_nanwatch.diagnosis import causes
from lightning_nanwatch.diagnosis.stable_ops import functions, log_space, matchers
from lightning_nanwatch.diagnosis.stable_ops import source_edits as edits
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite, Repair
from lightning_nanwatch.numerics.value_range import dtype_name

_NORMS = ("norm", "vector_norm")
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")
_ONE_LESS_EXP = matchers.either(matchers.log_of("exp", "rsub", "sub", "neg"), matchers.log_of("expm1", "neg"))
_NO_FORMULA_AT_FAULT = ("bad_data", "bad_state", "outside_torch", "constant", "empty_reduction", "ctc_lengths")


@dataclasses.dataclass(frozen=True)
class Form:
    match: matchers.Matcher
    compute: Callable[[functions.Invocation, Repair], Tensor | None] | None  # None for what log_space computes
    write: Callable[[edits.Edit], str]
    ops: Collection[str] = ()  # the calls that it takes; without any, whichever the failure was in


FORMS = {  # in the order in which they are tried
    "eps_in_float32": Form(matchers.lost_eps, functions.widen, edits.widen),
    "log_softmax": Form(matchers.log_of("softmax"), None, edits.logarithm, log_space.BASES),
    "logsigmoid": Form(matchers.log_of("sigmoid"), None, edits.logarithm, log_space.BASES),
    "log_tanh_slope": Form(matchers.log_of("tanh"), None, edits.logarithm, log_space.BASES),
    "log1mexp": Form(_ONE_LESS_EXP, None, edits.logarithm, log_space.BASES),
    "logsumexp": Form(matchers.log_of("exp", "sum", "mean"), None, edits.logarithm, log_space.BASES),
    "softplus": Form(matchers.log_of("exp"), None, edits.logarithm, log_space.BASES),
    "square_in_float32": Form(matchers.lost_square, functions.widen, edits.widen),
    "root": Form(matchers.edge_of(functions.ROOTS), functions.root, edits.root, functions.ROOTS),
    "arc": Form(matchers.edge_of(functions.ARCS), functions.arc, edits.arc, functions.ARCS),
    "norm": Form(matchers.derivative_of("linalg_vector_norm", "norm"), functions.norm, edits.norm, _NORMS),
    "std": Form(matchers.derivative_of("std"), functions.norm, edits.norm, {"std"}),
    "origin": Form(matchers.derivative_of("atan2", "hypot"), functions.origin, edits.origin, {"atan2", "hypot"}),
    "masked_row": Form(matchers.masked_row, functions.masked_row, edits.masked_row, _SOFTMAXES),
    "discarded_branch": Form(matchers.discarded, functions.discarded, edits.discarded),
    "masked_product": Form(matchers.masked_product, functions.masked_product, edits.masked_product),
}
ADVICE = {
    "eps_in_float32": "apply the eps in float32",
    "log_softmax": "take log_softmax of the logits",
    "logsigmoid": "take logsigmoid of the logits, as binary_cross_entropy_with_logits does",
    "log_tanh_slope": "compute log(1 - tanh(x)**2) from x, with softplus",
    "log1mexp": "compute log(1 - exp(x)) with expm1, and keep x below 0",
    "logsumexp": "take logsumexp of the exponents",
    "softplus": "stay in log space, with softplus or logaddexp",
    "square_in_float32": "call .float() before the square",
    "root": "use a zero gradient at 0, as an eps inside the root does; masking its result afterwards does not help",
    "arc": "keep the argument within [-1 + eps, 1 - eps], since rounding takes it to the edge or just past",
    "norm": "keep all-zero vectors out of the norm, and give them 0",
    "std": "keep rows of equal values out of the deviation, and give them 0",
    "origin": "use a zero gradient for points at the origin",
    "masked_row": "give a fully masked row the weights 0",
    "discarded_branch": "mask before the operator, not after it, so that the discarded elements pass no gradient",
    "masked_product": "select with the mask instead of multiplying by it, since 0 x inf is NaN",
}


def candidates(ctx: causes.MatchContext) -> tuple[Repair, ...]:
    """The repairs that are worth a replay, the best first. Forms that would do the same are tried once."""
    is_in_the_model = ctx.forward.phase == "forward" and ctx.value.site and not ctx.value.site.in_derivative
    if not is_in_the_model or ctx.explanation.kind in _NO_FORMULA_AT_FAULT or ctx.infinite_parameter():
        return ()
    found: dict[object, Repair] = {}
    for name, form in FORMS.items():
        for values in form.match(ctx):
            sites = [value.site for value in values if value.site]
            calls = [
                CallSite(s.op, s.file, s.line, s.source, s.package) for s in sites if s.file and s.line is not None
            ]
            if len(calls) == len(values):
                spots = tuple(dict.fromkeys(calls))
                dtype = dtype_name(causes.coarsest_dtype(values[0]))
                slack = causes.rounding_slack(values[0]) if name in ("root", "arc") else 0.0
                is_compiled = any(site.compiled for site in sites)
                found.setdefault((form.compute, spots), Repair(name, spots, dtype, slack, is_compiled))
    return tuple(found.values())


def describe_repairs(repairs: Sequence[Repair]) -> str:
    first, *others = repairs
    return ADVICE[first.form] + "".join(f"; and for {r.spots[0]}, {ADVICE[r.form]}" for r in others)
