"""Find a replaced call in the source, and write the line with another expression in its place. No file is changed."""

import ast
import functools
import itertools
import linecache
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from lightning_nanwatch.base.source_edit import SourceEdit
from lightning_nanwatch.diagnosis.source_location import op_name
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_GROUPS = re.compile(r"(^|[-+*/@=,(]\s*|\breturn )\($")  # a bracket that only groups, and that an atom does not need
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


class Unwritable(Exception):
    """The source is not of a shape for which an edit is known."""


def require(condition: object) -> None:
    if not condition:
        raise Unwritable


@dataclass(frozen=True)
class ReplacedCall:
    site: CallSite
    op: str
    end: tuple[int, int] | None  # the line and column at which it ends
    tensor_count: int
    dtype: torch.dtype
    is_reflected: bool
    failed: bool  # its result, as it was written, is non-finite
    operands: tuple[int, ...]  # the positions of the arguments that an edit can select from
    non_finite: tuple[int, ...]  # of those, the ones that hold a non-finite value


@dataclass(frozen=True)
class SourceCall:
    """An operator in the source, whether as a function, a method or a symbol."""

    node: ast.expr | ast.AugAssign
    op: str
    operands: tuple[ast.expr, ...]
    keywords: tuple[ast.keyword, ...] = ()
    is_method: bool = False


