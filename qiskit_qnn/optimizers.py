"""Optimizers: the base class for your own, the values that it works with, and the built-in ones.

Pass an instance as an estimator's ``optimizer``. ``Optimizer`` has an example.
"""

from qiskit_qnn.training.optimizers.descent import Adagrad, Adam, Nesterov, Sgd, Spsa
from qiskit_qnn.training.optimizers.gauss_newton import GaussNewton
from qiskit_qnn.training.optimizers.lbfgs import Lbfgs
from qiskit_qnn.training.optimizers.natural_gradient import NaturalGradient
from qiskit_qnn.training.optimizers.protocol import Context, Measurement, Optimizer, Query, Update
from qiskit_qnn.training.optimizers.schedules import Outline
from qiskit_qnn.training.optimizers.surrogate import Surrogate
from qiskit_qnn.training.state import Settings, State

__all__ = [
    "Adagrad",
    "Adam",
    "Context",
    "GaussNewton",
    "Lbfgs",
    "Measurement",
    "NaturalGradient",
    "Nesterov",
    "Optimizer",
    "Outline",
    "Query",
    "Settings",
    "Sgd",
    "Spsa",
    "State",
    "Surrogate",
    "Update",
]

# A pickle names a class by its module, and only this one is sure to stay.
for _kind in map(globals().__getitem__, __all__):
    if issubclass(_kind, Optimizer):
        _kind.__module__ = __name__
