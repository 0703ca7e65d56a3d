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
# A change to the private parts that we use of these could break every fit, or go unnoticed.
BOUNDED = {"numba", "qiskit", "qiskit-aer", "qiskit-ibm-runtime"}
# What Google Colab had in August 2026.
COLAB = {"numpy": "2.1.3", "pandas": "2.2.3", "scikit-learn": "1.6.1", "numba": "0.61.2"}
COLAB |= {"llvmlite": "0.44.0", "pyarrow": "18.1.0"}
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


@pytest.mark.parametrize(
    ("operator", "expected"), [("<", BOUNDED), (">=", declared("dask").keys())]
)
def test_every_package_has_a_lower_bound_and_few_have_an_upper_one(operator, expected):
    requirements = declared("dask").items()
    assert {n for n, r in requirements if operator in [s.operator for s in r.specifier]} == expected


def test_a_notebook_services_packages_can_stay():
    assert [name for name, has in COLAB.items() if has not in declared()[name].specifier] == []


def test_the_versions_that_are_tested_are_within_the_bounds():
    requirements = declared("dev").items()
    assert [name for name, r in requirements if metadata.version(name) not in r.specifier] == []
