"""Each stable form as source text: what ``functions`` and ``log_space`` do with tensors, done with expressions.

An edit selects around the edge. It never clamps or adds an eps, which would change values that were finite.
"""

import ast
import contextlib
import math
import re

import torch

from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.stable_ops.source import ReplacedCall, Source, SourceCall, Unwritable, require
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

_INSIDE_DOMAIN = {**dict.fromkeys([*functions.ARCS, "erfinv", "logit"], "0.5"), "acosh": "2"}  # where 1 is not
_SMALLEST_SQUARE = "1e-24"  # below it, the second derivative of the root overflows float32
_CASTS = {"float16": "half", "bfloat16": "bfloat16"}
_REARRANGING = log_space.MOVES | log_space.CASTS
_REPEATABLE = _REARRANGING | {"arange", "size", "long"}
_NOT_NEGATIVE = frozenset({"abs", "square", "relu", "softplus", "sqrt", "norm"})


class Edit:
    """One call in the source, what was ``seen`` of it in a trial, and the means to rewrite it."""

    def __init__(self, source: Source, call: SourceCall, seen: ReplacedCall, repair: Repair) -> None:
        self.source, self.call, self.seen, self.repair = source, call, seen, repair

    def operand(self, position: int) -> ast.expr:
        """The call has to be the one that was replaced, not something that has it inside, and may write to nothing."""
        node = self.call.node
        require(self.call.op == self.seen.op and position < len(self.call.operands))
        require(not ast.unparse(node.func).endswith("_") if isinstance(node, ast.Call) else isinstance(node, ast.BinOp))
        return self.call.operands[position]

    def name(self, wanted: str) -> str:
        return self.source.fresh_name(wanted, self.call.node)

    def spliced(self, instead: dict[ast.AST, str]) -> str:
        return self.source.spliced(self.call.node, instead)

    def atom(self, instead: dict[ast.AST, str]) -> str:
        """The call with other operands, so that a method can be called on it."""
        return self.spliced(instead) if isinstance(self.call.node, ast.Call) else f"({self.spliced(instead)})"

    def where(self, test: str, chosen: str, otherwise: str) -> str:
        return f"{self.source.torch_name('torch.where')}({test}, {chosen}, {otherwise})"


def root(edit: Edit) -> str:
    operand, edge = edit.operand(0), edit.name("edge")
    first, x = edit.source.named(operand, "base")
    exponent = edit.operand(1) if edit.call.op == "pow" else ast.Constant(0.5)
    if isinstance(exponent, ast.Constant):
        return edit.atom({operand: f"{first}.masked_fill({edge} := {x} <= 0, 1)"}) + f".masked_fill({edge}, 0)"
    first_power, power = edit.source.named(exponent, "power")  # it may be negative, or at other times whole
    at_edge = edit.atom({operand: f"{x}.clamp_min(0)", exponent: power})
    inside = edit.spliced({operand: f"{x}.where(~{edge}, 1)", exponent: power})
    return edit.where(f"{edge} := ({first} <= 0) & ({first_power} % 1 > 0)", f"{at_edge}.detach()", inside)


def arc(edit: Edit) -> str:
    operand, edge = edit.operand(0), edit.name("edge")
    first, x = edit.source.named(operand, "arg")
    limit = repr(1 - torch.finfo(edit.seen.dtype).eps / 2) if edit.call.op == "atanh" else "1"
    at_edge = edit.spliced({operand: f"{x}.detach().clamp(-{limit}, {limit})"})
    return edit.where(f"{edge} := {first}.abs() >= 1", at_edge, edit.spliced({operand: f"{x}.masked_fill({edge}, 0)"}))


def norm(edit: Edit) -> str:
    """The root of the square, which is smooth. Where the square is out of range, the value is the call's own."""
    operand = edit.operand(0)
    first, x = edit.source.named(operand, "arg")
    wide, narrow = (f"{first}.float()", f".to({x}.dtype)") if edit.seen.dtype in HALF_DTYPES else (first, "")
    if edit.call.op == "std":
        square = f"{wide}.var({edit.source.other_arguments(edit.call)})"
    else:
        square = f"{wide}.square().sum({_arguments_of_the_sum(edit.source, edit.call)})"
    name, inside = edit.name("square"), edit.name("inside")
    test = f"{inside} := ({name} := {square}).isfinite() & ({name} > {_SMALLEST_SQUARE})"
    return edit.where(test, f"{name}.where({inside}, 1).sqrt(){narrow}", edit.spliced({operand: f"{x}.detach()"}))


