"""A lowered circuit with its head and loss: all that training knows of an architecture."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Evaluator, Request
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.training.heads import Head, Loss
from qiskit_qnn.training.randomness import Stream, generator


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


@dataclass(frozen=True)
class Predictor:
    """Scores for any number of rows, from all models at once, in bounded memory."""

    model: Model
    evaluator: Evaluator
    n_models: int
    shots: int

    def _chunks(self, n_rows: int) -> Iterator[tuple[slice, Request]]:
        size = max(1, self.evaluator.chunk_rows // self.n_models)
        for start in range(0, n_rows, size):
            rows = min(size, n_rows - start) * self.n_models
            yield slice(start, start + size), Request(rows, output_shots=self.shots)

    def requests(self, n_rows: int) -> list[Request]:
        return [request for _, request in self._chunks(n_rows)]

    def scores(
        self, X: Floats, scale: Callable[[Floats], Floats], weights: Floats, seed: int
    ) -> Iterator[tuple[slice, Floats]]:
        """Each chunk's rows, and its (models, rows, scores)."""
        lowered, (circuit_weights, head_weights) = self.model.lowered, self.model.split(weights)
        self.evaluator.admit(self.evaluator.estimate(self.requests(len(X))))
        try:
            for rows, request in self._chunks(len(X)):
                features = np.ascontiguousarray(scale(X[rows]))
                angles = lowered.angles(features[None], circuit_weights).angles
                # The same rows meet the same shot noise again, and other rows other noise.
                rng = generator(seed, Stream.PREDICTION, rows.start, zlib.crc32(features.data))
                flat = angles.reshape(request.rows, lowered.angles.n_slots)
                outputs = lowered.observables.outputs(
                    self.evaluator.evaluate(flat, request, rng).values
                )
                by_model = outputs.reshape(self.n_models, len(features), -1)
                yield rows, self.model.head.scores(head_weights, by_model)
        finally:
            self.evaluator.close()
