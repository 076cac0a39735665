"""Which calls of a traced failure each stable form might cure. A matcher only proposes: a replay decides."""

from collections.abc import Callable, Collection

from lightning_nanwatch.diagnosis.causes import MOVES, MatchContext
from lightning_nanwatch.diagnosis.graph import Value
from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

_TO_A_LOG = MOVES | {"add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "pow", "sum", "mean", "prod"}
_SQUARES = frozenset({"pow", "linalg_vector_norm", "var", "std", "mse_loss"})
_BACK_IN_RANGE = frozenset({"rsqrt", "sqrt", "div", "reciprocal", "log"})
_SATURATING = frozenset({"minimum", "maximum", "min", "max", "amin", "amax", "relu", "sigmoid", "tanh"})
_ELEMENTWISE = {"exp", "exp2", "expm1", "sinh", "cosh", "rsqrt", "reciprocal", "acosh", "logit", "erfinv", "lgamma"}
_ELEMENTWISE |= {"xlogy", "square", "mul", "div", *log_space.BASES, *functions.ROOTS, *functions.ARCS}

Matches = list[tuple[Value, ...]]  # each has the results of the calls that the form takes, the replaced one first
Matcher = Callable[[MatchContext], Matches]


def log_of(source: str, *through: str) -> Matcher:
    """A logarithm whose argument comes from ``source``, by way of one of ``through`` if there are any."""

    def match(ctx: MatchContext) -> Matches:
        later = ctx.origin.carried_by if ctx.evidence.worst == "inf" else []
        log = next((value for value in (ctx.forward, *later) if value.kernel in log_space.BASES), None)
        if log is None or ctx.far_outside() is not None:
            return []
        path = list(log.ancestors(_TO_A_LOG))
        every = [value for value in path if value.kernel in log_space.SOURCES]
        saturated = [value for value in every if value.range.worst or value.range.low == 0 or value.range.peak == 1]
        sources = {value for value in saturated or every if value.kernel == source}
        between = {value.kernel for value in path if not sources.isdisjoint(value.ancestors(_TO_A_LOG))}
        return [(log, *every)] if sources and (not through or between.intersection(through)) else []

    return match


def either(*alternatives: Matcher) -> Matcher:
    return lambda ctx: [match for matcher in alternatives for match in matcher(ctx)]


def edge_of(kernels: Collection[str]) -> Matcher:
    def match(ctx: MatchContext) -> Matches:
        is_rounding = ctx.far_outside() is None and (ctx.is_derivative or ctx.explanation.kind != "overflow")
        return [(ctx.forward,)] if ctx.forward.kernel in kernels and is_rounding else []

    return match


def derivative_of(*kernels: str) -> Matcher:
    return lambda ctx: [(ctx.forward,)] if ctx.is_derivative and ctx.forward.kernel in kernels else []


def masked_row(ctx: MatchContext) -> Matches:
    is_sum = ctx.forward.op == "logsumexp" and (ctx.is_derivative or ctx.is_hidden)
    return [(ctx.forward,)] if ctx.explanation.kind == "masked_softmax" or is_sum else []


def discarded(ctx: MatchContext) -> Matches:
    """First the failing call alone, then with the products that carry its value on to the mask."""
    forward, hider = ctx.forward, ctx.origin.hidden_in
    if not ctx.is_hidden or forward.op not in _ELEMENTWISE:
        return []
    saturates = hider is not None and hider.kernel in _SATURATING
    if hider is not None and forward.kernel.startswith("exp") and hider.kernel in ("div", "reciprocal"):
        # As in x / (1 + exp(-x)), where the true result and its gradient are too small to tell from 0.
        saturates = hider.kernel != "div" or hider.operands[0].range.peak < (64 if forward.dtype.itemsize < 4 else 1e20)
    products = [value for value in ctx.origin.carried_by if value.op in _ELEMENTWISE]
    return [(forward,), (forward, *products)] if saturates or ctx.is_selected_away() else []


def masked_product(ctx: MatchContext) -> Matches:
    """The loss is NaN because a mask of 0 and 1 is multiplied in, where it was meant to select."""
    if ctx.explanation.kind == "masked_value_used" and not ctx.is_derivative and _may_be_masked(ctx.forward):
        return [(ctx.forward,)]
    product = next(filter(_may_be_masked, ctx.origin.carried_by), None)
    is_elementwise = ctx.forward.op in _ELEMENTWISE - {"mul"}
    return [(ctx.forward, product)] if product and is_elementwise and not ctx.is_hidden else []


def _may_be_masked(product: Value) -> bool:
    """A mask of booleans or integers is not among an operator's operands."""
    if product.kernel != "mul" or product.phase != "forward" or product.range.worst != "nan" or product.scalars:
        return False
    return len(product.operands) == 1 or any((arg.range.low, arg.range.high) == (0, 1) for arg in product.operands)


def lost_eps(ctx: MatchContext) -> Matches:
    found = ctx.lost_eps() if ctx.explanation.kind == "eps_underflow" else None
    return _widened(found[0], ctx.forward) if found else []


def lost_square(ctx: MatchContext) -> Matches:
    if ctx.explanation.kind == "overflow" and not ctx.is_derivative:
        near = [ctx.forward, *(ctx.forward.ancestors(MOVES, 2) if ctx.forward.kernel == "sum" else ())]
        end = next((value for value in ctx.origin.carried_by if value.kernel in _BACK_IN_RANGE), ctx.origin.hidden_in)
    elif ctx.at_a_pole and ctx.explanation.kind != "discarded_branch":
        near = [value for value in ctx.forward.ancestors(MOVES | {"sum", "mean", "sqrt"}) if value.range.low == 0]
        end = ctx.forward
    else:
        return []
    squares = [value for value in near if value.kernel in _SQUARES or (value.kernel, len(value.operands)) == ("mul", 2)]
    return _widened(squares[0], end) if squares else []


def _widened(start: Value, end: Value | None) -> Matches:
    matches: Matches = [(start,), (start, end)] if end and end.site != start.site else [(start,)]
    return matches if start.dtype in HALF_DTYPES else []
