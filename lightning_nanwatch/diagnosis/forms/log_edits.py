"""The edit for a logarithm: what ``log_space`` does with tensors, done with the expressions of the source."""

import ast
import math

import torch

from lightning_nanwatch.diagnosis.forms import log_space
from lightning_nanwatch.diagnosis.forms.edits import arguments, is_a_number
from lightning_nanwatch.diagnosis.forms.repair import Repair
from lightning_nanwatch.diagnosis.forms.source import Replaced, Source, Unwritable, Written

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
