"""Refusing an ``AerSimulator`` object whose noise would be lost when a circuit is rewritten.

An object is treated as a device, so it is sent its own gates and not those that the user wrote.
Aer looks errors up by a gate's name, and would drop the others without a word.
"""

from collections.abc import Iterator

from qiskit import QuantumCircuit
from qiskit_aer.noise import NoiseModel

from qiskit_qnn.circuits.decomposition import exact_definition, is_basic
from qiskit_qnn.errors import ConfigError

_ALWAYS_SENT = ("barrier", "delay", "measure")


def require_noise_kept(model: NoiseModel, written: QuantumCircuit, sent: QuantumCircuit) -> None:
    """Raise ``ConfigError`` if errors that ``written`` would bear are missing from ``sent``.

    One-qubit gates are fused into pulses, so their errors count as kept if the pulses have some.
    """
    noisy = set(model.noise_instructions).difference(_ALWAYS_SENT)
    gates = {(step.name, tuple(sent.find_bit(q).index for q in step.qubits)) for step in sent.data}
    names = {name for name, _ in gates}
    if all(len(qubits) == 1 or name == "barrier" for name, qubits in gates):
        noisy -= {"cx", "cz"}  # None could affect an output, and a device drops such gates.
    # A pulse is an sx, or whatever stands for it on a simulator that has none.
    pulses = {"sx"} if "sx" in names else {name for name, on in gates if len(on) == 1} - {"rz"}
    lost = set()
    for name, width in _noisy_gates(written, noisy):
        is_fused = width == 1 and name != "rz"
        if pulses.isdisjoint(noisy) if is_fused else name not in names:
            lost.add(name)
    # Aer has no public way to ask for an error by its qubits.
    local, everywhere = model._local_quantum_errors, model._default_quantum_errors
    for name, qubits in gates:
        places = local.get(name, {})
        if name not in everywhere and qubits not in places and qubits[::-1] in places:
            lost.add(f"{name} {qubits[::-1]}")
    if lost:
        raise ConfigError(
            f"The noise model's errors on {', '.join(sorted(lost))} would be lost, because an "
            "AerSimulator object is treated as a device, and is sent the circuit in other gates. "
            'To apply them as written, pass backend={"kind": "aer", "noise_model": model}.'
        )


def _noisy_gates(circuit: QuantumCircuit, noisy: set[str]) -> Iterator[tuple[str, int]]:
    """Yield the label or name, and the width, of each gate with an error, nested ones included."""
    for step in circuit.data:
        if (name := step.label or step.name) in noisy:
            yield name, len(step.qubits)
        elif step.qubits and step.name not in _ALWAYS_SENT and not is_basic(step):
            yield from _noisy_gates(exact_definition(step.operation), noisy)
