"""Telling when the qubits and couplers that a circuit uses have gone bad."""

from typing import TypeVar

from qiskit import QuantumCircuit

from qiskit_qnn.backends.hardware.chip import Chip

Place = TypeVar("Place")

# An error is much worse once it has grown by this factor, and is past the floor for its kind.
# Readout has the higher floor, because its drift is corrected.
_GROWTH = 3.0
_GATE_FLOOR, _READOUT_FLOOR = 0.03, 0.1


def degraded_parts(circuit: QuantumCircuit, then: Chip, now: Chip) -> list[str]:
    """Name each qubit and coupler of the circuit that has died or become much worse."""
    if now.all_to_all:
        couplers = set()
    else:
        steps = (step for step in circuit.data if step.name != "barrier")
        places = {tuple(circuit.find_bit(q).index for q in step.qubits) for step in steps}
        couplers = {place for place in places if len(place) == 2}
    qubits = {circuit.find_bit(qubit).index for step in circuit.data for qubit in step.qubits}
    bad_qubits = [
        f"qubit {qubit}"
        for qubit in sorted(qubits)
        if _is_worse(qubit, then.gate_errors, now.gate_errors, _GATE_FLOOR)
        or _is_worse(qubit, then.readout_errors, now.readout_errors, _READOUT_FLOOR)
    ]
    bad_couplers = [
        f"coupler {min(pair)}-{max(pair)}"
        for pair in sorted(couplers)
        if _is_worse(pair, then.directions, now.directions, _GATE_FLOOR)
    ]
    return list(dict.fromkeys(bad_qubits + bad_couplers))


def _is_worse(
    place: Place, then: dict[Place, float], now: dict[Place, float], floor: float
) -> bool:
    """Whether a part has died or its error has grown much. The tables list only what works."""
    return place in then and (place not in now or now[place] > max(_GROWTH * then[place], floor))
