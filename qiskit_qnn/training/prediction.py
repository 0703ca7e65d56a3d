"""A fitted model's scores for any number of rows, from all its models at once."""

import zlib
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend, Evaluator, Request, Usage
from qiskit_qnn.training.fitted import Setup
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.randomness import Stream, generator


class Predictor:
    """Runs rows through a model a chunk at a time, so that memory stays bounded."""

    def __init__(
        self, setup: Setup, keywords: Keywords, backend: Backend, evaluator: Evaluator
    ) -> None:
        architecture = setup.architecture
        self._model, self._n_models = architecture.model.on(backend), architecture.n_models
        self._scaler, shots = setup.scaler, keywords.predict_shots
        if shots is None and architecture.recipe.shot_rule == "equal":
            shots = keywords.shots or backend.shots
        self._shots = shots or DEFAULT_SHOTS
        self._evaluator = evaluator

    def price(self, n_rows: int) -> Usage:
        """What predicting this many rows would spend."""
        return self._evaluator.estimate([request for _, request in self._chunks(n_rows)])

    def scores(self, X: Floats, weights: Floats, seed: int) -> Iterator[tuple[slice, Floats]]:
        """Yield each chunk's slice of ``X``, with its (models, rows, scores) array."""
        lowered, (circuit_weights, head_weights) = self._model.lowered, self._model.split(weights)
        self._evaluator.admit(self.price(len(X)))
        with closing(self._evaluator):
            for rows, request in self._chunks(len(X)):
                features = np.ascontiguousarray(self._scaler(X[rows]))
                angles = lowered.angles(features[None], circuit_weights).angles
                # The same rows meet the same shot noise again, and other rows other noise.
                rng = generator(seed, Stream.PREDICTION, rows.start, zlib.crc32(features.data))
                flat = angles.reshape(request.rows, lowered.angles.n_slots)
                values = self._evaluator.evaluate(flat, request, rng).values
                outputs = lowered.observables.outputs(values)
                by_model = outputs.reshape(self._n_models, len(features), -1)
                yield rows, self._model.head.scores(head_weights, by_model)

    def _chunks(self, n_rows: int) -> Iterator[tuple[slice, Request]]:
        size = max(1, self._evaluator.chunk_rows // self._n_models)
        for start in range(0, n_rows, size):
            rows = min(size, n_rows - start) * self._n_models
            yield slice(start, start + size), Request(rows, output_shots=self._shots)
