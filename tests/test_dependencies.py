"""pyproject.toml against what the code imports."""

import ast
import sys
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OWN = {"qiskit_qnn", "tests", "benchmarks"}
# Imports don't show a private attribute, or an interface that its package calls unstable.
USED_PRIVATELY = {"dask", "distributed", "llvmlite", "numba", "qiskit", "qiskit-aer"}
USED_PRIVATELY |= {"qiskit-ibm-runtime", "qiskit-machine-learning", "scipy"}
# These may not be installed, and then nothing says which package they are from.
NAMED_OTHERWISE = {"cuda": "cuda-bindings", "cupy": "cupy-cuda13x"}
distributions = cache(metadata.packages_distributions)


def declared(*extras):
    groups = [PROJECT["dependencies"], *(PROJECT["optional-dependencies"][e] for e in extras)]
    requirements = [Requirement(line) for group in groups for line in group]
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


@cache
def imported(folder):
    """The dotted names that a folder's code imports from other packages, in functions too."""
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.split(".")[0] not in OWN | sys.stdlib_module_names}


def package_of(name):
    module = name.split(".")[0]
    return canonicalize_name(
        NAMED_OTHERWISE.get(module) or distributions().get(module, [module])[0]
    )


@pytest.mark.parametrize(
    ("folder", "extra"), [("qiskit_qnn", "dask"), ("tests", "dev"), ("benchmarks", "bench")]
)
def test_every_imported_package_is_declared(folder, extra):
    packages = set(map(package_of, imported(folder)))
    assert "numpy" in packages
    assert packages - declared(extra, "torch", "gpu").keys() == set()


@pytest.mark.parametrize("extra", ["dask", "dev"])
def test_a_package_whose_private_parts_we_use_has_an_upper_bound(extra):
    private = USED_PRIVATELY | {package_of(name) for name in imported("qiskit_qnn") if "._" in name}
    requirements = declared(extra).items()
    bounded = {name for name, r in requirements if any(s.operator == "<" for s in r.specifier)}
    assert private - bounded == set()


def test_the_versions_that_are_tested_are_within_the_bounds():
    requirements = declared("dev").items()
    assert [name for name, r in requirements if metadata.version(name) not in r.specifier] == []