class Source:
    """One file, with the ``edits`` that have been asked for: for each node, a function that writes its new text."""

    def __init__(self, file: str, package: str | None) -> None:
        self.edits: dict[ast.AST, Callable[[], str]] = {}
        self.assumptions: list[str] = []  # the patch states them in comments
        self._file = file
        self._lines = linecache.getlines(file)
        self._bytes = "".join(self._lines).encode()
        self._offsets = [0, 0, *itertools.accumulate(len(line.encode()) for line in self._lines)]  # by line number
        self._tree = _parsed("".join(self._lines))
        self._imports = dict(_imports_in(self._tree, package))
        self._bound = {name.id for name in _stores(self._tree)} | {arg.arg for arg in nodes_in(self._tree, ast.arg)}
        self._names: dict[tuple[str, ast.AST], str] = {}
        self._needs_torch = False

    def find(self, replaced: ReplacedCall) -> SourceCall:
        """By its position if Python has told that, and otherwise only if the line leaves no doubt."""
        line, ops = replaced.site.line, (replaced.op, replaced.site.op)
        require([text.strip() for text in self._lines[line - 1 : line]] == [replaced.site.source])  # not edited since
        last = line if replaced.end is None else replaced.end[0]
        nodes = [node for node in nodes_in(self._tree, ast.Call | ast.BinOp | ast.AugAssign) if _holds(node, last)]
        calls = list(filter(None, map(self.as_call, nodes)))
        if replaced.end is None:
            found = [call for call in calls if call.op in ops]
        else:  # a module's call has any name, and nothing else can end at the same bracket
            calls = [call for call in calls if (call.node.end_lineno, call.node.end_col_offset) == replaced.end]
            found = [call for call in calls if call.op in ops] or [c for c in calls if isinstance(c.node, ast.Call)]
        require(len(found) == 1)
        if found[0].is_method and isinstance(receiver := found[0].operands[0], ast.Name):
            # A name that this file never binds may be a module, and no tensor.
            require(receiver.id in self._bound)
        return found[0]

    def as_call(self, node: ast.AST) -> SourceCall | None:
        if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _OPERATORS:
            operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
            return SourceCall(node, _OPERATORS[type(node.op)], operands)
        if not isinstance(node, ast.Call) or not isinstance(func := node.func, ast.Attribute | ast.Name):
            return None
        is_computed = nodes_in(func, ast.Call | ast.Subscript | ast.BinOp)
        if isinstance(func, ast.Attribute) and (is_computed or ast.unparse(func).split(".")[0] not in self._imports):
            return SourceCall(node, op_name(func.attr), (func.value, *node.args), tuple(node.keywords), is_method=True)
        name = self.full_name(func)
        op = op_name(name.rpartition(".")[2]) if name.startswith("torch.") else ""
        return SourceCall(node, op, tuple(node.args), tuple(node.keywords))

    def full_name(self, function: ast.expr) -> str:
        root, *path = ast.unparse(function).split(".")
        return ".".join([self._imports.get(root, root), *path])

    def definition(self, node: ast.expr) -> ast.expr:
        """What a local name stands for, if one plain assignment before it says so and its inputs are unchanged."""
        if not isinstance(node, ast.Name):
            return node
        require(scopes := [scope for scope in nodes_in(self._tree, ast.FunctionDef) if _holds(scope, node.lineno)])
        scope = max(scopes, key=lambda scope: scope.lineno)
        stores = [store for store in _stores(scope) if store.lineno < node.lineno]
        last = max((store for store in stores if store.id == node.id), key=lambda store: store.lineno, default=None)
        require(values := [value for child in ast.walk(scope) for target, value in _assigned(child) if target is last])
        made = values[0]
        branches = nodes_in(scope, ast.If | ast.For | ast.While | ast.Try)
        require(all(_holds(branch, node.lineno) for branch in branches if _holds(branch, made.lineno)))
        read = {name.id for name in nodes_in(made, ast.Name)}
        require(all(store.lineno < made.lineno for store in stores if store.id in read))
        return made

    def is_second_result_unused(self, call: ast.AST) -> bool:
        """As in ``f()[0]`` and ``a, _ = f()``."""
        match [node for node in ast.walk(self._tree) if getattr(node, "value", None) is call]:
            case [ast.Subscript(slice=ast.Constant(value=0)) | ast.Assign([ast.Tuple([_, ast.Name("_")])])]:
                return True
        return False

    def torch_name(self, path: str) -> str:
        """The shortest way in which this file can name something of torch's."""
        known = [(name, full) for name, full in self._imports.items() if f"{path}.".startswith(f"{full}.")]
        known = [(name, full) for name, full in known if name not in self._bound]  # as in B, T, F = x.shape
        self._needs_torch |= not known
        return min((name + path.removeprefix(full) for name, full in known), key=len, default=path)

    def fresh_name(self, wanted: str, owner: ast.AST) -> str:
        """One that neither the file nor the edit of another node uses."""
        taken = {name.id for name in nodes_in(self._tree, ast.Name)} | {a.arg for a in nodes_in(self._tree, ast.arg)}
        taken.update(self._names.values())
        candidates = (wanted, *(f"{wanted}{count}" for count in range(2, len(taken) + 2)))
        return self._names.setdefault((wanted, owner), next(name for name in candidates if name not in taken))

    def named(self, node: ast.expr, wanted: str) -> tuple[str, str]:
        """How to write an operand for the first time and again, so that it is computed once."""
        if isinstance(node, ast.Name):
            return node.id, node.id
        name = self.fresh_name(wanted, node)
        return f"({name} := {self.text(node)})", name

    def named_in_place(self, node: ast.expr, wanted: str) -> str:
        """Give an expression of an earlier line a name where it stands, and return that name."""
        if (wanted, node) not in self._names:
            write = self.edits.get(node, lambda: self.spliced(node, {}))
            self.edits[node] = lambda: f"({self.fresh_name(wanted, node)} := {write()})"
        return self.fresh_name(wanted, node)

    def text(self, node: ast.AST) -> str:
        return self.edits[node]() if node in self.edits else self.spliced(node, {})

    def atom(self, node: ast.AST) -> str:
        """The text, so that a method can be called on it."""
        return text if _is_atom(text := self.text(node)) else f"({text})"

    def other_arguments(self, call: SourceCall) -> str:
        return ", ".join(map(self.text, [*call.operands[1:], *call.keywords]))

    def spliced(self, node: ast.AST, instead: dict[ast.AST, str]) -> str:
        return self._between(*self._byte_range(node), ast.iter_child_nodes(node), instead)

    def edit(self, calls: str) -> SourceEdit:
        """All the edits as one, from the first node that changes to the last."""
        for node in list(self.edits):
            self.text(node)  # which may add an edit of an earlier line
        changed: list[Any] = [node for node in self.edits if self.text(node) != self.spliced(node, {})]
        require(changed)
        self.edits = {node: self.edits[node] for node in changed}
        first, last = min(node.lineno for node in changed), max(node.end_lineno for node in changed)
        start, end = self._offsets[first], self._offsets[last + 1]
        edited = self._between(start, end, [self._tree], {})
        with warnings.catch_warnings():  # only the compiler knows where ``:=`` is not allowed
            warnings.simplefilter("ignore")
            whole = self._bytes[:start].decode() + edited + self._bytes[end:].decode()
            compile(whole, self._file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        old = self._bytes[start:end].decode()
        ranges = [self._byte_range(node) for node in changed]
        before = self._bytes[start : min(begins for begins, _ in ranges)].decode()
        after = self._bytes[max(ends for _, ends in ranges) : end].decode()
        # Brackets that only grouped may have gone with the node.
        before, after = before.removesuffix("("), after.removeprefix(")")
        text = edited[len(before) : len(edited) - len(after)]
        return SourceEdit(self._file, first, old, len(before), len(old) - len(after), text, self._needs_torch, calls)

    def patch(self, edit: SourceEdit, culprits_line: int | None) -> str:
        """The edited lines. Unless they are just the culprit's, a comment says which they replace."""
        first, last = edit.line, edit.last_line
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
        notes = [] if first == last == culprits_line else [f"# in place of {lines} of {os.path.basename(self._file)}"]
        notes += [f"# this assumes that {condition}" for condition in dict.fromkeys(self.assumptions)]
        return "\n".join([*notes, *(["import torch"] if edit.needs_torch else []), textwrap.dedent(edit.new).rstrip()])

    def _between(self, start: int, end: int, nodes: Iterable[ast.AST], instead: dict[ast.AST, str]) -> str:
        pending, found = list(nodes), []
        while pending:
            node = pending.pop()
            if node in instead or node in self.edits:
                found.append((*self._byte_range(node), instead[node] if node in instead else self.text(node)))
            else:
                pending += ast.iter_child_nodes(node)
        result = ""
        for begins, ends, text in sorted(found):
            before = self._bytes[start:begins].decode()
            if _GROUPS.search(before) and self._bytes[ends:end].startswith(b")") and _is_atom(text):
                before, ends = before[:-1], ends + 1
            result += before + text
            start = ends
        return result + self._bytes[start:end].decode()

    def _byte_range(self, node: Any) -> tuple[int, int]:
        return self._offsets[node.lineno] + node.col_offset, self._offsets[node.end_lineno] + node.end_col_offset


def nodes_in(tree: ast.AST, kind: Any) -> list[Any]:
    nodes = _all_nodes(tree) if isinstance(tree, ast.Module) else ast.walk(tree)
    return [node for node in nodes if isinstance(node, kind)]


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    """One patch takes several ``Source``s of a file. None of them changes the tree."""
    return ast.parse(text)


@functools.lru_cache(maxsize=4)
def _all_nodes(tree: ast.Module) -> tuple[ast.AST, ...]:
    return tuple(ast.walk(tree))


def _stores(tree: ast.AST) -> list[ast.Name]:
    return [name for name in nodes_in(tree, ast.Name) if isinstance(name.ctx, ast.Store)]


def _holds(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno


def _imports_in(tree: ast.AST, package: str | None) -> Iterator[tuple[str, str]]:
    # Modules may also have come with a star, or from a notebook's other cells.
    yield from (("torch", "torch") for name in nodes_in(tree, ast.Name) if name.id == "torch")
    loaded = getattr(sys.modules.get(package or ""), "__dict__", {})
    yield from ((name, value.__name__) for name, value in loaded.items() if isinstance(value, ModuleType))
    for node in nodes_in(tree, ast.Import | ast.ImportFrom):
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"
            else:
                yield (alias.asname, alias.name) if alias.asname else (root := alias.name.partition(".")[0], root)


def _assigned(node: ast.AST) -> Iterable[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return zip(targets, values, strict=True) if len(targets) == len(values) else ()
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
            return [(target, value)]
    return ()


def _is_atom(text: str) -> bool:
    node = None if "\n" in text else ast.parse(f"({text})", mode="eval").body
    return isinstance(node, _ATOMS) or isinstance(node, ast.NamedExpr) and text.startswith("(")
