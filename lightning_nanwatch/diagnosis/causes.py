"""From evidence to a cause and advice. A new cause is one rule in ``RULES``; the first that applies is taken."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.diagnosis.blame import MATMULS
from lightning_nanwatch.diagnosis.graph import InputPattern, Lineage, Origin, Value
from lightning_nanwatch.diagnosis.operator_call import VARIANCES, counted, has_word
from lightning_nanwatch.diagnosis.tracer import CUSTOM_KERNEL
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import dtype_name, number

UNTRIED = "suggestion, not tried"
STARTS_AT_MINUS_INFINITY = (
    "initialise it with a finite value (the log of 0 is -inf), or keep it in a buffer if it is meant as a mask"
)
# A zero may pass through any weights, as a blank input's does, so the trace cannot tell if the batch is to blame.
ZERO_KINDS = ("division_by_zero", "singular_derivative", "discarded_branch")
MOVES = frozenset({"to_copy", "clone", "copy", "index", "index_select", "gather", "masked_select", "unsafe_view"})
_KEEP_ZERO = MOVES | {"add", "sub", "rsub", "neg", "mul", "abs", "sqrt", "pow", "clamp", "clamp_min", "clamp_max"}
_DIFFERENCES = frozenset({"add", "sub", "rsub", "addmm", "baddbmm"})
_KEEP_ERROR = _DIFFERENCES | {"to_copy", "clone", "index", "gather", "mul", "div", "neg", "sum", "mean"}
_DIVISIONS = frozenset({"div", "reciprocal", "remainder", "fmod"})
_COUNTS = ("sum", "count_nonzero")
_INDEXING = {"index", "index_put", "index_select", "gather", "masked_select", "nll_loss"}
_SELECTING = _INDEXING | {"where", "masked_fill", "nan_to_num", "nansum", "nanmean"}
_PROBABILITIES = {
    "softmax": "take log_softmax of the logits (or pass them to cross_entropy) instead of going through softmax",
    "sigmoid": "use logsigmoid or binary_cross_entropy_with_logits on the logits instead of going through sigmoid",
    "exp": "stay in log space, with logsumexp or log_softmax, instead of going through exp",
    "prod": "add logarithms instead of multiplying probabilities",
    "tanh": "work with the value before tanh: log(1 - tanh(x)**2) is 2 * (log(2) - x - softplus(-2 * x))",
}
_KEEP_POSITIVE = "keep the argument positive, with clamp_min(eps) or softplus, or mask those elements first"
_CLAMP_TO_UNIT = "clamp the argument to [-1 + eps, 1 - eps]; rounding can take a cosine past 1"
_DOMAINS = {
    **dict.fromkeys(["log", "log2", "log10", "rsqrt"], ("x > 0", _KEEP_POSITIVE)),
    **dict.fromkeys(["acos", "asin"], ("-1 <= x <= 1", _CLAMP_TO_UNIT)),
    **dict.fromkeys(["atanh", "erfinv"], ("-1 < x < 1", _CLAMP_TO_UNIT)),
    **dict.fromkeys(["lgamma", "digamma"], ("x other than 0, -1, -2...", _KEEP_POSITIVE)),
    "sqrt": ("x >= 0", "clamp the argument with clamp_min(eps); rounding can take a variance or a distance below 0"),
    "log1p": ("x > -1", "keep the argument above -1 with clamp_min, and check the data for negative counts"),
    "pow": ("a base >= 0 (> 0 for a negative power)", "clamp the base with clamp_min(eps), or use sign(x) * abs(x)**p"),
    "acosh": ("x >= 1", "clamp the argument with clamp_min(1 + eps)"),
    "logit": ("0 < x < 1", "pass eps to logit"),
    "xlogy": ("y > 0 wherever x is not 0", "clamp y with clamp_min(eps), or work with log-probabilities"),
}
_BOUNDS = {"log1p": (-1.0, math.inf), "acosh": (1.0, math.inf), "logit": (0.0, 1.0)}
_BOUNDS |= dict.fromkeys(["log", "log2", "log10", "sqrt", "rsqrt", "pow"], (0.0, math.inf))
_BOUNDS |= dict.fromkeys(["acos", "asin", "atanh", "erfinv"], (-1.0, 1.0))
_SMOOTH_FORMS = {
    **dict.fromkeys(["sqrt", "pow", "rsqrt"], "add eps inside the root, as in sqrt(x + EPS), or use vector_norm"),
    **dict.fromkeys(["acos", "asin", "atanh"], "clamp the argument to [-1 + eps, 1 - eps] first"),
    **dict.fromkeys(["std", "std_mean"], "write it as (x.var() + eps).sqrt()"),
    **dict.fromkeys(["atan2", "angle"], "add eps to the second argument, or mask points at the origin first"),
    "linalg_eigh": "eigenvectors have no derivative at repeated eigenvalues: use eigvalsh, or add jitter",
    "linalg_svd": "singular vectors have no derivative at repeated singular values: use svdvals, or add jitter",
    "logsumexp": "leave rows that are all -inf out, or mask with a finite value such as finfo.min",
}


@dataclass(frozen=True)
class Explanation:
    kind: str
    cause: str
    advice: str | None
    about_records: str | None = None  # why no sample is to be named


def suggestion(advice: str | None) -> str | None:
    return advice and f"{UNTRIED}: {advice}"


class MatchContext:
    """What the rules here, and the matchers of the stable forms, may look at."""

    def __init__(self, origin: Origin, forward: Value, finite_in: tuple[str, ...], *, is_hidden: bool) -> None:
        self.origin, self.value, self.evidence = origin, origin.value, origin.evidence
        self.forward = forward  # the operator as it ran in the forward pass, also when its derivative is the culprit
        self.finite_in = finite_in
        self.is_hidden = is_hidden  # the loss never showed the value, which came back in the gradients
        self.hider = origin.hidden_in.site if origin.hidden_in else None
        mask = origin.misused_mask
        self.from_mask = f", from {mask.value.name or mask.value.site}" if mask else ""
        self.is_derivative = forward is not origin.value
        name = self.value.op or self.value.kernel
        self.in_own_derivative = self.value.site is not None and self.value.site.in_derivative
        self.op = f"the derivative of {name}" if self.is_derivative else name
        if self.in_own_derivative:
            self.op = f"{name} in a custom backward or hook"
        self.call = f"{self.value.kernel}({', '.join(map(number, self.evidence.arguments))})"
        has_arguments = self.evidence.arguments and not self.is_derivative
        self.seen = f"{self.call if has_arguments else self.op} is {self.evidence.worst}"
        has_poles = forward.kernel in _DOMAINS or forward.kernel in _DIVISIONS or self.is_derivative
        at_edge = not self.evidence.arguments or any(abs(argument) in (0, 1) for argument in self.evidence.arguments)
        self.at_a_pole = has_poles and at_edge and self.evidence.exact is None  # no dtype has a finite value there

    @functools.cached_property
    def explanation(self) -> Explanation:
        unknown = Explanation("unknown", f"{self.seen}, for no reason that is known here", None)
        plain = next(filter(None, (rule(self) for rule in RULES)), unknown)
        if not self.is_hidden:
            return plain
        cause = f"{plain.cause}; {self.hider} hides it" if self.hider else f"{plain.cause}; it is left out of the loss"
        cause += ", and the backward pass multiplies it by that element's zero gradient, giving NaN"
        if not self.is_selected_away():
            return replace(plain, cause=cause)
        kind = plain.kind if plain.kind.endswith("underflow") or self.value.phase == "input" else "discarded_branch"
        advice = "mask before the operator, not after it: f(torch.where(keep, x, safe_value)), or f(x[keep])"
        return replace(plain, kind=kind, cause=cause, advice=f"{advice}; or {plain.advice}" if plain.advice else advice)

    def is_selected_away(self) -> bool:
        """Whether the step leaves the elements out on purpose, as against losing them in arithmetic."""
        return self.hider is None or self.hider.op in _SELECTING or has_word(self.hider.op, "clamp")

    def is_independent_of_weights(self) -> bool:
        if not self.value.kernel:
            return self.value.phase == "input"
        forward, kind = self.forward, self.explanation.kind
        if kind == "overflow" and self.value.dtype.itemsize < 4:  # the dtype is at fault, or else an extreme sample
            return False
        if kind in ("empty_reduction", "ctc_lengths", "masked_softmax"):  # a mask, a label or a length is what fails
            mask = self.origin.misused_mask.value if self.origin.misused_mask else forward
            return not (forward.weights_select or mask.weights_select)
        return not self.deciding().from_weights

    def deciding(self) -> Lineage:
        """That of the arguments on which it depends whether the operator fails."""
        forward = self.forward
        if forward.kernel == "lift_fresh":  # a constant, which some mask may have put in place
            forward = next((value for value in self.origin.carried_by if value.kernel == "index_put"), forward)
        if forward.kernel == "div" and self.explanation.kind != "overflow":
            if self.evidence.divides_by_a_number and not self.is_derivative:
                return Lineage()
            return Lineage.joined(forward.lineages[-1:])
        return self.selection() or Lineage.joined(forward.lineages)

    def selection(self) -> Lineage | None:
        """That of the mask, the indices or the labels that leave nothing to reduce."""
        lineages = self.value.lineages
        if self.evidence.empty_reduction is not None:
            emptied_by = next((lineage.emptied_by for lineage in lineages if lineage.emptied_by), None)
            return emptied_by or (lineages[1] if _is_nll_loss(self.value.kernel) else None)
        if self.value.kernel != "div" or self.is_derivative or self.evidence.arguments != (0, 0) or len(lineages) != 2:
            return None
        total, count = lineages
        if _is_nll_loss(total.kernel):  # as in transformers, which counts the labels before the step
            losses = (value for value in self.value.ancestors(_KEEP_ZERO) if _is_nll_loss(value.kernel))
            return next((loss.lineages[1] for loss in losses), count)
        is_a_count = count.kernel in _COUNTS and (not count.from_weights or len(self.value.operands) == 1)
        return count if is_a_count and total.kernel == "sum" else None

    def has_rows_of_samples(self) -> bool:
        """What is computed from the weights alone may have as many rows as the batch by chance."""
        lineage = Lineage.joined((self.value if self.in_own_derivative else self.forward).lineages)
        return lineage.from_data or not lineage.from_weights

    def infinite_parameter(self) -> str | None:
        """The name of one whose -inf has become the zero, or the fully masked row, that the operator failed on."""
        if self.at_a_pole or self.evidence.masked_rows:
            for value in self.forward.ancestors(_KEEP_ZERO | {"exp", "softplus", "sigmoid"}, 4):
                explains = not self.evidence.masked_rows or not value.range.has_finite
                if value.phase == "parameter" and value.range.worst == "-inf" and explains:
                    return value.name
        return None

    def lost_eps(self) -> tuple[Value, float, float] | None:
        """The operator that applies an eps which its dtype cannot hold, that eps, and what it is rounded to."""
        for value in [self.forward, *self.forward.ancestors(_KEEP_ZERO)]:
            guards = value.kernel in ("add", "sub", "rsub") or has_word(value.kernel, "clamp") or _is_norm(value)
            for scalar in value.scalars if guards else ():
                stored = torch.tensor(scalar, dtype=value.dtype).item()
                if stored != scalar and abs(stored) in (0, 1):  # eps rounds to 0, or 1 - eps and 1 + eps round to 1
                    return value, scalar, stored
        return None

    def far_outside(self) -> float | None:
        """The argument that lies farthest outside the operator's domain, if rounding cannot account for it."""
        value = self.value
        is_nan_result = self.evidence.worst == "nan" and value.phase != "backward"
        if not is_nan_result or value.kernel not in _BOUNDS or not value.operands:
            return None
        (low, high), found = _BOUNDS[value.kernel], value.operands[0].range
        below, above = low - found.low, found.high - high
        if not found.has_finite or max(below, above) <= rounding_slack(value):
            return None
        return found.low if below > above else found.high


