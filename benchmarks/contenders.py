"""Each library's fastest way to run a case.

A contender imports its library and returns a builder. Building and the first step are what the
first-call time covers. A step returns the outputs and the loss's gradient, empty in prediction.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import combinations
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks.cases import FIT_STEPS, SHOTS, Case
from qiskit_qnn.arrays import Floats

Step = Callable[[], tuple[Floats, Floats]]
Builder = Callable[[Case], Step]

_NO_GRADIENT = np.empty(0)
#: MindQuantum pins an old ``rich``, so `make bench` installs the two in a folder of their own.
MINDQUANTUM_FOLDER = Path(sys.prefix) / "mindquantum"


def qiskit_model(case: Case) -> dict[str, Any]:
    """The keywords that ``QNN`` and ``EstimatorQNN`` have in common."""
    from qiskit.circuit.library import efficient_su2, zz_feature_map
    from qiskit.quantum_info import SparsePauliOp
    from qiskit_machine_learning.circuit.library import raw_feature_vector

    from qiskit_qnn.circuits.layers import angle_encoding, strongly_entangling

    n = case.qubits
    if case.circuit == "textbook":
        encoding, ansatz = angle_encoding(n), strongly_entangling(n, case.layers)
    elif case.circuit == "states":
        encoding, ansatz = raw_feature_vector(2**n), strongly_entangling(n, case.layers)
    else:
        encoding, ansatz = zz_feature_map(n), efficient_su2(n, reps=case.layers)
    return {
        "circuit": encoding.compose(ansatz),
        "input_params": list(encoding.parameters),
        "weight_params": list(ansatz.parameters),
        "observables": [
            SparsePauliOp.from_sparse_list([("Z", [qubit], 1)], n)
            for qubit in range(case.n_outputs)
        ],
    }


def ours() -> Builder:
    from qiskit_qnn.networks.qnn import QNN

    def build(case: Case) -> Step:
        features, weights, targets = case.data()
        # The count is spelt out because a worker process would otherwise keep to one core.
        threads = case.threads or joblib.cpu_count()
        native = {"kind": "native", "sampling": case.backend == "sampled", "threads": threads}
        rehearsal = {**native, "sampling": True, "device": "fake_fez"}
        backend = {"aer": {"kind": "aer"}, "fake_fez": rehearsal}.get(case.backend, native)
        qnn = QNN(**qiskit_model(case), backend=backend, shots=case.shots, seed=0)

        def step() -> tuple[Floats, Floats]:
            if case.predict:
                return qnn.forward(features, weights), _NO_GRADIENT
            outputs, pullback = qnn.vjp(features, weights)
            return outputs, pullback((outputs - targets) * (2 / targets.size))

        return step

    return build


def our_fit() -> Builder:
    """Its "step" is a whole public ``fit`` of one binary model, with all the rows in each batch."""
    from qiskit_qnn import textbook_classifier

    def build(case: Case) -> Step:
        features, weights, targets = case.data()
        model = textbook_classifier(
            backend={"kind": "native", "threads": case.threads or joblib.cpu_count()},
            optimizer="adam",
            n_layers=case.layers,
            batch_size=case.rows,
            epochs=FIT_STEPS,
            validation_fraction=0,
            initial_weights=weights,
            random_state=0,
        )

        def step() -> tuple[Floats, Floats]:
            history = model.fit(features, targets[:, 0]).history_
            assert len(history) == FIT_STEPS
            return np.array([history[0]["loss"], history[-1]["loss"]]), _NO_GRADIENT

        return step

    return build


def _pennylane_circuit(case: Case) -> Callable[[Any, Any], Any]:
    """All rows at once by broadcasting, and PennyLane's own gates where they save work."""
    import pennylane as qml

    wires = range(case.qubits)

    def textbook(x: Any, w: Any) -> None:
        qml.AngleEmbedding(x, wires)
        qml.StronglyEntanglingLayers(w, wires)

    def states(x: Any, w: Any) -> None:
        qml.StatePrep(x, wires[::-1], validate_norm=False)  # Its first wire is the highest bit.
        qml.StronglyEntanglingLayers(w, wires)

    def zz(x: Any, w: Any) -> None:
        for _ in range(2):
            for i in wires:
                qml.Hadamard(i)
                qml.RZ(2 * x[:, i], i)
            for i, j in combinations(wires, 2):
                qml.IsingZZ(2 * (np.pi - x[:, i]) * (np.pi - x[:, j]), [i, j])
        for layer in range(case.layers + 1):
            for i in reversed(wires[:-1] if layer else []):
                qml.CNOT([i, i + 1])
            for i in wires:
                qml.RY(w[layer, 0, i], i)
                qml.RZ(w[layer, 1, i], i)

    def circuit(features: Any, weights: Any) -> Any:
        {"textbook": textbook, "zz": zz, "states": states}[case.circuit](features, weights)
        return [qml.expval(qml.Z(i)) for i in range(case.n_outputs)]

    return circuit


