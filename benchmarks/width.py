"""The time of a gradient against a shallow circuit's width: ``python -m benchmarks.width``."""

import time
import timeit

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit_aer import AerSimulator

from benchmarks.report import heading, line, milliseconds
from qiskit_qnn import QNN
from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.layers import append_layer
from qiskit_qnn.circuits.outputs import z_on

_LAYERS, _ROWS, _SHOTS = 3, 32, 8
_WIDTHS = 10, 30, 100, 300
_MOST_RATIO, _MOST_ERROR = 15, 1e-8
_CHECKED_WEIGHTS = 40


def main() -> None:
    title = f"A gradient of the {_LAYERS}-layer chain with Z on every qubit, {_ROWS} rows"
    columns = "Qubits", "Set-up, s", "`exact`, ms", f"× {_WIDTHS[0]} qubits", "Target"
    heading(title, *columns, "Error against Aer's MPS", f"`sampled`, {_SHOTS} shots, ms")
    _gradient_seconds(_network(_WIDTHS[0], "exact"))  # Compiles or loads the kernel.
    times = {}
    for n_qubits in _WIDTHS:
        start = time.perf_counter()
        qnn = _network(n_qubits, "exact")
        set_up = time.perf_counter() - start
        times[n_qubits] = _gradient_seconds(qnn)
        ratio = times[n_qubits] / times[_WIDTHS[0]]
        target = error = ""
        if n_qubits == 100:
            target = f"{_MOST_RATIO}: {_verdict(ratio <= _MOST_RATIO)}"
            largest = _error_against_aer(qnn)
            error = f"{largest:.1e} ({_MOST_ERROR:.0e}: {_verdict(largest <= _MOST_ERROR)})"
        exact = f"{set_up:.2f}", milliseconds(times[n_qubits]), f"{ratio:.1f}", target, error
        line(str(n_qubits), *exact, milliseconds(_gradient_seconds(_network(n_qubits, "sampled"))))


def _network(n_qubits: int, backend: str) -> QNN:
    """In each layer, rx(x) and rz ry rz on every qubit, and then CZ between neighbours."""
    x, w = ParameterVector("x", n_qubits), ParameterVector("w", 3 * n_qubits * _LAYERS)
    circuit = QuantumCircuit(n_qubits)
    for layer in range(_LAYERS):
        for qubit in range(n_qubits):
            circuit.rx(x[qubit], qubit)
        append_layer(circuit, "linear", layer, w[3 * n_qubits * layer :][: 3 * n_qubits])
    return QNN(
        circuit=circuit,
        input_params=x,
        weight_params=w,
        observables=[z_on(qubit, n_qubits) for qubit in range(n_qubits)],
        backend=backend,
        shots=_SHOTS,
    )


def _inputs(qnn: QNN, rows: int) -> tuple[Floats, Floats, Floats]:
    """Features, weights, and a loss's derivatives by the outputs."""
    rng, shape = np.random.default_rng(0), (rows, qnn.num_inputs)
    return rng.uniform(0, 3, shape), rng.uniform(0, 6, qnn.num_weights), rng.normal(size=shape)


def _gradient_seconds(qnn: QNN) -> float:
    features, weights, d_outputs = _inputs(qnn, _ROWS)
    timer = timeit.Timer(lambda: qnn.vjp(features, weights)[1](d_outputs))
    timer.timeit(1)
    number = 1 + int(0.1 / timer.timeit(1))
    return min(timer.repeat(5, number)) / number


def _error_against_aer(qnn: QNN) -> float:
    """The largest difference in a row's outputs, and in its gradient by some random weights."""
    features, weights, d_outputs = _inputs(qnn, 1)
    outputs, pullback = qnn.vjp(features, weights)
    circuit, simulator = qnn.circuit.copy(), AerSimulator(method="matrix_product_state")
    for qubit in range(circuit.num_qubits):
        circuit.save_expectation_value(z_on(0, 1), [qubit], label=str(qubit))

    def on_aer(values: Floats) -> Floats:
        given = dict(
            zip(qnn.input_params + qnn.weight_params, [*features[0], *values], strict=True)
        )
        saved = simulator.run(circuit.assign_parameters(given), shots=1).result().data()
        return np.array([saved[str(qubit)] for qubit in range(circuit.num_qubits)])

    checked = np.random.default_rng(0).choice(len(weights), _CHECKED_WEIGHTS, replace=False)
    shifts = np.pi / 2 * np.eye(len(weights))[checked]
    slopes = np.array([on_aer(weights + shift) - on_aer(weights - shift) for shift in shifts]) / 2
    errors = outputs[0] - on_aer(weights), pullback(d_outputs)[checked] - slopes @ d_outputs[0]
    return float(np.abs(np.concatenate(errors)).max())


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


if __name__ == "__main__":
    main()