def coarsest_dtype(value: Value) -> torch.dtype:
    """Of the dtypes that an operator's argument has lately been through."""
    dtypes = {value.dtype, *(ancestor.dtype for ancestor in value.ancestors(_KEEP_ERROR, 4))}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def rounding_slack(value: Value) -> float:
    """How far rounding can take the argument of this operator past the edge of its domain."""
    scale = 1.0
    if _BOUNDS.get(value.kernel) == (0, math.inf) and value.operands:
        scale = min(value.operands[0].range.peak, 1.0)
        for difference in value.ancestors(_KEEP_ERROR, 4):  # it is as wrong as the two terms that cancel in it
            peaks = [operand.range.peak for operand in difference.operands]
            if difference.kernel in ("addmm", "baddbmm"):
                scale = max([scale, *peaks[:1]])
            elif difference.kernel in _DIFFERENCES:
                scale = max(scale, min(peaks if len(peaks) > 1 else [*peaks, *map(abs, difference.scalars or [1.0])]))
    # Sums of many terms are kept in float32, and so add up their errors only where the result is float32 too.
    dtype = coarsest_dtype(value)
    return (4 if dtype.itemsize < 4 else 64) * torch.finfo(dtype).eps * scale


def explain_bad_tensor(
    phase: str,
    name: str,
    dtype: torch.dtype,
    worst: str,
    count: int,
    rows: tuple[int, ...],
    pattern: InputPattern | None = None,
) -> Explanation:
    held = f"{name} ({dtype_name(dtype)}) held {counted(count, f'{worst} value')} when the step began"
    if pattern is not None:
        return _explain_pattern(held, name, pattern)
    if phase == "input":
        advice = "repair or remove these samples in the dataset; if NaN marks a missing value, select around it first"
        if worst != "nan" and dtype == torch.float16:
            advice += "; data beyond 65,504 becomes inf when it is cast to float16, so normalise it before"
        return Explanation("bad_data", held, advice)
    advice = "check how it is initialised or loaded (torch.empty leaves arbitrary bits), and what else writes to it"
    if phase == "parameter" and worst == "-inf":
        advice = STARTS_AT_MINUS_INFINITY
    return Explanation("bad_state", f"{held}, first in row {rows[0]}" if rows else held, advice)


