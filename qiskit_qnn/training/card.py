"""Answering an optimizer's queries on a GPU, which keeps the fit's rows from step to step.

A step sends the weights and the numbers of its rows, and gets the rows' outputs and the gradient.
The head and the loss stay on the host, because a user may have written them with NumPy.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.native.cuda.card import Table, current_card
from qiskit_qnn.backends.native.cuda.circuit import CardCircuit, card_circuit
from qiskit_qnn.training.batches import PaddedRows
from qiskit_qnn.training.measuring import Answer, Meter, Validation
from qiskit_qnn.training.optimizers.protocol import Query


class CardMeter(Meter):
    """A ``Meter`` whose angles, and their derivatives, never leave the card."""

    @cached_property
    def _circuit(self) -> CardCircuit:
        return card_circuit(self._evaluator, self._model.lowered)

    @cached_property
    def _features(self) -> Table:
        return Table(self._batcher.task.features)

    def answer(
        self,
        query: Query,
        active: Bools,
        validation: Validation,
        rng: np.random.Generator,
        key: str,
    ) -> Answer:
        if query.want == "jacobian" or query.angles:  # The optimizer works on the host's angles.
            return super().answer(query, active, validation, rng, key)
        batch, measurements = self._batcher.batch(query.batches, active), []
        for place, point in enumerate([*query.points, *query.references]):
            wants_gradient = query.want == "pullback" and place < len(query.points)
            outputs, pullback = self._run(point, batch, wants_gradient)
            measurements.append(self._measured(point, batch, outputs, pullback))

        totals = np.zeros((2, len(active)))
        most_rows = self._batcher.n_validation[validation.due].max(initial=0)
        for start in range(0, most_rows, self._rows_per_call):
            rows = self._validation_rows(start, validation.due)
            outputs, _ = self._run(validation.weights, rows, False)
            totals += self._validated(validation.weights, rows, outputs)
        usage = self._evaluator.estimate(list(self.requests(query, active, validation.due)))
        return Answer(measurements, totals[0], totals[1], usage, ())

    def _run(
        self, weights: Floats, rows: PaddedRows, wants_gradient: bool
    ) -> tuple[Floats, Callable[[Floats], Floats] | None]:
        """Give the (models, rows, outputs), and if wanted a pullback to the weights."""
        card, (n_models, width) = current_card(), rows.real.shape
        if rows.numbers is None:
            X = card.upload(rows.features.reshape(n_models * width, -1))
        else:
            X = self._features.on(card).take(card.upload(rows.numbers.ravel().clip(0)), axis=0)
        if X.dtype == np.float32:  # A huge table is kept in single precision.
            X = X.astype(float)
        w = card.upload(self._model.split(weights)[0])
        w = w[0] if n_models == 1 else w.repeat(width, axis=0)
        outputs, to_weights = self._circuit.vjp(card, X, w, inputs=False, weights=wants_gradient)

        def pullback(d_outputs: Floats) -> Floats:
            _, gradient = to_weights(card.upload(d_outputs.reshape(n_models * width, -1)))
            if n_models > 1:
                gradient = gradient.reshape(n_models, width, w.shape[1]).sum(axis=1)
            return card.download(gradient).reshape(n_models, w.shape[-1])

        padded = card.download(outputs).reshape(n_models, width, -1) * rows.real[..., None]
        return padded, pullback if wants_gradient else None
