"""What the package declares, and what it imports."""

import ast
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lightning_nanwatch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def names_in(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def libraries_in(statements):
    found = {alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names}
    found |= {node.module for node in statements if isinstance(node, ast.ImportFrom)}
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {"lightning_nanwatch"}


def test_every_import_is_declared():
    """One inside a function may be that of an extra for users."""
    modules = [ast.parse(path.read_text()) for path in (ROOT / "lightning_nanwatch").rglob("*.py")]
    required, providers = names_in(PROJECT["dependencies"]), packages_distributions()
    extras = [texts for extra, texts in PROJECT["optional-dependencies"].items() if extra not in ("dev", "models")]

    def undeclared(statements, declared):
        return {name for name in libraries_in(statements) if not declared & names_in(providers.get(name, [name]))}

    at_the_top = [node for module in modules for node in module.body]
    assert {"torch", "lightning_utilities"} <= libraries_in(at_the_top)
    assert not undeclared(at_the_top, required)
    anywhere = [node for module in modules for node in ast.walk(module)]
    assert not undeclared(anywhere, required.union(*map(names_in, extras)))


def test_the_version_is_the_same_everywhere():
    assert lightning_nanwatch.__version__ == PROJECT["version"]
    assert f"\n## {PROJECT['version']}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_importing_the_package_pulls_in_no_optional_library():
    code = (
        "import sys, lightning.pytorch; before = set(sys.modules); import lightning_nanwatch;"
        "assert not {'PIL', 'matplotlib', 'accelerate', 'transformers', 'trl'} & (sys.modules.keys() - before)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