def _explain_pattern(held: str, name: str, pattern: InputPattern) -> Explanation:
    if pattern.mask is not None:
        cause = f"{held}, exactly where {pattern.mask} marks padding or a missing value. A mask does not remove a NaN"
        advice = f"fill those positions of {name} with 0 in the collate_fn, or with torch.where before the first layer"
        return Explanation(
            "masked_value_used", f"{cause}: 0 x NaN is NaN", advice, "none is named: the values are masked"
        )
    columns = f"{'column' if len(pattern.columns) == 1 else 'columns'} {listed(pattern.columns)}"
    advice = (
        "check the preprocessing of those columns: a scaler divides a constant column by a deviation of 0, and one "
        "NaN in the data that it was fitted on spoils a whole column. Leave such columns unscaled, or drop them"
    )
    cause = f"{held}. Every sample of the batch has them in {columns} of dimension {pattern.dim}"
    return Explanation("bad_data", cause, advice, "none is named: all have the same bad columns")


def _bad_tensor(ctx: MatchContext) -> Explanation | None:
    if (name := ctx.value.name) is None:
        return None
    worst, count, pattern = ctx.evidence.worst, ctx.evidence.count, ctx.evidence.pattern
    return explain_bad_tensor(ctx.value.phase, name, ctx.value.dtype, worst, count, ctx.origin.rows, pattern)


