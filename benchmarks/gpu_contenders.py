"""What the GPU's benchmark times. Each function takes a case and a device, and returns a step.

The circuit is angle encoding and strongly entangling layers, with Z on every qubit, in double
precision. A step gives the gradient of the outputs' mean square on the host, so the card has
finished when it returns. The device "cpu" serves for the comparison, and to try this file out.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.contenders import qiskit_model
from qiskit_qnn.arrays import Floats

Step = Callable[[], Floats]

#: The steps of a whole fit.
FIT_STEPS = 20


def backend_on(device: str, precision: str = "double") -> dict[str, object]:
    # A worker process would otherwise keep to one core.
    entry = {"kind": "native", "processor": device, "threads": os.cpu_count()}
    return entry | {"precision": precision} if device == "cuda" else entry


def network(case: Case, device: str, precision: str = "double") -> Any:
    from qiskit_qnn import QNN
    from qiskit_qnn.circuits.outputs import z_on

    every_z = [z_on(qubit, case.qubits) for qubit in range(case.qubits)]
    parts = qiskit_model(case) | {"observables": every_z}
    return QNN(**parts, backend=backend_on(device, precision))


def ours(case: Case, device: str, precision: str = "double") -> Step:
    qnn, (X, w, _) = network(case, device, precision), case.data()

    def step() -> Floats:
        outputs, pullback = qnn.vjp(X, w)
        return pullback(2 * outputs / outputs.size)

    return step


def ours_in_single(case: Case, device: str) -> Step:
    return ours(case, device, "single")


def our_layer(case: Case, device: str) -> Step:
    import torch

    from qiskit_qnn.torch import QuantumLayer

    X, w = (torch.tensor(array, device=device) for array in case.data()[:2])
    layer = QuantumLayer(network(case, device), w)
    return _torch_step(lambda: layer(X), layer.weight)


def our_fit(case: Case, device: str) -> Step:
    """Its step is a whole ``fit`` of the default model at this size, which gives the weights."""
    from qiskit_qnn import QNNClassifier

    X, _, y = case.data()
    size = {"n_qubits": case.qubits, "n_layers": case.layers, "batch_size": case.rows}
    schedule = {"optimizer": "adam", "max_steps": FIT_STEPS, "validation_fraction": 0}
    chosen = {"alpha": 0.1, "initial_slopes": 0.5, "feature_noise": 0, "random_state": 0}
    model = QNNClassifier(**size, **schedule, **chosen, backend=backend_on(device))
    return lambda: model.fit(X, y[:, 0]).weights_.ravel()


def pennylane_jax(case: Case, device: str) -> Step:
    jax = _jax(device)
    circuit = _pennylane(case, "jax")
    return _jax_step(lambda x, w: jax.numpy.stack(circuit(x, w)), case)


def tensorcircuit(case: Case, device: str) -> Step:
    _jax(device)
    tc = import_module("tensorcircuit")
    backend = tc.set_backend("jax")
    tc.set_dtype("complex128")

    def outputs(x: Any, w: Any) -> Any:
        circuit = _with_gates(tc.Circuit(case.qubits), case, x, w)
        return backend.stack([circuit.expectation_ps(z=[q]).real for q in range(case.qubits)])

    return _jax_step(outputs, case)


def pennylane_torch(case: Case, device: str) -> Step:
    import torch

    X, w = (torch.tensor(array, device=device) for array in case.data()[:2])
    circuit, w = _pennylane(case, "torch"), w.requires_grad_()
    return _torch_step(lambda: torch.stack(circuit(X, w.reshape(case.weight_shape))), w)


def flagquantum(case: Case, device: str) -> Step:
    import torch

    fq = import_module("flagquantum")
    X, w = (torch.tensor(array, device=device) for array in case.data()[:2])

    def outputs() -> Any:
        circuit = fq.Circuit(case.qubits, bsz=case.rows, device=device, dtype=torch.complex128)
        return _with_gates(circuit, case, X.T, w.reshape(case.weight_shape)).expectation_z()

    return _torch_step(outputs, w.requires_grad_())


def _pennylane(case: Case, interface: str) -> Any:
    import pennylane as qml

    wires = range(case.qubits)

    @qml.qnode(qml.device("default.qubit", wires=wires), interface=interface)
    def circuit(x: Any, w: Any) -> Any:
        qml.AngleEmbedding(x, wires)
        qml.StronglyEntanglingLayers(w, wires)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    return circuit


def _with_gates(circuit: Any, case: Case, x: Any, w: Any) -> Any:
    """Add the gates to a circuit of TensorCircuit's or FlagQuantum's, which name them alike."""
    n = case.qubits
    for qubit in range(n):
        circuit.rx(qubit, theta=x[qubit])
    for layer in range(case.layers):
        for qubit in range(n):
            for k, gate in enumerate((circuit.rz, circuit.ry, circuit.rz)):
                gate(qubit, theta=w[layer, qubit, k])
        for qubit in range(n):
            circuit.cx(qubit, (qubit + layer % (n - 1) + 1) % n)
    return circuit


def _jax(device: str) -> Any:
    import jax

    jax.config.update("jax_platforms", device)  # So that it raises where it would fall back.
    jax.config.update("jax_enable_x64", True)
    return jax


def _jax_step(outputs_of_a_row: Callable[[Any, Any], Any], case: Case) -> Step:
    import jax

    def loss(w: Any, X: Any) -> Any:
        return (jax.vmap(outputs_of_a_row, (0, None))(X, w.reshape(case.weight_shape)) ** 2).mean()

    gradient, (X, w) = jax.jit(jax.grad(loss)), map(jax.numpy.asarray, case.data()[:2])
    return lambda: np.asarray(gradient(w, X))


def _torch_step(outputs: Callable[[], Any], weights: Any) -> Step:
    import torch

    return lambda: torch.autograd.grad(outputs().square().mean(), weights)[0].cpu().numpy()
