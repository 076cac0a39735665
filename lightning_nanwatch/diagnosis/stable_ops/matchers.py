"""What in a traced failure calls for each form. A sign only proposes: a replay decides."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_nanwatch.diagnosis import causes, evidence
from lightning_nanwatch.diagnosis.graph import Value
from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.numerics.value_range import HALVES

_NEVER = frozenset({"bad_data", "bad_state", "outside_torch", "constant", "empty_reduction", "ctc_lengths"})
_TO_A_LOG = causes.MOVES | {"add", "sub", "rsub", "mul", "div", "reciprocal", "pow", "sum", "mean", "prod"}
_SQUARES = frozenset({"pow", "mul", "linalg_vector_norm", "var", "std", "mse_loss"})
_BACK_IN_RANGE = frozenset({"rsqrt", "sqrt", "div", "reciprocal", "log"})
_PRODUCTS = frozenset({"mul", "div", "pow"})
_ELEMENTWISE = (
    frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "rsqrt", "reciprocal", "acosh", "logit", "erfinv", "lgamma"})
    | {"xlogy", "square", *log_space.BASES}
    | functions.ROOTS
    | functions.ARCS
    | _PRODUCTS
)
_CHOOSES = frozenset({"minimum", "maximum", "min", "max", "amin", "amax", "relu", "sigmoid", "tanh"})


@dataclass(frozen=True)
class MatchContext:
    clues: causes.Clues
    kind: str
    is_hidden: bool
    """Whether the loss never showed the value, which came back in the gradients."""

    @property
    def forward(self) -> Value:
        return self.clues.forward

    @property
    def is_slope(self) -> bool:
        """Whether the operator's value was finite, and a derivative was not."""
        return self.forward is not self.clues.value

    @property
    def is_hopeless(self) -> bool:
        """Whether no formula is at fault, or the fault is in code that autograd or the optimizer calls."""
        site = self.clues.value.site
        if self.kind in _NEVER or causes.infinite_parameter(self.clues):
            return True
        return self.forward.phase != "forward" or site is None or site.in_derivative


@dataclass(frozen=True)
class Match:
    values: tuple[Value, ...]
    """The results of the calls that the form takes part in, the replaced one first."""
    slack: float = 0.0


def log_of(source: str, *through: str) -> Callable[[MatchContext], list[Match]]:
    """A logarithm whose argument comes from ``source``, by way of one of ``through`` if there are any."""

    def sign(scene: MatchContext) -> list[Match]:
        later = scene.clues.origin.carried_by if scene.clues.evidence.worst == "inf" else []
        log = next((each for each in (scene.forward, *later) if each.kernel in log_space.BASES), None)
        if log is None or evidence.is_far_outside(scene.clues.origin):
            return []
        way = list(log.ancestors(_TO_A_LOG))
        every = [each for each in way if each.kernel in log_space.SOURCES]
        sources = [each for each in list(filter(_is_saturated, every)) or every if each.kernel == source]
        between = [each for each in way if not set(each.ancestors(_TO_A_LOG)).isdisjoint(sources)]
        is_by_way = not through or any(each.kernel in through for each in between)
        return [Match((log, *every))] if sources and is_by_way else []

    return sign


def root(scene: MatchContext) -> list[Match]:
    return _at_the_edge(scene) if scene.forward.kernel in functions.ROOTS else []


def arc(scene: MatchContext) -> list[Match]:
    return _at_the_edge(scene) if scene.forward.kernel in functions.ARCS else []


def slope_of(*kernels: str) -> Callable[[MatchContext], list[Match]]:
    return lambda scene: [Match((scene.forward,))] if scene.is_slope and scene.forward.kernel in kernels else []


def masked_row(scene: MatchContext) -> list[Match]:
    site = scene.forward.site
    is_sum = site is not None and site.op == "logsumexp" and (scene.is_slope or scene.is_hidden)
    return [Match((scene.forward,))] if scene.kind == "masked_softmax" or is_sum else []