def _assigned(ctx: MatchContext) -> Explanation | None:
    """``x[mask] = inf``, which is also how ``torch.distributions`` answers a probability of 0."""
    if ctx.value.kernel != "lift_fresh" or ctx.op != "index_put" or ctx.origin.is_intended:
        return None
    tested = next((value.selected_by for value in ctx.origin.carried_by if value.kernel == "index_put"), None)
    if tested is None or not (rounded := _rounded_probability(tested)):
        return _python_number(ctx)
    advice = "compute this term from log-probabilities, or leave it out while its weight is 0: 0 * inf is NaN"
    return Explanation("probability_underflow", f"{ctx.evidence.worst} is written where {rounded}", advice)


def _outside_torch(ctx: MatchContext) -> Explanation | None:
    site, worst = ctx.value.site, ctx.evidence.worst
    if ctx.value.kernel not in ("", "lift_fresh") or ctx.origin.is_intended:
        return None
    if ctx.value.op == CUSTOM_KERNEL:
        cause = f"no torch operator wrote the {worst} into the tensor that this line allocates"
        advice = "check the kernel that fills it, and that it writes every element: torch.empty leaves arbitrary bits"
        return Explanation("outside_torch", f"{cause}, and no other tensor of that code held a fault", advice)
    reader = f", and {site} was the first to read it" if site else ""
    advice = "check what made that tensor: NumPy or Python code, a custom kernel, torch.empty, or an earlier step"
    return Explanation("outside_torch", f"no torch operator of this step wrote the {worst}{reader}", advice)


