"""Find a replaced call in the source, and write the line with another expression in its place. No file is changed."""

import ast
import linecache
import os
import re
import sys
import textwrap
import types
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from lightning_nanwatch.diagnosis.source_location import spelling
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_GROUPS = re.compile(r"(^|[-+*/@=,(]\s*|\breturn )\($")
"""A bracket that only groups, and is not needed around an atom."""
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


class Unwritable(Exception):
    """The source is not of a shape for which an edit is known."""


@dataclass(frozen=True)
class Replaced:
    """A call that a form took in a trial."""

    spot: CallSite
    op: str
    end: tuple[int, int] | None
    """The line and column at which it ends."""
    tensors: int
    """How many of its arguments are tensors."""
    dtype: torch.dtype
    is_reflected: bool
    has_failed: bool
    """Whether its result, as it was written, is non-finite."""
    operands: tuple[int, ...]
    """The positions of the arguments that an edit can select from."""
    non_finite: tuple[int, ...]
    """Of those, the ones that hold a non-finite value."""


@dataclass(frozen=True)
class Written:
    """An operator in the source, whether as a function, a method or a symbol."""

    node: ast.expr | ast.AugAssign
    op: str
    operands: tuple[ast.expr, ...]
    keywords: tuple[ast.keyword, ...] = ()
    is_function: bool = False


