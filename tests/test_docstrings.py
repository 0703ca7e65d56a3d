"""``help()`` is enough: every public name documents its parameters, its result and an example.

The examples themselves run as doctests, with the rest of the tests.
"""

import inspect
import re

import pytest

import qiskit_qnn
from qiskit_qnn import QNNClassifier, QNNRegressor, analysis, experiments, plots
from qiskit_qnn.circuits.layers import angle_encoding, strongly_entangling


def public_objects():
    exported = [
        getattr(module, name)
        for module in (qiskit_qnn, analysis, experiments, plots)
        for name in module.__all__
    ]
    methods = [
        method
        for owner in filter(inspect.isclass, exported)
        for name, method in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_") and method.__module__.startswith("qiskit_qnn")
    ]
    found = [*filter(callable, exported), *methods, angle_encoding, strongly_entangling]
    return list(dict.fromkeys(found))


def section(documented, heading):
    """The text under a heading of a NumPy-style docstring, or "" if there is none."""
    parts = re.split(r"^([A-Z][\w ]+)\n-{3,}\n", inspect.getdoc(documented), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True)).get(heading, "")


def described_names(documented, heading):
    """The names in a section that have an indented description under them."""
    entries = re.findall(r"^\**(\w[\w, ]*?)(?: : .*)?\n {4}\S", section(documented, heading), re.M)
    return {name for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("public", public_objects(), ids=lambda public: public.__qualname__)
def test_parameters_result_and_example_are_documented(public):
    signature = inspect.signature(public)
    assert described_names(public, "Parameters") == signature.parameters.keys() - {"self"}
    if inspect.isclass(public):
        assert described_names(public, "Attributes")
    elif signature.return_annotation is not None:
        assert section(public, "Returns")
    assert ">>> " in section(public, "Examples")


@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_the_documented_attributes_are_those_of_a_fitted_model(kind):
    model = kind(backend="exact", max_steps=1).fit([[0.0], [1.0]], [0, 1])
    fitted = {name for name in dir(model) if name.endswith("_") and not name.startswith("_")}
    assert described_names(kind, "Attributes") == fitted | {"feature_names_in_"}