def _ctc_lengths(ctx: MatchContext) -> Explanation | None:
    advice = "filter such samples or downsample the input less; zero_infinity=True leaves them out of the loss"
    return Explanation("ctc_lengths", ctx.evidence.ctc_lengths, advice) if ctx.evidence.ctc_lengths else None


def _masked_softmax(ctx: MatchContext) -> Explanation | None:
    rows, mask = ctx.evidence.masked_rows, ctx.origin.misused_mask
    if not rows and not (mask and has_word(ctx.value.kernel, "attention")):
        return None
    what = f"{counted(rows, 'row')} of the softmax" if rows else "a row of the attention"
    advice = "keep at least one position of each row unmasked (drop sequences that are all padding), or mask with "
    advice += "torch.finfo(dtype).min and zero those rows afterwards"
    return Explanation("masked_softmax", f"{what} held nothing but -inf{ctx.from_mask}", advice)


def _empty_reduction(ctx: MatchContext) -> Explanation | None:
    selection, why = ctx.selection(), ctx.evidence.empty_reduction
    if why is None and selection is None:
        return None
    is_of_labels = why is None and _is_nll_loss(ctx.value.lineages[0].kernel)
    why = why or f"a {'summed cross-entropy' if is_of_labels else 'sum over nothing'} is divided by a count of 0"
    advice = "take the sum and divide it by count.clamp_min(1), or leave the term out when there is nothing to reduce"
    if ctx.value.kernel in VARIANCES:
        advice = "pass correction=0, or set drop_last=True if a short last batch is the reason"
    if selection is not None and selection.from_weights:
        why += "; the selection is computed from the model's own output"
    elif selection is not None and selection.fields:
        fields = listed(sorted(selection.fields), most=3)
        why += f"; the selection comes from {fields}"
        advice = f"check {fields}. Only if other batches do select something, {advice}"
    if is_of_labels:
        advice = "give each batch a label that is not ignored (-100); truncation may have cut the answer off"
    return Explanation("empty_reduction", f"{ctx.op} is {ctx.evidence.worst}: {why}", advice)


def _masked_value_used(ctx: MatchContext) -> Explanation | None:
    if not ctx.origin.misused_mask and not (ctx.evidence.worst == "nan" and any(map(math.isinf, ctx.value.scalars))):
        return None
    cause = f"{ctx.seen}, because it computes with a deliberate infinity{ctx.from_mask}"
    advice = "select the unmasked elements before this operator, or mask with a finite value such as finfo(dtype).min"
    return Explanation("masked_value_used", cause, f"{advice}; a target must not be a masked class")


def _constant(ctx: MatchContext) -> Explanation | None:
    is_constant = ctx.origin.is_intended or not all(map(math.isfinite, ctx.value.scalars))
    return _python_number(ctx) if is_constant and not _is_norm(ctx.value) else None


def _python_number(ctx: MatchContext) -> Explanation:
    cause = f"{ctx.op} was given {ctx.evidence.worst} as a Python number, and nothing masks it afterwards"
    return Explanation("constant", cause, "use a finite value, or leave these elements out of the loss")


def _far_outside(ctx: MatchContext) -> Explanation | None:
    """A clamp would hide the mistake, and can leave a finite loss of 1e14."""
    if (argument := ctx.far_outside()) is None:
        return None
    source, domain = _source_of_argument(ctx.value), _DOMAINS[ctx.value.kernel][0]
    cause = f"{ctx.seen}: it needs {domain}, and {number(argument)} is too far outside for rounding"
    advice = "correct the formula or the data that gives this argument; forcing it into range would hide the mistake"
    if source and source.name:
        cause += f". The argument comes from {source.name}"
        advice = f"find out why {source.name} holds such values; forcing them into range would hide the mistake"
    elif source and (site := source.site):
        cause += f". The argument comes from {site}" + (f": {quoted(site.source)}" if site.source else "")
        advice = f"check the formula, from {site} on; forcing its result into range would hide the mistake"
    if source and not source.name and any(source.from_weights):
        cause += ". It is computed from the weights"
    return Explanation("domain", cause, advice)


