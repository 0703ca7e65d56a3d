"""A lowered circuit with its head and loss: all that training knows of an architecture."""

from dataclasses import dataclass

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.training.heads import Head, Loss


@dataclass(frozen=True)
class Model:
    """Weights are (models, n): each model's circuit weights, then its head's."""

    lowered: Lowered
    head: Head
    loss: Loss

    @property
    def n_weights(self) -> int:
        return self.lowered.angles.n_weights + self.head.n_weights

    def split(self, weights: Floats) -> tuple[Floats, Floats]:
        """The circuit's weights and the head's."""
        boundary = self.lowered.angles.n_weights
        return weights[:, :boundary], weights[:, boundary:]