class Source:
    """One file, with the edits that have been asked for."""

    def __init__(self, file: str, package: str | None) -> None:
        self._file, self._lines = file, linecache.getlines(file)
        self._tree, self._bytes = ast.parse("".join(self._lines)), "".join(self._lines).encode()
        self._edits: dict[ast.AST, Callable[[], str]] = {}
        self._imports = dict(_modules_in(package, self._tree)) | dict(_imports_in(self._tree))
        self._needs_torch = False
        self._names: dict[tuple[str, ast.AST], str] = {}
        self._assumptions: dict[str, None] = {}

    def find(self, replaced: Replaced) -> Written:
        """By its position if Python has told that, and otherwise only if the line leaves no doubt."""
        line, ops = replaced.spot.line, (replaced.op, replaced.spot.op)
        if [text.strip() for text in self._lines[line - 1 : line]] != [replaced.spot.source]:  # the file was edited
            raise Unwritable
        found = [each for each in map(self.written, ast.walk(self._tree)) if each is not None]
        if replaced.end is not None:
            found = [each for each in found if (each.node.end_lineno, each.node.end_col_offset) == replaced.end]
            # A module's call has any name. Nothing else can end at the same bracket.
            found = [each for each in found if each.op in ops] or [each for each in found if _is_call(each)]
        else:
            found = [each for each in found if each.op in ops and each.node.lineno <= line <= _last_line(each.node)]
        if len(found) != 1 or self._has_an_unknown_receiver(found[0]):
            raise Unwritable
        return found[0]

    def written(self, node: ast.AST) -> Written | None:
        if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _OPERATORS:
            operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
            return Written(node, _OPERATORS[type(node.op)], operands)
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute | ast.Name):
            return None
        root = ast.unparse(node.func).partition(".")[0]
        if isinstance(node.func, ast.Attribute) and root not in self._imports or _has_a_call(node.func):
            assert isinstance(node.func, ast.Attribute)
            return Written(node, spelling(node.func.attr), (node.func.value, *node.args), tuple(node.keywords))
        name = self.full_name(node.func)
        op = spelling(name.rpartition(".")[2]) if name.startswith("torch.") else ""
        return Written(node, op, tuple(node.args), tuple(node.keywords), is_function=True)

    def full_name(self, function: ast.expr) -> str:
        root, *path = ast.unparse(function).split(".")
        return ".".join([self._imports.get(root, root), *path])

    def definition(self, node: ast.expr) -> ast.expr:
        """What a local name stands for, if one plain assignment before it says so and its inputs are unchanged."""
        if not isinstance(node, ast.Name):
            return node
        scopes = [each for each in ast.walk(self._tree) if isinstance(each, ast.FunctionDef) and _holds(each, node)]
        inside = list(ast.walk(max(scopes, key=lambda each: each.lineno))) if scopes else []
        stores = [each for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
        stores = [each for each in stores if each.lineno < node.lineno]
        last = max((each for each in stores if each.id == node.id), key=lambda each: each.lineno, default=None)
        made = next((value for each in inside for target, value in _assigned(each) if target is last), None)
        branches = [each for each in inside if isinstance(each, ast.If | ast.For | ast.While | ast.Try)]
        if made is None or any(_holds(each, made) and not _holds(each, node) for each in branches):
            raise Unwritable
        read = {each.id for each in ast.walk(made) if isinstance(each, ast.Name)}
        if any(each.id in read and each.lineno >= made.lineno for each in stores):
            raise Unwritable
        return made

    def is_second_result_unused(self, call: ast.Call) -> bool:
        """As in ``a, _ = f()`` and ``f()[0]``."""
        users = [each for each in ast.walk(self._tree) if getattr(each, "value", None) is call]
        match users:
            case [ast.Subscript(slice=ast.Constant(value=0))]:
                return True
            case [ast.Assign(targets=[ast.Tuple(elts=[_, ast.Name(id="_")])])]:
                return True
        return False

    def torch_name(self, path: str) -> str:
        """The shortest way in which this file can name something of torch's."""
        known = [(name, full) for name, full in self._imports.items() if f"{path}.".startswith(f"{full}.")]
        self._needs_torch |= not known
        return min((name + path.removeprefix(full) for name, full in known), key=len, default=path)

    def fresh_name(self, wanted: str, owner: ast.AST) -> str:
        """One that neither the file nor the edit of another node uses."""
        if (wanted, owner) not in self._names:
            taken = {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)}
            taken |= {node.arg for node in ast.walk(self._tree) if isinstance(node, ast.arg)}
            taken |= set(self._names.values())
            candidates = (wanted, *(f"{wanted}{count}" for count in range(2, len(taken) + 2)))
            self._names[wanted, owner] = next(name for name in candidates if name not in taken)
        return self._names[wanted, owner]

    def named(self, node: ast.expr, wanted: str) -> tuple[str, str]:
        """How to write an operand for the first time and again, so that it is computed once."""
        if isinstance(node, ast.Name):
            return node.id, node.id
        name = self.fresh_name(wanted, node)
        return f"({name} := {self.text(node)})", name

    def named_in_place(self, node: ast.expr, wanted: str) -> str:
        """Give an expression of an earlier line a name where it stands, and return that name."""
        is_new, name = (wanted, node) not in self._names, self.fresh_name(wanted, node)
        if is_new:
            write = self._edits.get(node, lambda: self.spliced(node, {}))
            self.edit(node, lambda: f"({name} := {write()})")
        return name

    def assume(self, condition: str) -> None:
        """The patch says so in a comment."""
        self._assumptions[f"# this assumes that {condition}"] = None

    def edit(self, node: ast.AST, write: Callable[[], str]) -> None:
        self._edits[node] = write

    def text(self, node: ast.AST) -> str:
        """With the edits in it."""
        return self._edits[node]() if node in self._edits else self.spliced(node, {})

    def atom(self, node: ast.AST) -> str:
        """So that a method can be called on it."""
        text = self.text(node)
        return text if _is_atom(text) else f"({text})"

    def spliced(self, node: ast.AST, instead: dict[ast.AST, str]) -> str:
        """The node as it is written, but for some of its parts."""
        return self._between(*self._span(node), ast.iter_child_nodes(node), instead)

    def patch(self, line: int | None, *, is_culprits_file: bool) -> str:
        """The edited lines. Unless they are just the culprit's ``line``, a comment says which they replace."""
        for node in list(self._edits):
            self.text(node)  # which may add an edit of an earlier line
        changed = [node for node in self._edits if self.text(node) != self.spliced(node, {})]
        if not changed:
            raise Unwritable
        self._edits = {node: self._edits[node] for node in changed}
        first, last = min(self._position(each)[0] for each in changed), max(map(_last_line, changed))
        start, end = self._offset(first, 0), self._offset(last + 1, 0)
        edited = self._between(start, end, [self._tree], {})
        with warnings.catch_warnings():  # only the compiler knows where ``:=`` is not allowed
            warnings.simplefilter("ignore")
            whole = self._bytes[:start].decode() + edited + self._bytes[end:].decode()
            compile(whole, self._file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
        notes = [f"# in place of {lines} of {os.path.basename(self._file)}"]
        notes = [] if is_culprits_file and first == last == line else notes
        notes += [*self._assumptions, *(["import torch"] if self._needs_torch else [])]
        return "\n".join([*notes, textwrap.dedent(edited).rstrip()])

    def _has_an_unknown_receiver(self, call: Written) -> bool:
        """A name that this file never binds may be a module, and no tensor."""
        receiver = call.operands[0] if isinstance(call.node, ast.Call) and not call.is_function else None
        if not isinstance(receiver, ast.Name):
            return False
        nodes = list(ast.walk(self._tree))
        bound = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        return receiver.id not in bound | {each.arg for each in nodes if isinstance(each, ast.arg)}

    def _between(self, start: int, end: int, nodes: Iterable[ast.AST], instead: dict[ast.AST, str]) -> str:
        pending, found = list(nodes), []
        while pending:
            node = pending.pop()
            if node in instead or node in self._edits:
                found.append((*self._span(node), instead[node] if node in instead else self.text(node)))
            else:
                pending += ast.iter_child_nodes(node)
        parts = []
        for begins, ends, text in sorted(found):
            before, after = self._bytes[start:begins].decode(), self._bytes[ends:end].decode()
            if _GROUPS.search(before) and after.startswith(")") and _is_atom(text):
                before, ends = before[:-1], ends + 1
            parts += [before, text]
            start = ends
        return "".join(parts) + self._bytes[start:end].decode()

    def _span(self, node: ast.AST) -> tuple[int, int]:
        first, column, last, end = self._position(node)
        return self._offset(first, column), self._offset(last, end)

    @staticmethod
    def _position(node: ast.AST) -> tuple[int, int, int, int]:
        assert isinstance(node, ast.expr | ast.stmt | ast.keyword) and node.end_col_offset is not None
        return node.lineno, node.col_offset, _last_line(node), node.end_col_offset

    def _offset(self, line: int, column: int) -> int:
        return sum(len(each.encode()) for each in self._lines[: line - 1]) + column


def _modules_in(package: str | None, tree: ast.AST) -> Iterable[tuple[str, str]]:
    """Those that came with a star, or from a notebook's other cells."""
    if any(isinstance(node, ast.Name) and node.id == "torch" for node in ast.walk(tree)):
        yield "torch", "torch"
    names = getattr(sys.modules.get(package or ""), "__dict__", {})
    yield from ((name, each.__name__) for name, each in names.items() if isinstance(each, types.ModuleType))


def _imports_in(tree: ast.AST) -> Iterable[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                root = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (root, root)
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def _assigned(node: ast.AST) -> Iterable[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return zip(targets, values, strict=True) if len(targets) == len(values) else ()
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
            return [(target, value)]
    return ()


def _is_atom(text: str) -> bool:
    if "\n" in text:
        return False
    node = ast.parse(f"({text})", mode="eval").body
    return isinstance(node, _ATOMS) or isinstance(node, ast.NamedExpr) and text.startswith("(")


def _is_call(written: Written) -> bool:
    return isinstance(written.node, ast.Call)


def _has_a_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call | ast.Subscript | ast.BinOp) for each in ast.walk(node))


def _last_line(node: ast.AST) -> int:
    return getattr(node, "end_lineno", None) or 0


def _holds(outer: ast.stmt, inner: ast.stmt | ast.expr) -> bool:
    return outer.lineno <= inner.lineno <= _last_line(outer)
