"""Quantum neural networks from Qiskit circuits, as scikit-learn estimators.

Start with ``QNNClassifier`` or ``QNNRegressor``. ``crossval`` compares their settings with
classical models, and ``save`` and ``load`` keep a fitted model in a file. ``QNN`` and
``ProbabilityQNN`` make a circuit a differentiable function, for your own training loop, and
``qiskit_qnn.torch.QuantumLayer`` puts one in a PyTorch model. The subpackages ``plots`` and
``analysis`` draw and analyse models, and ``losses`` and ``optimizers`` let you write your own.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qiskit_qnn.estimators import QNNClassifier, QNNRegressor, textbook_classifier
    from qiskit_qnn.estimators.saving import load, save
    from qiskit_qnn.experiments import crossval
    from qiskit_qnn.networks.probability_qnn import ProbabilityQNN
    from qiskit_qnn.networks.qnn import QNN

__all__ = [
    "QNN",
    "ProbabilityQNN",
    "QNNClassifier",
    "QNNRegressor",
    "crossval",
    "load",
    "save",
    "textbook_classifier",
]

# Imported on first use, so that `qiskit-qnn --help` doesn't wait for Qiskit.
_HOMES = {
    "QNN": "networks.qnn",
    "ProbabilityQNN": "networks.probability_qnn",
    "QNNClassifier": "estimators",
    "QNNRegressor": "estimators",
    "crossval": "experiments",
    "load": "estimators.saving",
    "save": "estimators.saving",
    "textbook_classifier": "estimators",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