def pennylane_jax() -> Builder:
    import jax
    import pennylane as qml

    jax.config.update("jax_enable_x64", True)

    def build(case: Case) -> Step:
        features, weights, targets = map(jax.numpy.asarray, case.data())
        device = qml.device("default.qubit", wires=case.qubits)
        node = qml.QNode(_pennylane_circuit(case), device, interface="jax", diff_method="backprop")

        def predict(w: Any, x: Any) -> Any:
            return jax.numpy.stack(node(x, w.reshape(case.weight_shape)), axis=-1)

        def loss(w: Any, x: Any, y: Any) -> Any:
            outputs = predict(w, x)
            return ((outputs - y) ** 2).mean(), outputs

        predicted, differentiated = jax.jit(predict), jax.jit(jax.grad(loss, has_aux=True))

        def step() -> tuple[Floats, Floats]:
            if case.predict:
                return jax.block_until_ready(predicted(weights, features)), _NO_GRADIENT
            gradient, outputs = differentiated(weights, features, targets)
            return outputs, gradient.block_until_ready()

        return step

    return build


def pennylane_lightning() -> Builder:
    import autograd
    import pennylane as qml

    def build(case: Case) -> Step:
        features, weights, targets = case.data()
        weights = qml.numpy.array(weights.reshape(case.weight_shape), requires_grad=True)
        node = qml.QNode(
            _pennylane_circuit(case),
            qml.device("lightning.qubit", wires=case.qubits),
            diff_method=None if case.predict else "adjoint",
            # One backward sweep for all outputs. With one output it would only repeat work.
            device_vjp=case.n_outputs > 1,
        )

        def predict(w: Any) -> Any:
            return qml.math.stack(node(features, w), axis=-1)

        def step() -> tuple[Floats, Floats]:
            if case.predict:
                return predict(weights), _NO_GRADIENT
            pullback, outputs = autograd.make_vjp(predict)(weights)
            return outputs, pullback((outputs - targets) * (2 / targets.size)).ravel()

        return step

    return build


