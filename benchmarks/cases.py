"""The problems that the speed benchmark times, as plain data that every contender can read."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from qiskit_qnn.arrays import Floats

SHOTS = 1024
#: The steps of a whole fit.
FIT_STEPS = 2000


@dataclass(frozen=True)
class Case:
    """One step of mean squared loss and its gradient, or with ``predict`` the outputs alone.

    ``textbook`` is angle encoding and strongly entangling layers, with Z on qubit 0.
    ``zz`` is ``zz_feature_map`` and ``efficient_su2``, with Z on every qubit.
    ``states`` is ``textbook`` with random complex states as the rows, in amplitude encoding.
    """

    qubits: int
    rows: int
    circuit: Literal["textbook", "zz", "states"] = "textbook"
    layers: int = 3
    backend: Literal["exact", "sampled", "aer", "fake_fez"] = "exact"
    shots: int = SHOTS
    predict: bool = False
    #: How many times faster than the fastest peer we mean to be.
    target: float | None = None
    threads: int | None = None
    #: Peers that are known to need over 20 s for a call, and so aren't started unless asked for.
    too_slow: tuple[str, ...] = ()

    @property
    def n_outputs(self) -> int:
        return self.qubits if self.circuit == "zz" else 1

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        if self.circuit != "zz":
            return self.layers, self.qubits, 3
        return self.layers + 1, 2, self.qubits

    @property
    def label(self) -> str:
        notes = [
            f"{self.qubits} × {self.rows:,}",
            "ZZ map + SU2" * (self.circuit == "zz"),
            f"{self.layers} layer{'s' * (self.layers > 1)}" * (self.layers != 3),
            "prediction" * self.predict,
            f"`{self.backend}`" * (self.backend != "exact"),
            f"{self.shots:,} shots" * (self.shots != SHOTS),
        ]
        return ", ".join(filter(None, notes))

    def data(self) -> tuple[Floats, Floats, Floats]:
        """Features, flat weights and targets, the same in every process."""
        rng = np.random.default_rng(0)
        weights = rng.random(self.weight_shape).ravel()
        features = rng.uniform(0, np.pi, (self.rows, self.qubits))
        if self.circuit == "states":
            features = rng.normal(size=(self.rows, 2 << self.qubits)).view(complex)
            features /= np.linalg.norm(features, axis=1, keepdims=True)
        return features, weights, rng.choice([-1.0, 1.0], (self.rows, self.n_outputs))


CASES = {
    "4x32": Case(4, 32, target=8),
    "8x32": Case(8, 32, target=20),
    "12x32": Case(12, 32, target=20, too_slow=("qiskit",)),
    "16x32": Case(16, 32, target=15, too_slow=("qiskit",)),
    "20x1": Case(20, 1, too_slow=("jax", "qiskit")),
    "20x4": Case(20, 4, target=10, too_slow=("jax", "qiskit")),
    "zz": Case(10, 32, "zz", target=10, too_slow=("qiskit",)),
    "predict": Case(4, 100_000, predict=True, too_slow=("lightning", "qiskit")),
    "aer": Case(4, 5, backend="aer", target=35),
    "sampled": Case(4, 5, backend="sampled", target=1000),
}
