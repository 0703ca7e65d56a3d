"""The variance of a circuit's gradient over random parameters, which shows a barren plateau."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from qiskit.circuit import Parameter
from sklearn.pipeline import Pipeline

from qiskit_qnn.analysis.ensemble import (
    Ensemble,
    Outputs,
    Seed,
    Subject,
    ensemble_at_width,
    ensemble_of,
    simulator_of,
)
from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.outputs import Observable, as_operators, parity_of
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN, split_pipeline

Family: TypeAlias = Subject | Sequence[Subject] | Callable[[int], Subject]
_Observables: TypeAlias = Observable | Sequence[Observable]
ObservableChoice: TypeAlias = _Observables | Callable[[int], _Observables] | None


def gradient_variance(
    circuit: Family,
    *,
    widths: Iterable[int] | None = None,
    observable: ObservableChoice = None,
    parameter: int | str | Parameter | None = None,
    samples: int = 1000,
    random_state: Seed = None,
) -> "float | pd.Series":
    """Compute the variance of ∂⟨O⟩/∂θ over random parameters, averaged over the weights θ.

    On a barren plateau, it falls exponentially with the number of qubits. It is computed exactly,
    and submits no job.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, ProbabilityQNN, estimator, Pipeline, list of these, or callable
        What to analyse. Its weights are drawn uniformly from [0, 2π), and a model's features from
        the range that it scales them to. Every parameter of a bare circuit is a weight.
    widths : iterable of int, optional
        Numbers of qubits. ``circuit`` is then an estimator, fitted or not, or a function from a
        width to a circuit or a fitted model.
    observable : str, observable, list of observables or callable, optional
        "global" is Z on all the qubits, and "local" is Z on the first. It may also be one or more
        of Qiskit's Pauli observables, or a function from a width to those. By default, a circuit
        has the global one and a model has its own outputs. Several are averaged over.
    parameter : int, str or Parameter, optional
        The one weight to differentiate by, or its index or its name. By default, all of them.
    samples : int, default=1000
        The number of random draws.
    random_state : int or Generator, optional
        Seeds the draws, so that the result repeats.

    Returns
    -------
    float or pandas.Series
        The variance. With ``widths`` or a list, a Series of them by the number of qubits.

    Examples
    --------
    >>> from qiskit.circuit.library import real_amplitudes
    >>> from qiskit_qnn.analysis import gradient_variance
    >>> def turns(n):
    ...     return real_amplitudes(n, reps=0)
    >>> gradient_variance(turns, widths=[1, 2], samples=100_000, random_state=0).round(2).to_dict()
    {1: 0.5, 2: 0.25}
    """
    rng = np.random.default_rng(random_state)

    def mean_variance(ensemble: Ensemble) -> float:
        chosen = slice(None) if parameter is None else weight_index(parameter, ensemble.weights)
        return float(np.mean(weight_variances(ensemble, observable, samples, rng)[chosen]))

    ensembles = _ensembles_by_width(circuit, widths, observable)
    if ensembles is None:
        return mean_variance(ensemble_of(circuit))
    index = pd.Index([len(ensemble.qubits) for ensemble in ensembles], name="qubits")
    return pd.Series(map(mean_variance, ensembles), index, float, "gradient variance")


def _ensembles_by_width(
    family: Family, widths: Iterable[int] | None, observable: ObservableChoice
) -> list[Ensemble] | None:
    """An ensemble for each width, or None if there is only one circuit."""
    if widths is None:
        if callable(family):
            raise ConfigError("A function from a width to a circuit needs widths.")
        return list(map(ensemble_of, family)) if isinstance(family, list | tuple) else None
    listed = list(widths) if np.iterable(widths) else []
    if not listed or not all(isinstance(w, int | np.integer) and w > 0 for w in listed):
        raise ConfigError(f"widths must be a list of positive integers, not {widths!r}.")
    if callable(family):
        return [ensemble_of(family(int(width))) for width in listed]
    if not isinstance(family, BaseQNN | Pipeline):
        raise ConfigError(
            f"A {type(family).__name__} has a fixed width. With widths, give an estimator or a "
            "function from a width to a circuit."
        )
    if observable is None and split_pipeline(family)[1].observables is not None:
        raise ConfigError(
            "This model's observables have a fixed width. Give observable='global', 'local' or "
            "a function from a width to an observable."
        )
    return [ensemble_at_width(family, int(width)) for width in listed]


def weight_variances(
    ensemble: Ensemble, observable: ObservableChoice, samples: int, rng: np.random.Generator
) -> Floats:
    """The variance of the derivative by each weight, averaged over the outputs."""
    if not ensemble.weights:
        raise ConfigError("The circuit has no weights to differentiate by.")
    lowered = ensemble.lower(_outputs(ensemble, observable)).prepared(loads=True, probes=True)
    program = lowered.differentiated(by_features=True)
    simulator, reading = simulator_of(program), lowered.observables
    n_outputs = reading.outputs(np.zeros((1, program.n_values))).shape[1]
    sums, squares = np.zeros((2, n_outputs, len(ensemble.weights)))
    for trace in ensemble.draws(lowered, samples, simulator.gradient_chunk_rows, rng):
        rows = len(trace.angles)
        pullback = simulator.evaluate(trace.angles, Request(rows, rows), rng).pullback
        for output, unit in enumerate(np.eye(n_outputs)):
            d_angles = pullback(reading.pullback(np.tile(unit, (rows, 1))))
            derivatives = lowered.angles.feature_gradient_by_row(trace, d_angles)
            derivatives = derivatives[:, len(ensemble.features) :]
            sums[output] += derivatives.sum(axis=0)
            squares[output] += (derivatives**2).sum(axis=0)
    return np.asarray(((squares - sums**2 / samples) / (samples - 1)).clip(min=0).mean(axis=0))


def _outputs(ensemble: Ensemble, observable: ObservableChoice) -> Outputs:
    """Turn the ``observable`` argument into the outputs that are differentiated."""
    qubits, width = ensemble.qubits, ensemble.circuit.num_qubits
    if observable is None and ensemble.outputs is not None:
        return ensemble.outputs
    if observable is None or (isinstance(observable, str) and observable in ("global", "local")):
        return [parity_of(qubits[:1] if observable == "local" else qubits, width)]
    # Qiskit's operators are callable too.
    if callable(observable) and not hasattr(observable, "num_qubits"):
        observable = observable(len(qubits))
    operators = as_operators(observable)
    return [o.apply_layout(qubits, width) if o.num_qubits == len(qubits) else o for o in operators]


def weight_index(parameter: int | str | Parameter, weights: Sequence[Parameter]) -> int:
    """Find a weight by its index, its name or its ``Parameter``."""
    if isinstance(parameter, int | np.integer) and -len(weights) <= parameter < len(weights):
        return int(parameter)
    names = [weight.name for weight in weights]
    if (name := getattr(parameter, "name", parameter)) not in names:
        raise ConfigError(
            f"parameter must be one of the circuit's {len(names)} weights, or its index or its "
            f"name, not {parameter!r}."
        )
    return names.index(str(name))