def mindquantum() -> Builder:
    """``mqvector``'s adjoint method on all rows at once, with no derivatives by the features."""
    sys.path.insert(0, str(MINDQUANTUM_FOLDER))
    mq = import_module("mindquantum")

    def build(case: Case) -> Step:
        features, weights, targets = case.data()
        n, encoder, ansatz = case.qubits, mq.Circuit(), mq.Circuit()
        names, pairs = (f"w{k}" for k in range(len(weights))), list(combinations(range(n), 2))
        if case.circuit == "textbook":
            for i in range(n):
                encoder.rx(f"x{i}", i)
            for layer in range(case.layers):
                for i in range(n):
                    ansatz.rz(next(names), i).ry(next(names), i).rz(next(names), i)
                for i in range(n):
                    ansatz.x((i + layer % (n - 1) + 1) % n, i)
        else:
            for _ in range(2):
                for i in range(n):
                    encoder.h(i).rz({f"x{i}": 2}, i)
                for i, j in pairs:
                    encoder += mq.Rzz({f"x{i}_{j}": 2}).on([i, j])
            for layer in range(case.layers + 1):
                for i in reversed(range(n - 1 if layer else 0)):
                    ansatz.x(i + 1, i)
                for gate in (ansatz.ry, ansatz.rz):
                    for i in range(n):
                        gate(next(names), i)
        circuit = encoder.no_grad().as_encoder() + (ansatz.no_grad() if case.predict else ansatz)
        observables = [mq.Hamiltonian(mq.QubitOperator(f"Z{i}")) for i in range(case.n_outputs)]
        run = mq.Simulator("mqvector", n).get_expectation_with_grad(
            observables, circuit, parallel_worker=joblib.cpu_count()
        )

        def step() -> tuple[Floats, Floats]:
            angles = features
            if case.circuit == "zz":  # Its parameters enter linearly, so products are features.
                angles = np.hstack([features, (np.pi - features[:, pairs]).prod(axis=-1)])
            outputs, _, jacobian = (part.real for part in run(angles, weights))
            if case.predict:
                return outputs, _NO_GRADIENT
            return outputs, np.tensordot((outputs - targets) * (2 / targets.size), jacobian)

        return step

    return build


def estimator_qnn(real_shots: bool) -> Builder:
    """Aer's ``EstimatorV2`` is the fastest, but it adds Gaussian noise and takes no shots."""
    from qiskit.primitives import BackendEstimatorV2
    from qiskit_aer import AerSimulator
    from qiskit_aer.primitives import EstimatorV2
    from qiskit_machine_learning.gradients import ParamShiftEstimatorGradient
    from qiskit_machine_learning.neural_networks import EstimatorQNN

    def build(case: Case) -> Step:
        features, weights, targets = case.data()
        precision = 0.0 if case.backend == "exact" else SHOTS**-0.5
        kind = partial(BackendEstimatorV2, backend=AerSimulator()) if real_shots else EstimatorV2
        estimator = kind(options={"default_precision": precision})
        qnn = EstimatorQNN(
            **qiskit_model(case),
            estimator=estimator,
            gradient=ParamShiftEstimatorGradient(estimator),
            default_precision=precision,
        )

        def step() -> tuple[Floats, Floats]:
            outputs = qnn.forward(features, weights)
            if case.predict:
                return outputs, _NO_GRADIENT
            cotangent = (outputs - targets) * (2 / targets.size)
            return outputs, np.tensordot(cotangent, qnn.backward(features, weights)[1])

        return step

    return build


OURS = "qiskit_qnn"
OUR_FIT = "qiskit_qnn, a whole `fit`"
MINDQUANTUM = "MindQuantum, adjoint"
JAX = "PennyLane + JAX `jit`"
LIGHTNING = "Lightning, adjoint"
ESTIMATOR = "`EstimatorQNN`, Aer without shots"
ESTIMATOR_SHOTS = "`EstimatorQNN`, Aer with shots"

CONTENDERS: dict[str, Callable[[], Builder]] = {
    OURS: ours,
    OUR_FIT: our_fit,
    MINDQUANTUM: mindquantum,
    JAX: pennylane_jax,
    LIGHTNING: pennylane_lightning,
    ESTIMATOR: partial(estimator_qnn, real_shots=False),
    ESTIMATOR_SHOTS: partial(estimator_qnn, real_shots=True),
}
#: The contenders that each name on the command line stands for.
PEERS = {
    "jax": [JAX],
    "lightning": [LIGHTNING],
    "mindquantum": [MINDQUANTUM],
    "qiskit": [ESTIMATOR, ESTIMATOR_SHOTS],
    "none": [],
}