def _arguments_of_the_sum(source: Source, call: SourceCall) -> str:
    """Those of a norm, if it is the root of a sum of squares. ``linalg.norm`` of order 2 is not, for a matrix."""
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    orders = [*call.operands[1:2], *(keywords.pop(name).value for name in ("p", "ord") if name in keywords)]
    dims = [*call.operands[2:3], *(keywords[name].value for name in ("dim", "axis") if name in keywords)]
    require(all(isinstance(order, ast.Constant) and order.value in (2, "fro", None) for order in orders))
    require(dims or "keepdim" not in keywords)
    if isinstance(call.node, ast.Call) and "linalg.norm" in source.full_name(call.node.func):
        require("2" not in map(ast.unparse, orders) or dims and re.fullmatch(r"-?\d+", ast.unparse(dims[0])))
    return ", ".join(map(source.text, [*call.operands[2:], *keywords.values()]))


def origin(edit: Edit) -> str:
    names = {operand: edit.source.named(operand, "arg") for operand in (edit.operand(0), edit.operand(1))}
    squares = " + ".join(f"{first}.square()" for first, _ in names.values())
    edge = edit.name("edge")
    at_edge = edit.spliced({operand: f"{name}.detach()" for operand, (_, name) in names.items()})
    inside = edit.spliced({operand: f"{name}.where(~{edge}, 1)" for operand, (_, name) in names.items()})
    return edit.where(f"{edge} := {squares} < {torch.finfo(edit.seen.dtype).tiny:.2g}", at_edge, inside)


def discarded(edit: Edit) -> str:
    """A non-finite result stays, and passes no gradient. A clamp or a ``min`` may yet make a finite value of it."""
    call, seen = edit.call, edit.seen
    positions = [1 - position if seen.is_reflected else position for position in seen.operands]
    scales_by_a_number = seen.tensor_count == 1 and (call.op == "mul" or call.op == "div" and positions == [0])
    if not seen.failed or scales_by_a_number:
        return edit.spliced({})
    require(len(positions) == seen.tensor_count)
    operands = [edit.operand(position) for position in positions]
    names = {operand: edit.source.named(operand, "arg") for operand in operands}
    raw, inside = edit.name("raw"), edit.name("inside")
    as_written = edit.atom({operand: first for operand, (first, _) in names.items()})
    test = f"{inside} := ({raw} := {as_written}.detach()).isfinite()"
    exponent = _number(call.operands[-1])
    if call.op in functions.ROOTS and positions[0] == 0 and (exponent is None or exponent % 1):
        test += f" & ({names[operands[0]][1]} != 0)"
    elif call.op in functions.ARCS:
        test += f" & ({names[operands[0]][1]}.abs() != 1)"
    safe = f".where({inside}, {_INSIDE_DOMAIN.get(call.op, 1)})"
    return edit.where(test, edit.spliced({operand: name + safe for operand, (_, name) in names.items()}), raw)


def masked_product(edit: Edit) -> str:
    if edit.call.op != "mul" or not edit.seen.failed:
        return discarded(edit)
    require(len(edit.seen.non_finite) == 1 and edit.seen.tensor_count == 2)
    (position,) = edit.seen.non_finite
    values, mask = edit.operand(position), edit.operand(1 - position)
    first, again = edit.source.named(mask, "mask")
    in_test, in_product = (again, first) if position else (first, again)
    return edit.spliced({values: f"{edit.source.atom(values)}.where({in_test} != 0, 0)", mask: in_product})


def masked_row(edit: Edit) -> str:
    source, call = edit.source, edit.call
    if edit.seen.site.op == "multi_head_attention_forward":
        # Torch's attention takes the fused path, which gives such rows zeros, unless it is asked for the weights.
        require(isinstance(call.node, ast.Call) and len(call.node.args) <= 4)
        require(source.is_second_result_unused(call.node))
        if given := [keyword.value for keyword in call.keywords if keyword.arg == "need_weights"]:
            return edit.spliced({given[0]: "False"})
        return f"{edit.spliced({})[:-1].rstrip().rstrip(',')}, need_weights=False)"
    scores = edit.operand(0)
    require(dims := [*call.operands[1:2], *(word.value for word in call.keywords if word.arg in ("dim", "axis"))])
    first, again = source.named(scores, "logits")
    empty = edit.name("empty")
    filled = f"{first}.masked_fill({empty} := {again}.isneginf().all({source.text(dims[0])}, keepdim=True), 0)"
    result = edit.spliced({scores: filled})
    if call.op == "logsumexp":
        result, empty = f"({edit.name('total')} := {result})", f"{empty}.view_as({edit.name('total')})"
    fill = "0" if call.op == "softmax" else '-float("inf")'
    return f"{result}.masked_fill({empty}, {fill})"


