"""``QuantumLayer`` beside PennyLane's ``TorchLayer`` on the CPU. layer.md gives the method.

python -m benchmarks.layer
"""

import math
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from statistics import median

import joblib
import pennylane as qml
import torch
from qiskit.quantum_info import SparsePauliOp

from benchmarks.cases import Case
from benchmarks.contenders import qiskit_model
from benchmarks.report import figure, heading, line, milliseconds, verdict
from qiskit_qnn import QNN
from qiskit_qnn.torch import QuantumLayer

WIDTHS, ROWS, TARGET = (4, 8, 12), 64, 50
#: Each contender is timed in this many rounds, of about so many seconds.
ROUNDS, SECONDS = 5, 0.15

#: A forward and a backward pass, which gives the outputs and the gradients.
Step = Callable[[], list[torch.Tensor]]


def ours(case: Case) -> torch.nn.Module:
    n = case.qubits
    every_z = [SparsePauliOp.from_sparse_list([("Z", [qubit], 1)], n) for qubit in range(n)]
    qnn = QNN(**qiskit_model(case) | {"observables": every_z}, backend="exact")
    return QuantumLayer(qnn, torch.tensor(case.data()[1]))


def pennylane(case: Case, device: str, **options: object) -> torch.nn.Module:
    wires = range(case.qubits)

    @qml.qnode(qml.device(device, wires=wires), interface="torch", **options)
    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, wires)
        qml.StronglyEntanglingLayers(weights, wires)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    layer = qml.qnn.TorchLayer(circuit, {"weights": case.weight_shape})
    layer.load_state_dict({"weights": torch.tensor(case.data()[1]).reshape(case.weight_shape)})
    return layer


def step_of(layer: torch.nn.Module, case: Case, by_inputs: bool, threads: int) -> Step:
    inputs = torch.tensor(case.data()[0], requires_grad=by_inputs)
    d_outputs = torch.randn(inputs.shape, generator=torch.manual_seed(0))
    leaves = [*layer.parameters(), *[inputs] * by_inputs]

    def step() -> list[torch.Tensor]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        outputs = layer(inputs)
        return [outputs, *torch.autograd.grad(outputs, leaves, d_outputs)]

    return step


def contenders(case: Case, by_inputs: bool) -> dict[str, Step]:
    """Ours first, on PyTorch's default threads. The peer also tries one, which may be faster."""
    cores, backprop = joblib.cpu_count(), pennylane(case, "default.qubit", diff_method="backprop")
    lightning = pennylane(case, "lightning.qubit", diff_method="adjoint", device_vjp=True)
    return {
        "ours": step_of(ours(case), case, by_inputs, cores),
        "backprop": step_of(backprop, case, by_inputs, cores),
        "backprop, 1 thread": step_of(backprop, case, by_inputs, 1),
        "Lightning": step_of(lightning, case, by_inputs, cores),
    }


def seconds_of(steps: dict[str, Step]) -> dict[str, float]:
    """Check the answers, and give each contender's median time in its best round."""
    answers = [[part.flatten() for part in step()] for step in steps.values()]
    for answer in answers[1:]:
        torch.testing.assert_close(answer, answers[0], atol=1e-9, rtol=0)
    best = dict.fromkeys(steps, math.inf)
    for _ in range(ROUNDS):
        for name, step in steps.items():
            if 3 * best["backprop"] < best[name] < math.inf:
                continue  # It can't be the fastest peer.
            ticks = [time.perf_counter()]
            while ticks[-1] < ticks[0] + SECONDS:
                step()
                ticks.append(time.perf_counter())
            best[name] = min(best[name], median(map(float.__sub__, ticks[1:], ticks)))
    return best


def gradcheck(case: Case) -> None:
    layer, (features, weights, _) = ours(case), case.data()
    torch.autograd.gradcheck(
        lambda x, w: torch.func.functional_call(layer, {"weight": w}, x),
        [torch.tensor(array, requires_grad=True) for array in (features[:2], weights)],
    )


def main() -> None:
    torch.set_default_dtype(torch.float64)  # Or Lightning rounds its results to single precision.
    libraries = ", ".join(
        f"{n} {version(n)}" for n in ("torch", "pennylane", "pennylane-lightning")
    )
    print(f"{platform.system()} on {platform.machine()}, {joblib.cpu_count()} cores; {libraries}.")
    cases = [Case(qubits, ROWS) for qubits in WIDTHS]
    for case in cases:
        gradcheck(case)
    print("`gradcheck` passes at every width.")
    heading(
        "A forward and a backward pass, in ms",
        *("Qubits × rows", "Gradients by", "`QuantumLayer`"),
        *("`default.qubit`", "The same, on 1 thread", "`lightning.qubit`", "× ours", "Target"),
    )
    for case in cases:
        for by_inputs in (False, True):
            own, *peers = seconds_of(contenders(case, by_inputs)).values()
            ratio, by = min(peers) / own, "Weights and inputs" if by_inputs else "Weights"
            times = map(milliseconds, (own, *peers))
            line(case.label, by, *times, figure(ratio), verdict(ratio, TARGET))


if __name__ == "__main__":
    main()
