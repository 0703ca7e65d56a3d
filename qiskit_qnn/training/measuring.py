"""Answering an optimizer's query: one backend call for all models' rows, shifts and validation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.protocol import Evaluation, Evaluator, Request, Usage
from qiskit_qnn.circuits.angles import Trace
from qiskit_qnn.model.architecture import Model
from qiskit_qnn.training.batches import Batcher, PaddedRows
from qiskit_qnn.training.optimizers.protocol import Measurement, Query


class Validation(NamedTuple):
    """The weights to score on the validation rows, and the models for which that is due."""

    weights: Floats
    due: Bools


class Answer(NamedTuple):
    """A measurement for each point of a query, and each due model's validation score and loss."""

    measurements: list[Measurement]
    score: Floats
    loss: Floats
    usage: Usage
    job_ids: tuple[str, ...]


class Meter:
    """Turns queries into backend calls, and their values into losses and derivatives.

    Validation rows go in the same call as the query. If a model has more than ``rows_per_call``
    of them, the rest take further calls.
    """

    def __init__(
        self, model: Model, batcher: Batcher, evaluator: Evaluator, rows_per_call: int
    ) -> None:
        self._model, self._batcher, self._evaluator = model, batcher, evaluator
        self._rows_per_call = rows_per_call
        self._first_validation = batcher.validation(0, rows_per_call)

    def requests(self, query: Query, active: Bools, due: Bools) -> Iterator[Request]:
        """The backend calls for a query of the ``active`` models and the ``due`` validations."""
        n_rows = int(self._batcher.sizes(query.batches)[active].sum())
        queried = n_rows * (len(query.points) + len(query.references))
        gradient_rows = 0 if query.want == "values" else n_rows * len(query.points)
        left = self._batcher.n_validation[due].tolist()
        while rows := queried + sum(min(count, self._rows_per_call) for count in left):
            yield Request(rows, gradient_rows, query.shots, query.output_shots)
            queried = gradient_rows = 0
            left = [count - self._rows_per_call for count in left if count > self._rows_per_call]

    def answer(
        self,
        query: Query,
        active: Bools,
        validation: Validation,
        rng: np.random.Generator,
        key: str,
    ) -> Answer:
        """Measure a query and the due validations. ``key`` names the calls in the run's journal."""
        model, batch = self._model, self._batcher.batch(query.batches, active)
        points = [*query.points, *query.references]
        traces = [model.lowered.angles(batch.features, model.split(p)[0]) for p in points]
        for trace, given in zip(traces, query.angles, strict=False):
            np.copyto(trace.angles, given, where=~np.isnan(given))
        angles = [trace.angles[batch.real] for trace in traces]
        measurements: list[Measurement] = []
        totals = np.zeros((2, len(active)))
        usage, job_ids = Usage(), tuple[str, ...]()
        for number, request in enumerate(self.requests(query, active, validation.due)):
            start, n_queried = number * self._rows_per_call, sum(map(len, angles))
            if request.rows > n_queried:
                rows = self._validation_rows(start, validation.due)
                trace = model.lowered.angles(rows.features, model.split(validation.weights)[0])
                angles.append(trace.angles[rows.real])
            evaluation = self._evaluator.evaluate(
                np.concatenate(angles), request, rng, f"{key}-from-{start}" if start else key
            )
            if n_queried:
                measurements = [
                    self._measurement(query, place, batch, trace, evaluation)
                    for place, trace in enumerate(traces)
                ]
            if request.rows > n_queried:
                outputs = self._outputs(evaluation.values[n_queried:], rows.real)
                totals += self._validated(validation.weights, rows, outputs)
            usage, job_ids, angles = usage + evaluation.usage, job_ids + evaluation.job_ids, []
        return Answer(measurements, totals[0], totals[1], usage, job_ids)

    def _validated(self, weights: Floats, rows: PaddedRows, outputs: Floats) -> Floats:
        """What these rows add to each model's validation score, and to its loss."""
        model = self._model
        scores = model.head.scores(model.split(weights)[1], outputs)
        by_row = (
            model.score(scores, rows.targets),
            model.loss.with_gradient(scores, rows.targets)[0],
        )
        return np.array([np.vecdot(each, rows.weights) for each in by_row])

    def _validation_rows(self, start: int, due: Bools) -> PaddedRows:
        rows = self._first_validation
        if start:
            rows = self._batcher.validation(start, start + self._rows_per_call)
        return rows._replace(real=rows.real & due[:, None], weights=rows.weights * due[:, None])

    def _measurement(
        self, query: Query, place: int, batch: PaddedRows, trace: Trace, evaluation: Evaluation
    ) -> Measurement:
        """The measurement at the query's point number ``place``. References come last."""
        model, point, real = self._model, [*query.points, *query.references][place], batch.real
        want = query.want if place < len(query.points) else "values"
        n_rows = int(np.count_nonzero(real))
        own = slice(place * n_rows, (place + 1) * n_rows)

        def pullback(d_values: Floats) -> Floats:
            if len(query.points) == 1:
                return evaluation.pullback(d_values)
            of_all_points = np.zeros((len(query.points) * n_rows, d_values.shape[1]))
            of_all_points[own] = d_values
            return evaluation.pullback(of_all_points)[own]

        def to_weights(d_outputs: Floats) -> Floats:
            return model.lowered.weight_gradient(trace, pullback, d_outputs[real], real)

        outputs, jacobian = self._outputs(evaluation.values[own], real), None
        # At given angles the outputs aren't the rows' own, so the loss's gradient means nothing.
        has_gradient = want != "values" and not query.angles
        measured = self._measured(point, batch, outputs, to_weights if has_gradient else None)
        if want == "jacobian":
            jacobian = np.zeros((*outputs.shape, trace.angles.shape[-1]))
            for output, unit in enumerate(np.eye(outputs.shape[-1])):
                d_values = model.lowered.observables.pullback(np.tile(unit, (n_rows, 1)))
                jacobian[real, output] = pullback(d_values)
        return measured._replace(jacobian=jacobian)

    def _measured(
        self,
        point: Floats,
        batch: PaddedRows,
        outputs: Floats,
        to_weights: Callable[[Floats], Floats] | None,
    ) -> Measurement:
        """The loss of these outputs, and with the circuit's pullback its gradient too."""
        model, head_weights, gradient = self._model, self._model.split(point)[1], None
        scores = model.head.scores(head_weights, outputs)
        losses, d_scores = model.loss.with_gradient(scores, batch.targets)
        if to_weights:
            d_scores = d_scores * batch.weights[..., None]
            d_head, d_outputs = model.head.pullback(head_weights, outputs, d_scores)
            gradient = np.concatenate([to_weights(d_outputs), d_head], axis=1)
        # For a dot product of many rows, BLAS would start threads that slow the next simulation.
        loss = (losses * batch.weights).sum(axis=-1)
        return Measurement(point, batch, outputs, loss, gradient, None)

    def _outputs(self, values: Floats, real: Bools) -> Floats:
        """From the real rows' term values to padded (models, rows, outputs)."""
        outputs = np.zeros((*real.shape, self._model.head.n_outputs))
        outputs[real] = self._model.lowered.observables.outputs(values)
        return outputs
