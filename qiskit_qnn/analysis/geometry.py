"""The Fubini–Study metric of a circuit, a network or a fitted model, at given weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from qiskit_qnn.analysis.ensemble import Subject, ensemble_of
from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.metric import Metric
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import z_on
from qiskit_qnn.errors import DataError
from qiskit_qnn.estimators.base import BaseQNN, split_pipeline


def fubini_study_metric(
    circuit: Subject, weights: ArrayLike | None = None, X: ArrayLike | None = None
) -> Floats:
    """Compute how far a change of the weights moves the circuit's state ψ.

    g[j, k] = Re(⟨∂ⱼψ|∂ₖψ⟩ - ⟨∂ⱼψ|ψ⟩⟨ψ|∂ₖψ⟩), so a small change δ leaves a fidelity of 1 - δᵀgδ.
    The quantum Fisher information is 4g. It is computed exactly, and submits no job.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, ProbabilityQNN, fitted estimator or Pipeline
        What to analyse. Every parameter of a bare circuit is a weight.
    weights : array-like of shape (weights,), optional
        The circuit's weights. By default a fitted model's own, which with several binary models
        are the first one's. Of a row of ``weights_``, the head's part is left out.
    X : array-like of shape (rows, features), optional
        Rows to average over, as ``predict`` or ``forward`` would take them. They are needed if the
        circuit has features.

    Returns
    -------
    ndarray of shape (weights, weights)
        The metric over the circuit's weights.

    Examples
    --------
    >>> import numpy as np
    >>> from qiskit.circuit.library import efficient_su2
    >>> from qiskit_qnn.analysis import fubini_study_metric
    >>> sphere = efficient_su2(1, reps=0)  # ry(θ), then rz(φ)
    >>> (4 * fubini_study_metric(sphere, [np.pi / 6, 0])).round(6).diagonal()  # 1 and sin²θ
    array([1.  , 0.25])
    """
    ensemble = ensemble_of(circuit)
    if X is None and ensemble.features:
        raise DataError("The circuit has features, so its metric needs rows of them as X.")
    rows: Any = np.empty((1, 0)) if X is None else X
    if isinstance(circuit, BaseQNN | Pipeline):
        before, estimator = split_pipeline(circuit)
        setup = estimator._fitted.setup
        rows = setup.scaler(estimator._read_rows(before.transform(rows) if before else rows))
        lowered, weights = setup.architecture.model.lowered, _circuits_part(estimator, weights)
    else:
        any_output = [z_on(ensemble.qubits[0], ensemble.circuit.num_qubits)]
        lowered = lower(ensemble.circuit, ensemble.features, ensemble.weights, any_output)
        rows = _checked("X", np.atleast_2d(rows), len(ensemble.features), dimensions=2)
    weights = _checked("weights", weights, lowered.angles.n_weights, dimensions=1)
    return Metric(lowered)(rows, weights, np.ones(len(rows)))


def _circuits_part(estimator: BaseQNN, weights: Any) -> Any:
    """Take the model's own weights if none are given, and leave out those of the head."""
    architecture = estimator._fitted.setup.architecture
    weights = np.asarray(estimator.weights_[0] if weights is None else weights)
    is_whole_row = weights.shape == (architecture.n_weights,)
    return weights[: architecture.n_circuit_weights] if is_whole_row else weights


def _checked(name: str, given: Any, width: int, dimensions: int) -> Any:
    array = np.asarray(given)
    has_shape = array.ndim == dimensions and array.shape[-1] == width and all(array.shape[:-1])
    if not (has_shape and array.dtype.kind in ("iufc" if name == "X" else "iuf")):
        wanted = f"rows of {width} numbers" if dimensions == 2 else f"{width} real numbers"
        raise DataError(f"{name} must be {wanted}, not {array.dtype} of the shape {array.shape}.")
    return array * 1.0
