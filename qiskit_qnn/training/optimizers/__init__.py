"""The optimizers, by the name that ``optimizer=`` takes. To add one, write a file and a line."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qiskit_qnn.training.optimizers.protocol import Optimizer

# Classes are named and not imported, so that the command can list them without loading Qiskit.
OPTIMIZERS = {
    "adam": "descent:Adam",
    "sgd": "descent:Sgd",
    "nesterov": "descent:Nesterov",
    "adagrad": "descent:Adagrad",
    "gauss_newton": "gauss_newton:GaussNewton",
    "spsa": "descent:Spsa",
    "lbfgs": "lbfgs:Lbfgs",
}


@cache
def optimizer_class(name: str) -> type["Optimizer"]:
    """The class of the optimizer with this name."""
    found: type[Optimizer] = resolve_name(f"{__name__}.{OPTIMIZERS[name]}")
    return found
