"""Each form as a person would write it. Where the form holds an edge exactly, its edit stays an eps away."""

import ast
import re

import torch

from lightning_nanwatch.diagnosis.forms import edges
from lightning_nanwatch.diagnosis.forms.repair import Repair
from lightning_nanwatch.diagnosis.forms.source import Replaced, Source, Unwritable, Written

_ABOVE_ZERO = {torch.float16: "6.2e-5"}
"""The smallest normal number. Elsewhere 1e-12 leaves room for a second derivative."""
_BELOW_ONE = {torch.float16: "1e-3", torch.bfloat16: "4e-3", torch.float32: "1e-7", torch.float64: "1e-15"}
_EXPONENTIALS = frozenset({"exp", "expm1", "exp2", "sinh", "cosh"})
_INSIDE = {
    **dict.fromkeys(["log", "log2", "log10", "rsqrt", "lgamma"], ("{} > 0", "1.0")),
    **dict.fromkeys(["div", "reciprocal"], ("{} != 0", "1")),
    "erfinv": ("{}.abs() < 1", "0.0"),
    "log1p": ("{} > -1", "0.0"),
    "acosh": ("{} > 1", "2.0"),
    "logit": ("({} - 0.5).abs() < 0.5", "0.5"),
}
"""For each operator, the test of its domain and a value inside it."""
_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16"}


def root(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    return _then(source, call, seen, f".clamp_min{_in_place(call)}({_above_zero(seen)})")


def arc(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    eps = _BELOW_ONE[seen.dtype]
    return _then(source, call, seen, f".clamp{_in_place(call)}(-1 + {eps}, 1 - {eps})")


def spread(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    x, floor = source.atom(_operand(call, seen, 0)), f".clamp_min({_above_zero(seen)}).sqrt()"
    if call.op == "std":
        return f"{x}.var({arguments(source, call)}){floor}"
    orders = [*call.operands[1:2], *(each.value for each in call.keywords if each.arg in ("p", "ord"))]
    if any(not isinstance(each, ast.Constant) or each.value not in (2, "fro", None) for each in orders):
        raise Unwritable
    rest = [*call.operands[2:], *(each for each in call.keywords if each.arg not in ("p", "ord"))]
    return f"{x}.square().sum({', '.join(map(source.text, rest))}){floor}"


def origin(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    second = _operand(call, seen, 1)
    eps = "1e-2" if seen.dtype == torch.float16 else "1e-9"
    return source.spliced(call.node, {second: f"{source.atom(second)} + {eps}"})


def discarded(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    """With the first call's argument kept inside its domain, the later calls meet finite values only."""
    if seen.spot != repair.spots[0] or not seen.has_failed:
        return source.spliced(call.node, {})
    if call.op == "sqrt" or call.op == "pow" and _is_a_fraction(call.operands[-1]):
        return root(source, call, seen, repair)
    if call.op in edges.ARCS:
        return arc(source, call, seen, repair)
    if call.op in _EXPONENTIALS:
        most = "11" if seen.dtype == torch.float16 else "80"
        limits = f"max={most}" if call.op.startswith("exp") else f"-{most}, {most}"
        return _then(source, call, seen, f".clamp{_in_place(call)}({limits})")
    divides_by_a_number = call.op == "div" and seen.tensors == 1 and not seen.is_reflected
    if call.op not in _INSIDE or _in_place(call) or divides_by_a_number:
        raise Unwritable
    operand, (test, safe) = _operand(call, seen, int(call.op == "div")), _INSIDE[call.op]
    first, again = _named(source, operand, "arg")
    return source.spliced(call.node, {operand: f"{first}.where({test.format(again)}, {safe})"})


def masked_row(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if seen.spot.op == "multi_head_attention_forward":
        return _without_weights(source, call)
    scores = _operand(call, seen, 0)
    dims = [*call.operands[1:2], *(each.value for each in call.keywords if each.arg in ("dim", "axis"))]
    if not dims:
        raise Unwritable
    if call.op != "softmax":
        return _then(source, call, seen, f".clamp_min({'-6e4' if seen.dtype == torch.float16 else '-1e30'})")
    (first, again), empty = _named(source, scores, "logits"), source.fresh_name("empty")
    filled = f"{first}.masked_fill({empty} := {again}.isneginf().all({source.text(dims[0])}, keepdim=True), 0)"
    return f"{source.spliced(call.node, {scores: filled})}.masked_fill({empty}, 0)"


def widen(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if seen.spot != repair.spots[0]:
        return f"{_whole(source, call)}.{_CASTS[repair.narrow]}()"
    operand = _operand(call, seen, 0)
    if isinstance(call.node, ast.BinOp) and seen.tensors == 1:
        tensors = [each for each in call.operands if not _is_a_number(each)]
        if len(tensors) != 1:
            raise Unwritable
        operand = tensors[0]
    if _in_place(call) or isinstance(call.node, ast.AugAssign):
        raise Unwritable
    return source.spliced(call.node, {operand: f"{source.atom(operand)}.float()"})


def arguments(source: Source, call: Written) -> str:
    """Those after the first."""
    return ", ".join(map(source.text, [*call.operands[1:], *call.keywords]))


def _without_weights(source: Source, call: Written) -> str:
    """Torch's attention takes the fused path, which gives such rows zeros, unless it is asked for the weights."""
    if not isinstance(call.node, ast.Call) or not source.is_second_result_unused(call.node) or len(call.node.args) > 4:
        raise Unwritable
    if given := next((each for each in call.keywords if each.arg == "need_weights"), None):
        return source.spliced(call.node, {given.value: "False"})
    return f"{source.spliced(call.node, {})[:-1].rstrip().rstrip(',')}, need_weights=False)"


def _operand(call: Written, seen: Replaced, position: int) -> ast.expr:
    """The call has to be the one that was replaced, and not something that has it inside."""
    is_target = isinstance(call.node, ast.AugAssign) and position == 0
    if call.op != seen.op or position >= len(call.operands) or is_target:
        raise Unwritable
    return call.operands[position]


def _then(source: Source, call: Written, seen: Replaced, method: str) -> str:
    """The call, with its first argument put through ``method``."""
    operand = _operand(call, seen, 0)
    return source.spliced(call.node, {operand: source.atom(operand) + method})


def _whole(source: Source, call: Written) -> str:
    text = source.spliced(call.node, {})
    return text if isinstance(call.node, ast.Call) else f"({text})"


def _named(source: Source, node: ast.expr, wanted: str) -> tuple[str, str]:
    """How to write an operand for the first time and again, so that it is computed once."""
    name = node.id if isinstance(node, ast.Name) else source.fresh_name(wanted)
    return (name if isinstance(node, ast.Name) else f"({name} := {source.text(node)})"), name


def _in_place(call: Written) -> str:
    """The suffix of an in-place method, if the call is one."""
    is_in_place = isinstance(call.node, ast.Call) and ast.unparse(call.node.func).endswith("_")
    return "_" if is_in_place else ""


def _is_a_number(node: ast.expr) -> bool:
    if isinstance(node, ast.Name | ast.Attribute):
        return bool(re.search(r"(^|[._])(eps|epsilon|tiny|smooth)($|_)", ast.unparse(node), re.IGNORECASE))
    return isinstance(node, ast.Constant)


def _is_a_fraction(node: ast.expr) -> bool:
    number = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(number, ast.Constant) and isinstance(number.value, float) and number.value % 1 != 0


def _above_zero(seen: Replaced) -> str:
    return _ABOVE_ZERO.get(seen.dtype, "1e-12")
