"""The optimizers, by the name that ``optimizer=`` takes. ``qiskit_qnn.optimizers`` exports them."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qiskit_qnn.training.optimizers.protocol import Optimizer

# Classes are named and not imported, so that the command can list them without loading Qiskit.
OPTIMIZERS = {
    "adam": f"{__name__}.descent:Adam",
    "sgd": f"{__name__}.descent:Sgd",
    "nesterov": f"{__name__}.descent:Nesterov",
    "adagrad": f"{__name__}.descent:Adagrad",
    "gauss_newton": f"{__name__}.gauss_newton:GaussNewton",
    "surrogate": f"{__name__}.surrogate:Surrogate",
    "spsa": f"{__name__}.descent:Spsa",
    "lbfgs": f"{__name__}.lbfgs:Lbfgs",
    "natural_gradient": f"{__name__}.natural_gradient:NaturalGradient",
}


def optimizer_named(name: str) -> "Optimizer":
    """The optimizer with this name."""
    optimizer: Optimizer = resolve_name(OPTIMIZERS[name])()
    return optimizer