def discarded(scene: MatchContext) -> list[Match]:
    """First the failing call alone, then with the products that carry its value on to the mask."""
    origin, site = scene.clues.origin, scene.forward.site
    if not scene.is_hidden or site is None or site.op not in _ELEMENTWISE:
        return []
    hider = origin.hidden_in
    saturates = hider is not None and (hider.kernel in _CHOOSES or _is_negligible_quotient(scene.forward, hider))
    if not saturates and not causes.is_selected_away(origin):
        return []
    products = [each for each in origin.carried_by if each.site and each.site.op in _ELEMENTWISE]
    return [Match((scene.forward,)), *([Match((scene.forward, *products))] if products else [])]


def masked_product(scene: MatchContext) -> list[Match]:
    """The loss is NaN because a mask of 0 and 1 is multiplied in, where it was meant to select."""
    forward = scene.forward
    if scene.kind == "masked_value_used" and not scene.is_slope and _may_be_masked(forward):
        return [Match((forward,))]
    product = next(filter(_may_be_masked, scene.clues.origin.carried_by), None)
    is_elementwise = forward.site is not None and forward.site.op in _ELEMENTWISE - {"mul"}
    return [Match((forward, product))] if product and is_elementwise and not scene.is_hidden else []


def lost_eps(scene: MatchContext) -> list[Match]:
    found = causes.lost_eps(scene.clues) if scene.kind == "eps_underflow" else None
    return _widened(found[0], scene.forward) if found else []


def lost_square(scene: MatchContext) -> list[Match]:
    if scene.kind == "overflow" and not scene.is_slope:
        near = [scene.forward, *(scene.forward.ancestors(causes.MOVES, 2) if scene.forward.kernel == "sum" else ())]
        end = next((each for each in scene.clues.origin.carried_by if each.kernel in _BACK_IN_RANGE), None)
        end = end or scene.clues.origin.hidden_in
    elif scene.clues.at_a_pole and scene.kind != "discarded_branch":
        way = scene.forward.ancestors(causes.MOVES | {"sum", "mean", "sqrt"})
        near, end = [each for each in way if each.span.low == 0], scene.forward
    else:
        return []
    square = next((each for each in near if _is_square(each)), None)
    return _widened(square, end) if square else []


def _at_the_edge(scene: MatchContext) -> list[Match]:
    origin = scene.clues.origin
    if scene.kind == "overflow" and not scene.is_slope or evidence.is_far_outside(origin):
        return []
    return [Match((scene.forward,), evidence.slack(scene.forward))]


def _is_negligible_quotient(value: Value, hider: Value) -> bool:
    """As in ``x / (1 + exp(-x))``, where the true result and its slope are too small to tell from 0."""
    if not value.kernel.startswith("exp") or hider.kernel not in ("div", "reciprocal"):
        return False
    return hider.kernel == "reciprocal" or hider.operands[0].span.peak < (64 if value.dtype.itemsize < 4 else 1e20)


def _is_saturated(value: Value) -> bool:
    return value.span.worst is not None or value.span.low == 0 or value.span.peak == 1


def _may_be_masked(product: Value) -> bool:
    """A mask of booleans or integers is not among an operator's operands."""
    if product.kernel != "mul" or product.phase != "forward" or product.span.worst != "nan" or product.scalars:
        return False
    return len(product.operands) == 1 or any((each.span.low, each.span.high) == (0, 1) for each in product.operands)


def _is_square(value: Value) -> bool:
    is_product = value.kernel == "mul" and len(value.operands) == 2
    return value.kernel in _SQUARES - {"mul"} or is_product


def _widened(start: Value, end: Value | None) -> list[Match]:
    if start.dtype not in HALVES:
        return []
    is_apart = end is not None and end.site != start.site
    return [Match((start,)), *([Match((start, end))] if end and is_apart else [])]
