"""The edit for a logarithm: what ``log_space`` does with tensors, done with the expressions of the source."""

import ast
import math

from lightning_nanwatch.diagnosis.forms import log_space
from lightning_nanwatch.diagnosis.forms.edits import arguments
from lightning_nanwatch.diagnosis.forms.repair import Repair
from lightning_nanwatch.diagnosis.forms.source import Replaced, Source, Unwritable, Written


def logarithm(source: Source, call: Written, seen: Replaced, repair: Repair) -> str:
    if call.op != seen.op or not call.operands:
        raise Unwritable
    value = _log(source, call.operands[0])
    if call.op == "log1p":
        return f"{_functional(source, 'softplus')}({_bare(value)})"
    return value if call.op == "log" else f"({value} / {log_space.BASES[call.op]:.9f})"


def _log(source: Source, node: ast.expr, *, complement: bool = False) -> str:
    """The logarithm of the expression, or of 1 less it, as something on which a method can be called."""
    node = source.definition(node)
    if isinstance(node, ast.Subscript):
        return source.spliced(node, {node.value: _log(source, node.value, complement=complement)})
    call = source.written(node)
    if call is None or not call.operands:
        raise Unwritable
    first, rest = call.operands[0], arguments(source, call)
    if call.op in log_space.SOURCES:
        return _of_source(source, call, complement)
    if call.op in log_space.MOVES | log_space.CASTS:
        return f"{_log(source, first, complement=complement)}.{call.op}({rest})"
    if call.op == "sub" and _number(first) == 1:
        return _log(source, call.operands[1], complement=not complement)
    if complement:
        return _of_tanh_squared(source, call)
    if call.op == "sum":
        return f"{_log(source, first)}.logsumexp({rest})" if rest else f"{_log(source, first)}.flatten().logsumexp(0)"
    if call.op == "prod":
        return f"{_log(source, first)}.sum({rest})"
    if call.op == "mean" and len(call.operands) + len(call.keywords) <= 2:
        name = source.fresh_name("logs")
        logs = f"({name} := {_bare(_log(source, first))}{'' if rest else '.flatten()'})"
        return f"({logs}.logsumexp({rest or 0}) - {name}.new_tensor({name}.size({rest or 0})).log())"
    if call.op in ("add", "mul", "div") and len(call.operands) == 2 and not call.keywords:
        return _of_arithmetic(source, call)
    raise Unwritable


def _of_source(source: Source, call: Written, complement: bool) -> str:
    logits, x = source.text(call.operands[0]), source.atom(call.operands[0])
    if call.op == "exp":
        return f"{x}.expm1().neg().log()" if complement else x
    if call.op == "sigmoid":
        return f"{_functional(source, 'logsigmoid')}({'-' + x if complement else logits})"
    if call.op != "softmax" or complement:
        raise Unwritable
    return f"{x}.log_softmax({arguments(source, call)})"


def _of_tanh_squared(source: Source, call: Written) -> str:
    is_square = call.op == "square" or call.op == "pow" and _number(call.operands[-1]) == 2
    inner = source.written(source.definition(call.operands[0])) if is_square else None
    if inner is None or inner.op != "tanh":
        raise Unwritable
    x = source.atom(inner.operands[0])
    return f"(2 * ({math.log(2):.9f} - {x} - {_functional(source, 'softplus')}(-2 * {x})))"


def _of_arithmetic(source: Source, call: Written) -> str:
    left, right = call.operands
    if call.op == "add" and 1 in (_number(left), _number(right)):
        return f"{_functional(source, 'softplus')}({_bare(_log(source, right if _number(left) == 1 else left))})"
    logs = [_log_or_none(source, each) for each in call.operands]
    if not any(logs):
        raise Unwritable
    one, other = (log or _log_of_constant(source, each) for log, each in zip(logs, call.operands, strict=True))
    if call.op != "add":
        return f"({one} {'+' if call.op == 'mul' else '-'} {other})"
    one, other = (one, other) if logs[0] else (other, one)
    is_number = _number(left) is not None or _number(right) is not None
    return (
        f"{one}.logaddexp({source.torch_name('torch.tensor')}({other}))" if is_number else f"{one}.logaddexp({other})"
    )


def _log_or_none(source: Source, node: ast.expr) -> str | None:
    try:
        return _log(source, node)
    except Unwritable:
        return None


def _log_of_constant(source: Source, node: ast.expr) -> str:
    if (number := _number(node)) is not None:
        return f"{math.log(number):.9f}"
    return f"{source.torch_name('torch.as_tensor')}({source.text(node)}).log()"


def _number(node: ast.expr) -> float | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, int | float) else None


def _functional(source: Source, name: str) -> str:
    return source.torch_name(f"torch.nn.functional.{name}")


def _bare(text: str) -> str:
    """Without brackets around all of it.

    >>> _bare("(a + b)"), _bare("(a + b).sum(1)")
    ('a + b', '(a + b).sum(1)')
    """
    node = ast.parse(text, mode="eval").body
    return text[1:-1] if text.startswith("(") and node.col_offset == 1 else text