def widen(edit: Edit) -> str:
    if edit.seen.site != edit.repair.spots[0]:
        return f"{edit.atom({})}.{_CASTS[edit.repair.dtype]}()"
    operands = [edit.operand(0)]
    if isinstance(edit.call.node, ast.BinOp) and edit.seen.tensor_count == 1:
        operands = [operand for operand in edit.call.operands if not _is_a_number(operand)]
    require(len(operands) == 1)
    return edit.spliced({operands[0]: f"{edit.source.atom(operands[0])}.float()"})


def logarithm(edit: Edit) -> str:
    op = edit.call.op
    require(op == edit.seen.op and edit.call.operands)
    writer = _LogWriter(edit)
    if op == "log1p" and (negated := writer.negated(edit.call.operands[0])):
        return writer.log(negated, complement=True)
    value = writer.log(edit.call.operands[0])
    if op == "log1p":
        return writer.softplus(value)
    return value if op == "log" else f"({value} / {log_space.BASES[op]!r})"


class _LogWriter:
    def __init__(self, edit: Edit) -> None:
        self._source = edit.source
        self._replaced = set(ast.walk(edit.call.node))
        self._is_double = edit.seen.dtype == torch.float64

    def log(self, node: ast.expr, *, complement: bool = False, is_summed: bool = False) -> str:
        """The logarithm of the expression, or of 1 less it, as something on which a method can be called."""
        source, node = self._source, self._source.definition(node)
        if isinstance(node, ast.Subscript) and self._may_repeat(node.slice):
            return source.spliced(node, {node.value: self.log(node.value, complement=complement, is_summed=is_summed)})
        negated = None if complement else self.negated(node)
        if negated and (inner_call := source.as_call(source.definition(negated))) and inner_call.op == "expm1":
            return self._log1mexp(inner_call)
        if (call := source.as_call(node)) is None or not call.operands or call.op == "expm1":
            raise Unwritable
        if call.op in ("add", "mul", "div") and len(call.operands) == 2 and not call.keywords and not complement:
            return self._of_arithmetic(call, is_summed)
        require(call.op == "sub" or all(map(self._may_repeat, [*call.operands[1:], *call.keywords])))
        if call.op in log_space.SOURCES:
            return self._of_source(call, complement)
        if call.op in _REARRANGING:
            inner = self.log(call.operands[0], complement=complement, is_summed=is_summed)
            return f"{inner}.{call.op}({source.other_arguments(call)})"
        if call.op == "sub" and _number(call.operands[0]) == 1:
            return self.log(call.operands[1], complement=not complement, is_summed=is_summed)
        return self._of_tanh_squared(call) if complement else self._of_reduction(call)

    def negated(self, node: ast.expr) -> ast.expr | None:
        """``x``, if the expression is ``-x``."""
        node = self._source.definition(node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return node.operand
        call = self._source.as_call(node)
        return call.operands[0] if call and call.op == "neg" and call.operands else None

    def softplus(self, value: str) -> str:
        """It is linear above a threshold, and the default is too low for float64."""
        threshold = ", threshold=40" if self._is_double else ""
        return f"{self._source.torch_name('torch.nn.functional.softplus')}({_bare(value)}{threshold})"

    def _of_source(self, call: SourceCall, complement: bool) -> str:
        if call.op == "exp" and complement:
            return self._log1mexp(call)
        x = self._operand(call.operands[0], "logits")
        if call.op == "exp":
            return x
        if call.op == "sigmoid":
            return f"{self._source.torch_name('torch.nn.functional.logsigmoid')}({'-' + x if complement else _bare(x)})"
        require(call.op == "softmax" and not complement)
        return f"{x}.log_softmax({self._source.other_arguments(call)})"

    def _log1mexp(self, call: SourceCall) -> str:
        if call.operands[0] in self._replaced:
            first, x = self._source.named(call.operands[0], "log_p")
        else:
            first = x = self._operand(call.operands[0], "log_p")
        return f"{first}.masked_fill({x} == 0, {log_space.BELOW_ZERO!r}).expm1().neg().log()"

    def _of_tanh_squared(self, call: SourceCall) -> str:
        require(call.op == "square" or call.op == "pow" and _number(call.operands[-1]) == 2)
        if (inner := self._source.as_call(self._source.definition(call.operands[0]))) is None or inner.op != "tanh":
            raise Unwritable
        if inner.operands[0] in self._replaced:
            first, x = self._source.named(inner.operands[0], "raw")
        else:
            first = x = self._operand(inner.operands[0], "raw")
        return f"(2 * ({math.log(2)!r} - {first} - {self.softplus(f'-2 * {x}')}))"

    def _of_reduction(self, call: SourceCall) -> str:
        require(call.op in ("sum", "mean", "prod"))
        require(all(keyword.arg in ("dim", "axis", "keepdim", "keepdims") for keyword in call.keywords))
        logs, rest = self.log(call.operands[0], is_summed=True), self._source.other_arguments(call)
        if call.op == "prod":
            return f"{logs}.sum({rest})"
        logs, rest = (logs, rest) if rest else (f"{logs}.flatten()", "0")
        if call.op == "sum":
            return f"{logs}.logsumexp({rest})"
        terms, total = (self._source.fresh_name(wanted, call.node) for wanted in ("logs", "total"))
        summed = f"({total} := ({terms} := {_bare(logs)}).logsumexp({rest}))"
        return f"({summed} - {total}.new_tensor({terms}.numel() / {total}.numel()).log())"

    def _of_arithmetic(self, call: SourceCall, is_summed: bool) -> str:
        left, right = call.operands
        if call.op == "add" and 1 in (_number(left), _number(right)):
            return self.softplus(self.log(right if _number(left) == 1 else left, is_summed=True))
        logs = {}
        for operand in call.operands:
            with contextlib.suppress(Unwritable):
                logs[operand] = self.log(operand, is_summed=is_summed or call.op == "add")
        require(logs)
        one, other = (logs.get(side) or self._log_of_constant(side, call.op, is_summed) for side in call.operands)
        if call.op != "add":
            return f"({one} {'+' if call.op == 'mul' else '-'} {other})"
        if len(logs) == 2:
            return f"{one}.logaddexp({_bare(other)})"
        one, other, constant = (one, other, right) if left in logs else (other, one, left)
        if _number(constant) is None:
            return f"{one}.logaddexp({other})"
        name = self._source.fresh_name("logs", call.node)
        return f"({name} := {_bare(one)}).logaddexp({name}.new_tensor({other}))"

    def _log_of_constant(self, node: ast.expr, op: str, is_summed: bool) -> str:
        """A negative term has no logarithm, although the sum may have one. A weight is seldom negative."""
        if (number := _number(node)) is not None:
            return repr(math.log(number))
        inner = node
        while (call := self._source.as_call(inner)) and call.op in _REARRANGING and call.operands:
            inner = call.operands[0]
        if not (_is_a_number(inner) or isinstance(inner, ast.Compare) or call and call.op in _NOT_NEGATIVE):
            require(op != "add")
            if is_summed:
                self._source.assumptions.append(f"{ast.unparse(node)} is never negative")
        dtype = f", dtype={self._source.torch_name('torch.float64')}" if self._is_double else ""
        return f"{self._source.torch_name('torch.as_tensor')}({_bare(self._operand(node, 'weights'))}{dtype}).log()"

    def _operand(self, node: ast.expr, wanted: str) -> str:
        return self._source.atom(node) if self._may_repeat(node) else self._source.named_in_place(node, wanted)

    def _may_repeat(self, node: ast.AST) -> bool:
        """What stands on an earlier line still runs there. A second call of a layer or a sampler gives other values."""
        parts = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
        calls = [self._source.as_call(part) for part in parts if ast.unparse(part.func) not in ("len", "range")]
        return node in self._replaced or all(call and call.op in _REPEATABLE for call in calls)


def _number(node: ast.expr) -> float | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, int | float) else None


def _is_a_number(node: ast.expr) -> bool:
    if isinstance(node, ast.Name | ast.Attribute):
        return bool(re.search(r"(^|[._])(eps|epsilon|tiny|smooth)($|_)", ast.unparse(node), re.IGNORECASE))
    return isinstance(node, ast.Constant)


def _bare(text: str) -> str:
    """Without brackets around all of it: ``a + b`` for ``(a + b)``, but ``(a + b).sum(1)`` as it is."""
    node = ast.parse(text, mode="eval").body
    return text[1:-1] if text.startswith("(") and node.col_offset == 1 and not isinstance(node, ast.NamedExpr) else text
