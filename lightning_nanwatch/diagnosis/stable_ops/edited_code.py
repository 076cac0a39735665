"""Let the loaded functions of a file run its edited text, for the length of a replay. No file is changed."""

import ast
import contextlib
import gc
import linecache
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.source_edit import SourceEdit, with_edits

_MOST_OBJECTS = 50_000


@contextlib.contextmanager
def edits_in_force(edits: Sequence[SourceEdit]) -> Iterator[None]:
    """A function that cannot be found or given the new code runs as it was written, and so fails as before."""
    with Patches() as patches:
        for file in dict.fromkeys(edit.file for edit in edits):
            _swap_code(file, [edit for edit in edits if edit.file == file], patches)
        yield


def _swap_code(file: str, edits: Sequence[SourceEdit], patches: Patches) -> None:
    lines = linecache.getlines(file)
    if any(edit.found_in(lines) != edit for edit in edits):  # this rank has another version of the file
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old = _codes_in(ast.parse("".join(lines)), file)
        new = _codes_in(_with_old_line_numbers(ast.parse(with_edits(lines, edits)), edits), file)
    for function in _functions_of(file):
        code = function.__code__
        before, after = old[code.co_name, code.co_firstlineno], new[code.co_name, code.co_firstlineno]
        # An import hook may have run other code than the text compiles to. Only lambdas share a name and a line.
        index = before.index(code) if code in before else 0
        if not before or len(before) != len(after) or len(before) > 1 and code not in before:
            continue
        if before[index] != after[index] and after[index].co_freevars == code.co_freevars:
            patches.callback(setattr, function, "__code__", code)
            function.__code__ = after[index]
            if any(edit.needs_torch for edit in edits) and "torch" not in function.__globals__:
                patches.callback(function.__globals__.pop, "torch", None)
                function.__globals__["torch"] = torch


def _with_old_line_numbers(tree: ast.Module, edits: Sequence[SourceEdit]) -> ast.Module:
    """The repairs that are in force, and the functions, are known by their lines."""
    nodes: list[Any] = [node for node in ast.walk(tree) if hasattr(node, "end_col_offset")]
    for edit in sorted(edits, key=SourceEdit.span):
        last, added = edit.span()[1][0], edit.new.count("\n") - edit.old.count("\n")
        for node in nodes if added else ():
            node.lineno, node.end_lineno = (
                line - added if line >= last + added else min(line, last) for line in (node.lineno, node.end_lineno)
            )
            if node.lineno == node.end_lineno:
                node.end_col_offset = max(node.col_offset, node.end_col_offset)
    return tree


def _codes_in(tree: ast.Module, file: str) -> defaultdict[tuple[str, int], list[CodeType]]:
    """By name and first line."""
    found = defaultdict(list)
    codes = [compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    for code in codes:
        found[code.co_name, code.co_firstlineno].append(code)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


def _functions_of(file: str) -> set[FunctionType]:
    """Code that runpy or a notebook has run is in no module, and the collector does not list what is frozen."""
    objects = gc.get_objects()
    if id(sys.modules) not in map(id, objects):  # it is frozen. gc.get_freeze_count() would count a million objects
        objects += _held_by_module(file)
    return {held for held in objects if type(held) is FunctionType and held.__code__.co_filename == file}


def _held_by_module(file: str) -> list[object]:
    """The nearest first, without entering another module."""
    namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    own = [names for names in namespaces if names.get("__file__") == file]
    importers = [names.get("__loader__") for names in own]  # an import hook may hold the whole application
    pending, seen, found = deque[object](own), set(map(id, [*namespaces, *importers])), list[object]()
    while pending and len(found) < _MOST_OBJECTS:
        for held in gc.get_referents(pending.popleft()):
            if gc.is_tracked(held) and id(held) not in seen:
                seen.add(id(held))
                found.append(held)
                pending.append(held)
    return found
