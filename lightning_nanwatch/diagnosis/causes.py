"""From evidence to a cause and advice. A new cause is one rule in ``RULES``; the first that applies is taken."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.diagnosis.custom_kernels import CUSTOM_KERNEL
from lightning_nanwatch.diagnosis.evidence import SPREADS, farthest, has_word, is_far_outside, so_many, source_of
from lightning_nanwatch.diagnosis.graph import Evidence, Origin, Value
from lightning_nanwatch.diagnosis.origins import PRODUCTS
from lightning_nanwatch.numerics.value_range import dtype_name, number

MOVES = frozenset({"to_copy", "clone", "copy", "index", "index_select", "gather", "masked_select", "unsafe_view"})
_KEEP_ZERO = MOVES | {"add", "sub", "rsub", "neg", "mul", "abs", "sqrt", "pow", "clamp", "clamp_min", "clamp_max"}
_PROBABILITIES = {
    "softmax": "take log_softmax of the logits (or pass them to cross_entropy) instead of going through softmax",
    "sigmoid": "use logsigmoid or binary_cross_entropy_with_logits on the logits instead of going through sigmoid",
    "exp": "stay in log space, with logsumexp or log_softmax, instead of going through exp",
    "prod": "add logarithms instead of multiplying probabilities",
    "tanh": "work with the value before tanh: log(1 - tanh(x)**2) is 2 * (log(2) - x - softplus(-2 * x))",
}
_POSITIVE = "x > 0", "keep the argument positive, with clamp_min(eps) or softplus, or mask those elements first"
_NOT_NEGATIVE = "x >= 0", "clamp the argument with clamp_min(eps); rounding can take a variance or a distance below 0"
_UNIT = "-1 <= x <= 1", "clamp the argument to [-1 + eps, 1 - eps]; rounding can take a cosine past 1"
_DOMAINS = {
    **dict.fromkeys(["log", "log2", "log10", "rsqrt"], _POSITIVE),
    **dict.fromkeys(["acos", "asin"], _UNIT),
    "sqrt": _NOT_NEGATIVE,
    "log1p": ("x > -1", "keep the argument above -1 with clamp_min, and check the data for negative counts"),
    "pow": ("a base >= 0 (> 0 for a negative power)", "clamp the base with clamp_min(eps), or use sign(x) * abs(x)**p"),
    "atanh": ("-1 < x < 1", _UNIT[1]),
    "erfinv": ("-1 < x < 1", _UNIT[1]),
    "acosh": ("x >= 1", "clamp the argument with clamp_min(1 + eps)"),
    "logit": ("0 < x < 1", "pass eps to logit"),
    "xlogy": ("y > 0 wherever x is not 0", "clamp y with clamp_min(eps), or work with log-probabilities"),
    "lgamma": ("x other than 0, -1, -2...", _POSITIVE[1]),
    "digamma": ("x other than 0, -1, -2...", _POSITIVE[1]),
}
_DIVISIONS = frozenset({"div", "reciprocal", "remainder", "fmod"})
_SMOOTH_FORMS = {
    **dict.fromkeys(["sqrt", "pow", "rsqrt"], "add eps inside the root, as in sqrt(x + 1e-8), or use vector_norm"),
    **dict.fromkeys(["acos", "asin", "atanh"], "clamp the argument to [-1 + eps, 1 - eps] first"),
    **dict.fromkeys(["std", "std_mean"], "write it as (x.var() + eps).sqrt()"),
    **dict.fromkeys(["atan2", "angle"], "add eps to the second argument, or mask points at the origin first"),
    "linalg_eigh": "eigenvectors have no derivative at repeated eigenvalues: use eigvalsh, or add jitter",
    "linalg_svd": "singular vectors have no derivative at repeated singular values: use svdvals, or add jitter",
    "logsumexp": "leave rows that are all -inf out, or mask with a finite value such as finfo.min",
}
_SELECTING = frozenset(
    {"where", "index", "masked_select", "masked_fill", "gather", "nan_to_num", "index_select", "nll_loss"}
    | {"index_put", "nansum", "nanmean"}
)
STARTS_AT_MINUS_INFINITY = (
    "initialise it with a finite value (the log of 0 is -inf), or keep it in a buffer if it is meant as a mask"
)
_MASK_FIRST = "mask before the operator, not after it: f(torch.where(keep, x, safe_value)), or f(x[keep])"


@dataclass(frozen=True)
class Clues:
    """What the rules may look at."""

    origin: Origin
    forward: Value
    """The operator as it ran in the forward pass, also when its derivative is the culprit."""
    finite_in: tuple[str, ...]

    @property
    def value(self) -> Value:
        return self.origin.value

    @property
    def evidence(self) -> Evidence:
        return self.origin.evidence

    @property
    def op(self) -> str:
        name = self.value.site.op if self.value.site else self.value.kernel
        return name if self.forward is self.value else f"the derivative of {name}"

    @property
    def seen(self) -> str:
        """What the operator did, at the first bad element where that can be told."""
        arguments = ", ".join(map(number, self.evidence.arguments))
        if arguments and self.forward is self.value:
            return f"{self.value.kernel}({arguments}) is {self.evidence.worst}"
        return f"{self.op} is {self.evidence.worst}"

    @property
    def at_a_pole(self) -> bool:
        """Whether the operator met an exact zero, or the like, where it has no finite value in any dtype."""
        poles = self.forward.kernel in _DOMAINS or self.forward.kernel in _DIVISIONS or self.forward is not self.value
        edge = not self.evidence.arguments or any(abs(argument) in (0, 1) for argument in self.evidence.arguments)
        return poles and edge and self.evidence.exact is None


@dataclass(frozen=True)
class Explanation:
    kind: str
    cause: str
    advice: str | None


def explain(clues: Clues) -> Explanation:
    for rule in RULES:
        if explanation := rule(clues):
            return explanation
    return Explanation("unknown", f"{clues.seen}, for no reason that is known here", None)


def behind_a_mask(clues: Clues, plain: Explanation) -> Explanation:
    """The explanation for a value that the loss never showed, and that came back in the gradients."""
    hider = clues.origin.hidden_in.site if clues.origin.hidden_in else None
    where = f"{hider} hides it" if hider else "it is left out of the loss"
    cause = f"{plain.cause}; {where}, and the backward pass multiplies it by that element's zero gradient, giving NaN"
    if not is_selected_away(clues.origin):
        return Explanation(plain.kind, cause, plain.advice)
    kind = plain.kind if plain.kind.endswith("underflow") or plain.kind == "bad_data" else "discarded_branch"
    return Explanation(kind, cause, "; or ".join(filter(None, [_MASK_FIRST, plain.advice])))


def is_selected_away(origin: Origin) -> bool:
    """Whether the step leaves the elements out on purpose, as against losing them in arithmetic."""
    hider = origin.hidden_in.site if origin.hidden_in else None
    return hider is None or hider.op in _SELECTING or has_word(hider.op, "clamp")


def infinite_parameter(clues: Clues) -> str | None:
    """The name of one whose -inf has become the zero, or the fully masked row, that the operator failed on."""
    if not clues.at_a_pole and not clues.evidence.masked_rows:
        return None
    way = clues.forward.ancestors(_KEEP_ZERO | {"exp", "softplus", "sigmoid"}, 4)
    found = (each for each in way if each.phase == "parameter" and each.span.worst == "-inf")
    return next((each.name for each in found if not clues.evidence.masked_rows or not each.span.has_finite), None)


def lost_eps(clues: Clues) -> tuple[Value, float] | None:
    """The operator that applies an eps which its dtype cannot hold, and that eps."""
    for value in [clues.forward, *clues.forward.ancestors(_KEEP_ZERO)]:
        guards = value.kernel in ("add", "sub", "rsub") or has_word(value.kernel, "clamp") or _is_norm(value.kernel)
        for scalar in value.scalars if guards else ():
            stored = torch.tensor(scalar, dtype=value.dtype).item()
            # Either eps itself rounds to 0, or 1 - eps and 1 + eps round to 1.
            if stored != scalar and abs(stored) in (0, 1):
                return value, scalar
    return None


def _outside_tensor(clues: Clues) -> Explanation | None:
    value, evidence = clues.value, clues.evidence
    if value.name is None:
        return None
    return outside_tensor(value.phase, value.name, value.dtype, evidence.worst, evidence.count, clues.origin.rows)


def outside_tensor(
    phase: str, name: str, dtype: torch.dtype, worst: str, count: int, rows: tuple[int, ...]
) -> Explanation:
    """The explanation for a tensor that was non-finite before the step read it."""
    held = f"{name} ({dtype_name(dtype)}) held {so_many(count, f'{worst} value')} when the step began"
    if phase == "input":
        advice = "repair or remove these records in the dataset; if NaN marks a missing value, select around it first"
        if worst != "nan" and dtype == torch.float16:
            advice += "; data beyond 65,504 becomes inf when it is cast to float16, so normalise it before"
        return Explanation("bad_data", held, advice)
    held += f", first in row {rows[0]}" if rows else ""
    advice = "check how it is initialised or loaded (torch.empty leaves arbitrary bits), and what else writes to it"
    if phase == "parameter" and worst == "-inf":
        advice = STARTS_AT_MINUS_INFINITY
    return Explanation("bad_state", held, advice)


def _assigned(clues: Clues) -> Explanation | None:
    """``x[mask] = inf``, which is also how ``torch.distributions`` answers a probability of 0."""
    if clues.value.kernel != "lift_fresh" or clues.op != "index_put" or clues.origin.meant:
        return None
    tested = next((each.selected_by for each in clues.origin.carried_by if each.kernel == "index_put"), None)
    if tested is None or not (rounded := _rounded_probability(tested)):
        return _python_number(clues)
    advice = "compute this term from log-probabilities, or leave it out while its weight is 0: 0 * inf is NaN"
    return Explanation("probability_underflow", f"{clues.evidence.worst} is written where {rounded}", advice)


def _outside_torch(clues: Clues) -> Explanation | None:
    if clues.value.kernel not in ("", "lift_fresh") or clues.origin.meant:
        return None
    if clues.value.site and clues.value.site.op == CUSTOM_KERNEL:
        return Explanation(
            "outside_torch",
            f"no torch operator wrote the {clues.evidence.worst} into the tensor that this line allocates, and no "
            "other tensor of that code held a fault",
            "check the kernel that fills it, and that it writes every element: torch.empty leaves arbitrary bits",
        )
    reader = f", and {clues.value.site} was the first to read it" if clues.value.site else ""
    return Explanation(
        "outside_torch",
        f"no torch operator of this step wrote the {clues.evidence.worst}{reader}",
        "check what made that tensor: NumPy or Python code, a custom kernel, torch.empty, or an earlier step",
    )


def _ctc_lengths(clues: Clues) -> Explanation | None:
    if clues.evidence.lengths is None:
        return None
    advice = "filter such samples or downsample the input less; zero_infinity=True leaves them out of the loss"
    return Explanation("ctc_lengths", clues.evidence.lengths, advice)


def _masked_softmax(clues: Clues) -> Explanation | None:
    rows, mask = clues.evidence.masked_rows, clues.origin.fed_by
    fused = mask is not None and has_word(clues.value.kernel, "attention")
    if not rows and not fused:
        return None
    cause = f"{so_many(rows, 'row')} of the softmax" if rows else "a row of the attention"
    return Explanation(
        "masked_softmax",
        f"{cause} held nothing but -inf{_from(mask)}",
        "keep at least one position of each row unmasked (drop sequences that are all padding), or mask with "
        "torch.finfo(dtype).min and zero those rows afterwards",
    )


def _empty_reduction(clues: Clues) -> Explanation | None:
    if clues.evidence.too_few is None:
        return None
    advice = "take the sum and divide it by count.clamp_min(1), or leave the term out when there is nothing to reduce"
    if clues.value.kernel in SPREADS:
        advice = "pass correction=0, or set drop_last=True if a short last batch is the reason"
    return Explanation("empty_reduction", f"{clues.op} is {clues.evidence.worst}: {clues.evidence.too_few}", advice)


def _masked_value_used(clues: Clues) -> Explanation | None:
    if clues.origin.fed_by is None and not (
        clues.evidence.worst == "nan" and any(map(math.isinf, clues.value.scalars))
    ):
        return None
    return Explanation(
        "masked_value_used",
        f"{clues.seen}, because it computes with a deliberate infinity{_from(clues.origin.fed_by)}",
        "select the unmasked elements before this operator, or mask with a finite value such as finfo(dtype).min; "
        "a target must not be a masked class",
    )


def _constant(clues: Clues) -> Explanation | None:
    if not clues.origin.meant and all(map(math.isfinite, clues.value.scalars)) or _is_norm(clues.value.kernel):
        return None
    return _python_number(clues)


def _python_number(clues: Clues) -> Explanation:
    cause = f"{clues.op} was given {clues.evidence.worst} as a Python number, and nothing masks it afterwards"
    return Explanation("constant", cause, "use a finite value, or leave these elements out of the loss")


def _lost_eps(clues: Clues) -> Explanation | None:
    normalises = _is_norm(clues.forward.kernel) and clues.evidence.worst == "nan"
    if not clues.at_a_pole and not normalises or not (found := lost_eps(clues)):
        return None
    value, scalar = found
    stored, dtype, limits = (
        torch.tensor(scalar, dtype=value.dtype).item(),
        dtype_name(value.dtype),
        torch.finfo(value.dtype),
    )
    advice = f"use an eps that {dtype} can hold: at least {number(limits.eps if stored else limits.tiny)}"
    return Explanation(
        "eps_underflow",
        f"{clues.seen}: {scalar!r} in {value.site} rounds to {stored:g} in {dtype}",
        f"compute this in float32, or {advice}" if value.dtype.itemsize < 4 else advice,
    )


def _far_outside(clues: Clues) -> Explanation | None:
    """A clamp would hide the mistake, and can leave a finite loss of 1e14."""
    if not is_far_outside(clues.origin):
        return None
    source, value = source_of(clues.value), number(farthest(clues.value) or 0.0)
    cause = f"{clues.seen}: it needs {_DOMAINS[clues.value.kernel][0]}, and {value} is too far outside for rounding"
    advice = "correct the formula or the data that gives this argument; forcing it into range would hide the mistake"
    if source is not None and source.name is not None:
        cause += f". The argument comes from {source.name}"
        advice = f"find out why {source.name} holds such values; forcing them into range would hide the mistake"
    elif source is not None and source.site is not None:
        cause += f". The argument comes from {source.site}" + (
            f": {quoted(source.site.source)}" if source.site.source else ""
        )
        advice = f"check the formula, from {source.site} on; forcing its result into range would hide the mistake"
    if source is not None and source.name is None and source.from_weights:
        cause += ". It is computed from the weights"
    return Explanation("domain", cause, advice)


def _lost_probability(clues: Clues) -> Explanation | None:
    if not clues.at_a_pole:
        return None
    for value in clues.forward.ancestors(_KEEP_ZERO | {"sum", "div"}):
        if rounded := _rounded_probability(value):
            return Explanation("probability_underflow", f"{clues.seen}: {rounded}", _PROBABILITIES[value.kernel])
    return None


def _rounded_probability(value: Value) -> str | None:
    if value.kernel not in _PROBABILITIES or any(operand.span.worst for operand in value.operands):
        return None
    rounds_to_one = value.span.high == 1 and all(operand.span.high < 0 for operand in value.operands)
    near = {"tanh": value.span.peak == 1, "exp": value.span.low == 0 or rounds_to_one, "prod": value.span.low == 0}
    if not near.get(value.kernel, value.span.low == 0 or value.span.high == 1):
        return None
    return f"{value.site} was rounded to exactly {0 if value.span.low == 0 else 1} in {dtype_name(value.dtype)}"


def _overflow(clues: Clues) -> Explanation | None:
    exact, dtype, kernel = clues.evidence.exact, clues.value.dtype, clues.forward.kernel
    grows = kernel in ("exp", "exp2", "expm1", "sinh", "cosh", "prod", "cumprod") or kernel in PRODUCTS
    if exact is None and not grows:
        return None
    limit = f"{dtype_name(dtype)} ends at {number(torch.finfo(dtype).max)}"
    if exact is None:
        cause = f"{clues.seen}, and {limit}"
    elif exact > torch.finfo(dtype).max:
        cause = f"the result of {clues.op} would reach {number(exact)}, and {limit}"
    else:
        cause = f"{clues.op} is finite in a wider dtype, so a value inside it leaves the range; {limit}"
    multiplies_activations = kernel in ("mm", "bmm", "baddbmm", "dot") and clues.op.rpartition(" ")[2] != "linear"
    if kernel in ("exp", "exp2", "expm1"):
        advice = "use logsumexp, log_softmax or softplus, subtract the maximum first, or clamp the exponent"
    elif multiplies_activations or has_word(kernel, "attention"):
        advice = "scale before the product, as in (q * scale) @ k, or normalise its inputs"
    elif kernel in PRODUCTS:
        advice = "normalise this layer's input" + (", or run the layer in float32" if dtype.itemsize < 4 else "")
    elif kernel in _DIVISIONS:
        advice = "keep the denominator away from zero with clamp_min(eps)"
    elif kernel in ("sum", "pow", "mul", "mse_loss", "linalg_vector_norm", "var", "cumsum"):
        advice = "scale the values down before they are squared or summed"
        advice += ", or call .float() on them first" if dtype.itemsize < 4 else ""
    else:
        advice = "normalise or clamp the values that reach this operator"
    return Explanation("overflow", cause, advice)


def _underflow(clues: Clues) -> Explanation | None:
    if not clues.at_a_pole or not clues.finite_in:
        return None
    return Explanation(
        "underflow",
        f"{clues.seen}: its argument was rounded to that value, for the step is finite in {clues.finite_in[0]}",
        "compute the argument in float32 (call .float() before squaring or subtracting), and guard it with an eps",
    )


def _singular_derivative(clues: Clues) -> Explanation | None:
    if clues.value.phase != "backward":
        return None
    if clues.value.site and clues.value.site.in_derivative:
        cause = f"{clues.value.kernel}({', '.join(map(number, clues.evidence.arguments))}) is {clues.evidence.worst} "
        cause += f"in the custom backward or hook of {clues.forward.site}"
        return Explanation("singular_derivative", cause, "guard this line with an eps or a mask, as the forward is")
    advice = _SMOOTH_FORMS.get(clues.forward.kernel, "keep the argument away from that point with an eps")
    return Explanation(
        "singular_derivative",
        f"{clues.seen}, though its value is finite",
        f"{advice}. Masking the result afterwards does not help, since 0 x inf is NaN",
    )


def _domain(clues: Clues) -> Explanation | None:
    if clues.value.kernel not in _DOMAINS:
        return None
    domain, advice = _DOMAINS[clues.value.kernel]
    return Explanation("domain", f"{clues.seen}: it needs {domain}", advice)


def _division_by_zero(clues: Clues) -> Explanation | None:
    flat = _is_norm(clues.value.kernel)
    if clues.value.kernel not in _DIVISIONS and not flat:
        return None
    arguments = clues.evidence.arguments
    cause = f"{number(arguments[0])}/0 is {clues.evidence.worst}" if arguments[1:2] == (0,) else clues.seen
    makers = clues.value.operands[-1:]
    cause += "".join(
        f"; the denominator comes from {each.maker.name or each.maker.site}" for each in makers if not flat
    )
    return Explanation("division_by_zero", cause, "add an eps to the denominator, or give it a floor with clamp_min")


def _is_norm(kernel: str) -> bool:
    return has_word(kernel, "norm", "renorm")


def _from(origin: Origin | None) -> str:
    return "" if origin is None else f", from {origin.value.name or origin.value.site}"


RULES: tuple[Callable[[Clues], Explanation | None], ...] = (
    _outside_tensor,
    _assigned,
    _outside_torch,
    _ctc_lengths,
    _masked_softmax,
    _empty_reduction,
    _masked_value_used,
    _constant,
    _far_outside,
    _lost_eps,
    _lost_probability,
    _overflow,
    _underflow,
    _singular_derivative,
    _domain,
    _division_by_zero,
)
