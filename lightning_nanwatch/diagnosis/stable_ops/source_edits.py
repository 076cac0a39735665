"""The edit for a logarithm: what ``log_space`` does with tensors, done with the expressions of the source.

Each form as source text. An edit selects around the edge, and never clamps or adds an eps, which would change
values that were finite.
"""

import ast
import math
import re

import torch

from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.stable_ops.source import Replaced, Source, Unwritable, Written
from lightning_nanwatch.numerics.value_range import HALVES

_INSIDE = {**dict.fromkeys([*functions.ARCS, "erfinv", "logit"], "0.5"), "acosh": "2"}
"""A value inside the operator's domain, where 1 is not."""
_SMALLEST_SQUARE = "1e-24"
"""Below it, the second derivative of the root overflows float32."""
_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16"}


def root(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    operand, edge = _only_read(call, seen, 0), source.fresh_name("edge", call.node)
    first, x = source.named(operand, "base")
    exponent = _operand(call, seen, 1) if call.op == "pow" else ast.Constant(0.5)
    if isinstance(exponent, ast.Constant):
        inside = _whole(source, call, {operand: f"{first}.masked_fill({edge} := {x} <= 0, 1)"})
        return f"{inside}.masked_fill({edge}, 0)"
    # The exponent may be negative, or at other times whole.
    first_power, power = source.named(exponent, "power")
    test = f"{edge} := ({first} <= 0) & ({first_power} % 1 > 0)"
    at_edge = _whole(source, call, {operand: f"{x}.clamp_min(0)", exponent: power})
    inside = source.spliced(call.node, {operand: f"{x}.where(~{edge}, 1)", exponent: power})
    return _where(source, test, f"{at_edge}.detach()", inside)


def arc(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    operand, edge = _only_read(call, seen, 0), source.fresh_name("edge", call.node)
    first, x = source.named(operand, "arg")
    limit = repr(1 - torch.finfo(seen.dtype).eps / 2) if call.op == "atanh" else "1"
    at_edge = source.spliced(call.node, {operand: f"{x}.detach().clamp(-{limit}, {limit})"})
    inside = source.spliced(call.node, {operand: f"{x}.masked_fill({edge}, 0)"})
    return _where(source, f"{edge} := {first}.abs() >= 1", at_edge, inside)


def spread(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    """The root of the square, which is smooth. Where the square is out of range, the value is the call's own."""
    operand = _operand(call, seen, 0)
    first, x = source.named(operand, "arg")
    wide = f"{first}.float()" if seen.dtype in HALVES else first
    if call.op == "std":
        square = f"{wide}.var({arguments(source, call)})"
    else:
        square = f"{wide}.square().sum({_arguments_of_the_sum(source, call)})"
    name, inside = source.fresh_name("square", call.node), source.fresh_name("inside", call.node)
    test = f"{inside} := ({name} := {square}).isfinite() & ({name} > {_SMALLEST_SQUARE})"
    narrow = f".to({x}.dtype)" if seen.dtype in HALVES else ""
    as_written = source.spliced(call.node, {operand: f"{x}.detach()"})
    return _where(source, test, f"{name}.where({inside}, 1).sqrt(){narrow}", as_written)


def origin(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    names = {operand: source.named(operand, "arg") for operand in (_only_read(call, seen, at) for at in (0, 1))}
    squares = " + ".join(f"{first}.square()" for first, _ in names.values())
    edge, tiny = source.fresh_name("edge", call.node), f"{torch.finfo(seen.dtype).tiny:.2g}"
    at_edge = source.spliced(call.node, {operand: f"{name}.detach()" for operand, (_, name) in names.items()})
    inside = source.spliced(call.node, {operand: f"{name}.where(~{edge}, 1)" for operand, (_, name) in names.items()})
    return _where(source, f"{edge} := {squares} < {tiny}", at_edge, inside)


def discarded(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    """A non-finite result stays, and passes no gradient. A clamp or a ``min`` may yet make a finite value of it."""
    scales_by_a_number = seen.tensors == 1 and (call.op == "mul" or call.op == "div" and _tensors(call, seen) == [0])
    if not seen.has_failed or scales_by_a_number:
        return source.spliced(call.node, {})
    operands = [_only_read(call, seen, position) for position in _tensors(call, seen)]
    names = {operand: source.named(operand, "arg") for operand in operands}
    raw, inside = source.fresh_name("raw", call.node), source.fresh_name("inside", call.node)
    as_written = _whole(source, call, {operand: first for operand, (first, _) in names.items()})
    test, x = f"{inside} := ({raw} := {as_written}.detach()).isfinite()", names[operands[0]][1]
    if call.op in functions.ROOTS and operands[0] is call.operands[0] and not _is_whole(call.operands[-1]):
        test += f" & ({x} != 0)"
    elif call.op in functions.ARCS:
        test += f" & ({x}.abs() != 1)"
    safe = f".where({inside}, {_INSIDE.get(call.op, 1)})"
    harmless = source.spliced(call.node, {operand: name + safe for operand, (_, name) in names.items()})
    return _where(source, test, harmless, raw)


def masked_product(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if call.op != "mul" or not seen.has_failed:
        return discarded(source, call, seen, repair)
    if len(seen.non_finite) != 1 or seen.tensors != 2:
        raise Unwritable
    (position,) = seen.non_finite
    values, mask = _only_read(call, seen, position), _only_read(call, seen, 1 - position)
    first, again = source.named(mask, "mask")
    in_test, in_product = (again, first) if position else (first, again)
    return source.spliced(call.node, {values: f"{source.atom(values)}.where({in_test} != 0, 0)", mask: in_product})


def masked_row(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if seen.spot.op == "multi_head_attention_forward":
        return _without_weights(source, call)
    scores = _operand(call, seen, 0)
    dims = [*call.operands[1:2], *(each.value for each in call.keywords if each.arg in ("dim", "axis"))]
    if not dims:
        raise Unwritable
    (first, again), empty = source.named(scores, "logits"), source.fresh_name("empty", call.node)
    filled = f"{first}.masked_fill({empty} := {again}.isneginf().all({source.text(dims[0])}, keepdim=True), 0)"
    result = source.spliced(call.node, {scores: filled})
    if call.op == "logsumexp":
        total = source.fresh_name("total", call.node)
        result, empty = f"({total} := {result})", f"{empty}.view_as({total})"
    fill = "0" if call.op == "softmax" else '-float("inf")'
    return f"{result}.masked_fill({empty}, {fill})"


def widen(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if seen.spot != repair.spots[0]:
        return f"{_whole(source, call, {})}.{_CASTS[repair.narrow]}()"
    operand = _operand(call, seen, 0)
    if isinstance(call.node, ast.BinOp) and seen.tensors == 1:
        tensors = [each for each in call.operands if not is_a_number(each)]
        if len(tensors) != 1:
            raise Unwritable
        operand = tensors[0]
    if _is_in_place(call):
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


def _only_read(call: Written, seen: Replaced, position: int) -> ast.expr:
    """An operand of a call that writes to nothing, and so can be given another tensor."""
    if _is_in_place(call):
        raise Unwritable
    return _operand(call, seen, position)


def _tensors(call: Written, seen: Replaced) -> list[int]:
    """The positions, as written, of the operands that are tensors."""
    if len(seen.operands) != seen.tensors:
        raise Unwritable
    return [1 - position if seen.is_reflected else position for position in seen.operands]


def _arguments_of_the_sum(source: Source, call: Written) -> str:
    """Those of a norm, if it is the root of a sum of squares. ``linalg.norm`` of order 2 is not, for a matrix."""
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    orders = [*call.operands[1:2], *(keywords.pop(name).value for name in ("p", "ord") if name in keywords)]
    if any(not isinstance(order, ast.Constant) or order.value not in (2, "fro", None) for order in orders):
        raise Unwritable
    dims = [*call.operands[2:3], *(keywords[name].value for name in ("dim", "axis") if name in keywords)]
    has_one_dim = bool(dims) and re.fullmatch(r"-?\d+", ast.unparse(dims[0]))
    may_be_spectral = isinstance(call.node, ast.Call) and "linalg.norm" in source.full_name(call.node.func)
    if may_be_spectral and "2" in map(ast.unparse, orders) and not has_one_dim or "keepdim" in keywords and not dims:
        raise Unwritable
    return ", ".join(map(source.text, [*call.operands[2:], *keywords.values()]))


def _where(source: Source, test: str, chosen: str, otherwise: str) -> str:
    return f"{source.torch_name('torch.where')}({test}, {chosen}, {otherwise})"


def _whole(source: Source, call: Written, instead: dict[ast.AST, str]) -> str:
    """The call with other operands, so that a method can be called on it."""
    text = source.spliced(call.node, instead)
    return text if isinstance(call.node, ast.Call) else f"({text})"


def _is_in_place(call: Written) -> bool:
    if isinstance(call.node, ast.Call):
        return ast.unparse(call.node.func).endswith("_")
    return isinstance(call.node, ast.AugAssign)


def is_a_number(node: ast.expr) -> bool:
    if isinstance(node, ast.Name | ast.Attribute):
        return bool(re.search(r"(^|[._])(eps|epsilon|tiny|smooth)($|_)", ast.unparse(node), re.IGNORECASE))
    return isinstance(node, ast.Constant)


def _is_whole(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value % 1 == 0


_REPEATABLE = log_space.MOVES | log_space.CASTS | {"arange", "size", "long"}
_NOT_NEGATIVE = frozenset({"abs", "square", "relu", "softplus", "sqrt", "norm"})
_OF_A_REDUCTION = ("dim", "axis", "keepdim", "keepdims")


def logarithm(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if call.op != seen.op or not call.operands:
        raise Unwritable
    writer = _LogWriter(source, call.node, seen.dtype)
    value = writer.log(call.operands[0])
    if call.op == "log1p":
        return writer.softplus(value)
    return value if call.op == "log" else f"({value} / {log_space.BASES[call.op]!r})"


class _LogWriter:
    def __init__(self, source: Source, call: ast.AST, dtype: torch.dtype) -> None:
        self._source, self._replaced, self._dtype = source, set(ast.walk(call)), dtype

    def log(self, node: ast.expr, *, complement: bool = False, is_summed: bool = False) -> str:
        """The logarithm of the expression, or of 1 less it, as something on which a method can be called."""
        source, node = self._source, self._source.definition(node)
        if isinstance(node, ast.Subscript) and self._may_repeat(node.slice):
            return source.spliced(node, {node.value: self.log(node.value, complement=complement, is_summed=is_summed)})
        call = source.written(node)
        if call is None or not call.operands:
            raise Unwritable
        if call.op in ("add", "mul", "div") and len(call.operands) == 2 and not call.keywords and not complement:
            return self._of_arithmetic(call, is_summed)
        if not all(map(self._may_repeat, [*call.operands[1:], *call.keywords])) and call.op != "sub":
            raise Unwritable
        first = call.operands[0]
        if call.op in log_space.SOURCES:
            return self._of_source(call, complement)
        if call.op in log_space.MOVES | log_space.CASTS:
            return f"{self.log(first, complement=complement, is_summed=is_summed)}.{call.op}({arguments(source, call)})"
        if call.op == "sub" and _number(first) == 1:
            return self.log(call.operands[1], complement=not complement, is_summed=is_summed)
        return self._of_tanh_squared(call) if complement else self._of_reduction(call)

    def softplus(self, value: str) -> str:
        """It is linear above a threshold, and the default is too low for float64."""
        threshold = ", threshold=40" if self._dtype == torch.float64 else ""
        return f"{self._functional('softplus')}({_bare(value)}{threshold})"

    def _of_source(self, call: Written, complement: bool) -> str:
        x = self._operand(call.operands[0], "logits")
        if call.op == "exp":
            return f"{x}.expm1().neg().log()" if complement else x
        if call.op == "sigmoid":
            return f"{self._functional('logsigmoid')}({'-' + x if complement else _bare(x)})"
        if call.op != "softmax" or complement:
            raise Unwritable
        return f"{x}.log_softmax({arguments(self._source, call)})"

    def _of_tanh_squared(self, call: Written) -> str:
        is_square = call.op == "square" or call.op == "pow" and _number(call.operands[-1]) == 2
        inner = self._source.written(self._source.definition(call.operands[0])) if is_square else None
        if inner is None or inner.op != "tanh":
            raise Unwritable
        if inner.operands[0] in self._replaced:
            first, x = self._source.named(inner.operands[0], "raw")
        else:
            first = x = self._operand(inner.operands[0], "raw")
        return f"(2 * ({math.log(2)!r} - {first} - {self.softplus(f'-2 * {x}')}))"

    def _of_reduction(self, call: Written) -> str:
        if call.op not in ("sum", "mean", "prod") or any(word.arg not in _OF_A_REDUCTION for word in call.keywords):
            raise Unwritable
        logs, rest = self.log(call.operands[0], is_summed=True), arguments(self._source, call)
        if call.op == "prod":
            return f"{logs}.sum({rest})"
        logs, rest = (logs, rest) if rest else (f"{logs}.flatten()", "0")
        if call.op == "sum":
            return f"{logs}.logsumexp({rest})"
        terms, total = (self._source.fresh_name(wanted, call.node) for wanted in ("logs", "total"))
        summed = f"({total} := ({terms} := {_bare(logs)}).logsumexp({rest}))"
        return f"({summed} - {total}.new_tensor({terms}.numel() / {total}.numel()).log())"

    def _of_arithmetic(self, call: Written, is_summed: bool) -> str:
        left, right = call.operands
        if call.op == "add" and 1 in (_number(left), _number(right)):
            return self.softplus(self.log(right if _number(left) == 1 else left, is_summed=True))
        logs = [self._log_or_none(operand, is_summed or call.op == "add") for operand in call.operands]
        if not any(logs):
            raise Unwritable
        one, other = (
            log or self._log_of_constant(operand, call.op, is_summed)
            for log, operand in zip(logs, call.operands, strict=True)
        )
        if call.op != "add":
            return f"({one} {'+' if call.op == 'mul' else '-'} {other})"
        if all(logs):
            return f"{one}.logaddexp({_bare(other)})"
        one, other, constant = (one, other, right) if logs[0] else (other, one, left)
        if _number(constant) is None:
            return f"{one}.logaddexp({other})"
        name = self._source.fresh_name("logs", call.node)
        return f"({name} := {_bare(one)}).logaddexp({name}.new_tensor({other}))"

    def _log_or_none(self, node: ast.expr, is_summed: bool) -> str | None:
        try:
            return self.log(node, is_summed=is_summed)
        except Unwritable:
            return None

    def _log_of_constant(self, node: ast.expr, op: str, is_summed: bool) -> str:
        """A negative term has no logarithm, although the sum may have one. A weight is seldom negative."""
        if (number := _number(node)) is not None:
            return repr(math.log(number))
        if not self._is_never_negative(node):
            if op == "add":
                raise Unwritable
            if is_summed:
                self._source.assume(f"{ast.unparse(node)} is never negative")
        dtype = f", dtype={self._source.torch_name('torch.float64')}" if self._dtype == torch.float64 else ""
        return f"{self._source.torch_name('torch.as_tensor')}({_bare(self._operand(node, 'weights'))}{dtype}).log()"

    def _is_never_negative(self, node: ast.expr) -> bool:
        call = self._source.written(node)
        if call is not None and call.op in log_space.MOVES | log_space.CASTS and call.operands:
            return self._is_never_negative(call.operands[0])
        return is_a_number(node) or isinstance(node, ast.Compare) or call is not None and call.op in _NOT_NEGATIVE

    def _operand(self, node: ast.expr, wanted: str) -> str:
        return self._source.atom(node) if self._may_repeat(node) else self._source.named_in_place(node, wanted)

    def _may_repeat(self, node: ast.AST) -> bool:
        """What stands on an earlier line still runs there. A second call of a layer or a sampler gives other values."""
        if node in self._replaced:
            return True
        calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
        written = [self._source.written(call) for call in calls if ast.unparse(call.func) not in ("len", "range")]
        return all(call is not None and call.op in _REPEATABLE for call in written)

    def _functional(self, name: str) -> str:
        return self._source.torch_name(f"torch.nn.functional.{name}")


def _number(node: ast.expr) -> float | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, int | float) else None


def _bare(text: str) -> str:
    """Without brackets around all of it.

    >>> _bare("(a + b)"), _bare("(a + b).sum(1)")
    ('a + b', '(a + b).sum(1)')
    """
    node = ast.parse(text, mode="eval").body
    is_bracketed = text.startswith("(") and node.col_offset == 1 and not isinstance(node, ast.NamedExpr)
    return text[1:-1] if is_bracketed else text
