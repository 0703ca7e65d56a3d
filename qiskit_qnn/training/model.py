"""A lowered circuit with its head and loss: all that training knows of an architecture."""

from dataclasses import dataclass, replace

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.simulated_noise import lowered_for
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.training.heads import Head, Loss


@dataclass(frozen=True)
class Model:
    """A lowered circuit, a head and a loss.

    Weights are (models, n): each model's circuit weights, then its head's.
    """

    lowered: Lowered
    head: Head
    loss: Loss

    def on(self, backend: Backend) -> "Model":
        """The model as that backend runs it. Under a noise model, it keeps every gate."""
        lowered = lowered_for(backend, self.lowered)
        return self if lowered is self.lowered else replace(self, lowered=lowered)

    def split(self, weights: Floats) -> tuple[Floats, Floats]:
        """Split (models, n) weights into the circuit's and the head's."""
        boundary = self.lowered.angles.n_weights
        return weights[:, :boundary], weights[:, boundary:]