def _source_of_argument(value: Value) -> Value | None:
    """Where the operator's first argument came from: a named tensor, or the last operator on another line."""
    found = value.operands[0].producer
    line = value.site and (value.site.file, value.site.line)
    while not found.name and (found.kernel == "to_copy" or found.site and (found.site.file, found.site.line) == line):
        if (largest := found.largest_operand) is None:
            return None
        leaves_the_weights = largest.producer.name is not None or not any(largest.producer.from_weights)
        if any(found.from_weights) and len(found.operands) > 1 and leaves_the_weights:
            break  # here the weights meet another tensor, and neither holds the result
        found = largest.producer
    return found


def _lost_eps(ctx: MatchContext) -> Explanation | None:
    normalises = _is_norm(ctx.forward) and ctx.evidence.worst == "nan"
    if not ctx.at_a_pole and not normalises or not (found := ctx.lost_eps()):
        return None
    value, scalar, stored = found
    dtype, limits = dtype_name(value.dtype), torch.finfo(value.dtype)
    advice = f"use an eps that {dtype} can hold: at least {number(limits.eps if stored else limits.tiny)}"
    advice = f"compute this in float32, or {advice}" if value.dtype.itemsize < 4 else advice
    cause = f"{ctx.seen}: {scalar!r} in {value.site} rounds to {stored:g} in {dtype}"
    return Explanation("eps_underflow", cause, advice)


def _certain_event(ctx: MatchContext) -> Explanation | None:
    """``log(1 - exp(x))`` at 0, as in an odds ratio."""
    if not ctx.at_a_pole or ctx.forward.kernel not in ("log", "log1p"):
        return None
    for difference in ctx.forward.ancestors(MOVES, 3):
        for value in difference.ancestors(MOVES, 3) if difference.kernel in ("rsub", "sub", "neg") else ():
            if value.kernel in ("exp", "expm1") and value.operands and value.operands[0].range.high == 0:
                cause = f"{ctx.seen}: {value.site} was given a log-probability of exactly 0, so 1 - exp(x) is 0"
                advice = "keep the log-probability below 0, as in torch.log(-torch.expm1(x.clamp(max=-1e-7)))"
                return Explanation("probability_underflow", cause, advice)
    return None


def rounded_to_zero(call: Value) -> str | None:
    """Which positive function, on the way to the arguments of this call, has given 0."""
    for value in call.ancestors(_KEEP_ZERO | {"sum", "div"}):
        if value.kernel in ("exp", "softplus", "sigmoid", "softmax") and value.range.low == 0:
            return f"{value.site} was rounded to exactly 0 in {dtype_name(value.dtype)}"
    return None


def _lost_probability(ctx: MatchContext) -> Explanation | None:
    for value in ctx.forward.ancestors(_KEEP_ZERO | {"sum", "div"}):
        if ctx.at_a_pole and (rounded := _rounded_probability(value)):
            return Explanation("probability_underflow", f"{ctx.seen}: {rounded}", _PROBABILITIES[value.kernel])
    return None


def _rounded_probability(value: Value) -> str | None:
    if value.kernel not in _PROBABILITIES or any(operand.range.worst for operand in value.operands):
        return None
    has_zero, has_one = value.range.low == 0, value.range.high == 1
    rounds_to_one = has_one and all(operand.range.high < 0 for operand in value.operands)
    is_rounded = {"tanh": value.range.peak == 1, "exp": has_zero or rounds_to_one, "prod": has_zero}
    if not is_rounded.get(value.kernel, has_zero or has_one):
        return None
    return f"{value.site} was rounded to exactly {0 if has_zero else 1} in {dtype_name(value.dtype)}"


def _overflow(ctx: MatchContext) -> Explanation | None:
    exact, dtype = ctx.evidence.exact, ctx.value.dtype
    kernel = (ctx.value if ctx.in_own_derivative else ctx.forward).kernel
    if exact is None and kernel not in MATMULS | {"exp", "exp2", "expm1", "sinh", "cosh", "prod", "cumprod"}:
        return None
    limit = f"{dtype_name(dtype)} ends at {number(torch.finfo(dtype).max)}"
    if exact is None:
        cause = f"{ctx.seen}, and {limit}"
    elif exact > torch.finfo(dtype).max:
        cause = f"the result of {ctx.op} would reach {number(exact)}, and {limit}"
    else:
        cause = f"{ctx.op} is finite in a wider dtype, so a value inside it leaves the range; {limit}"
    multiplies_activations = kernel in ("mm", "bmm", "baddbmm", "dot") and ctx.op.rpartition(" ")[2] != "linear"
    if kernel in ("exp", "exp2", "expm1"):
        advice = "use logsumexp, log_softmax or softplus, subtract the maximum first, or clamp the exponent"
    elif multiplies_activations or has_word(kernel, "attention"):
        advice = "scale before the product, as in (q * scale) @ k, or normalise its inputs"
    elif kernel in MATMULS:
        advice = "normalise this layer's input" + (", or run the layer in float32" if dtype.itemsize < 4 else "")
    elif kernel in _DIVISIONS:
        advice = "keep the denominator away from zero with clamp_min(eps)"
    elif kernel in ("sum", "pow", "mul", "mse_loss", "linalg_vector_norm", "var", "cumsum"):
        advice = "scale the values down before they are squared or summed"
        advice += ", or call .float() on them first" if dtype.itemsize < 4 else ""
    else:
        advice = "normalise or clamp the values that reach this operator"
    return Explanation("overflow", cause, advice)


def _underflow(ctx: MatchContext) -> Explanation | None:
    if not ctx.at_a_pole or not ctx.finite_in:
        return None
    cause = f"{ctx.seen}: its argument was rounded to that value, for the step is finite in {ctx.finite_in[0]}"
    advice = "compute the argument in float32 (call .float() before squaring or subtracting), and guard it with an eps"
    return Explanation("underflow", cause, advice)


def _singular_derivative(ctx: MatchContext) -> Explanation | None:
    if ctx.value.phase != "backward":
        return None
    if ctx.in_own_derivative:
        cause = f"{ctx.call} is {ctx.evidence.worst} in the custom backward or hook of {ctx.forward.site}"
        return Explanation("singular_derivative", cause, "guard this line with an eps or a mask, as the forward is")
    advice = _SMOOTH_FORMS.get(ctx.forward.kernel, "keep the argument away from that point with an eps")
    advice = advice.replace("EPS", _negligible_eps(ctx.forward))
    advice += ". Masking the result afterwards does not help, since 0 x inf is NaN"
    return Explanation("singular_derivative", f"{ctx.seen}, though its value is finite", advice)


def _negligible_eps(root: Value) -> str:
    """Far below what the line has seen: a usual eps is larger than all of Adam's second moments."""
    limits, peak = torch.finfo(root.dtype), root.operands[0].range.peak if root.operands else 0.0
    return f"1e{math.ceil(math.log10(max(min(peak, 1.0) * limits.eps**2, limits.tiny)))}"


def _domain(ctx: MatchContext) -> Explanation | None:
    domain, advice = _DOMAINS.get(ctx.value.kernel, (None, None))
    return Explanation("domain", f"{ctx.seen}: it needs {domain}", advice) if domain else None


def _division_by_zero(ctx: MatchContext) -> Explanation | None:
    value, arguments = ctx.value, ctx.evidence.arguments
    if value.kernel not in _DIVISIONS and not _is_norm(value):
        return None
    cause = f"{number(arguments[0])}/0 is {ctx.evidence.worst}" if arguments[1:2] == (0,) else ctx.seen
    if ctx.evidence.divides_by_a_number:
        advice = "check the size or the count that this line divides by, and use max(count, 1) if it may be 0"
        return Explanation("division_by_zero", f"{cause}; the denominator is the Python number 0", advice)
    is_an_operand = len(value.operands) == len(value.lineages)  # integers are not among the operands
    name = value.operands[-1].producer.name if value.operands and is_an_operand else None
    if not _is_norm(value) and (source := name or value.lineages and value.lineages[-1].maker):
        cause += f"; the denominator comes from {source}"
    return Explanation("division_by_zero", cause, "add an eps to the denominator, or give it a floor with clamp_min")


def _is_nll_loss(kernel: str) -> bool:
    return kernel.startswith("nll_loss")


def _is_norm(value: Value) -> bool:
    return has_word(value.kernel, "norm", "renorm")


RULES: tuple[Callable[[MatchContext], Explanation | None], ...] = (
    *(_bad_tensor, _assigned, _outside_torch),  # no operator computed the value
    *(_ctc_lengths, _masked_softmax, _empty_reduction, _masked_value_used, _constant, _far_outside),  # wrong arguments
    *(_lost_eps, _certain_event, _lost_probability, _overflow, _underflow),  # the dtype is too narrow
    *(_singular_derivative, _domain, _division_by_zero),  # the function has no finite value there
)
