"""One copy of a program, with each run of one-qubit gates folded into two pulses.

Any run is rz·sx·rz·sx·rz, and the angles are worked out here, row by row. So a job's circuit has
bare parameters and few of them, and suitable values turn it into a readout calibration.
A run that ends at a barrier is sent as one pulse where that is enough, as Qiskit would send it.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.program import (
    Barrier,
    Channel,
    Delay,
    Entangler,
    Fixed,
    Program,
    Rotation,
    fold_run,
    qubits_of,
)

#: What ends a run of one-qubit gates.
_Break = Entangler | Barrier | Delay
#: The gates of one pulse, each with the quarter turns that it makes about X.
_Pulse = Literal["sx", "x"]
_QUARTER_TURNS: dict[_Pulse, int] = {"sx": 1, "x": 2}


@dataclass(frozen=True)
class _GateRun:
    """Consecutive one-qubit gates, which are sent as rz·sx·rz·sx·rz or a part of that.

    ``leads``, ``tilts`` and ``trails`` say whether the first rz, the sx·rz·sx and the last rz are
    sent. The first does nothing to |0⟩. The last commutes with a CZ, a control, a delay and a
    measurement, so it is usually carried into the qubit's next run. A run with a ``pulse``
    sends that gate in place of the sx·rz·sx.
    """

    qubit: int
    gates: tuple[Rotation | Fixed, ...]
    leads: bool
    tilts: bool
    trails: bool
    pulse: _Pulse | None = None


class DeviceTemplate:
    """The circuit that a device is sent for one copy of a program, and its parameters' values.

    ``circuit`` has only the qubits in use, and reads ``measured`` into its clbits in order.
    ``prepared`` holds the values that leave every measured qubit in 0, and in 1.
    """

    def __init__(self, program: Program) -> None:
        # A job must read something, even if every term is the identity.
        self.measured = program.measured or (0,)
        steps = _with_single_pulses(_fold(program, self.measured))
        self._runs = [step for step in steps if isinstance(step, _GateRun)]
        self.n_values = sum(run.leads + run.tilts + run.trails for run in self._runs)
        used = {run.qubit for run in self._runs}
        used |= {q for s in steps if isinstance(s, Entangler | Delay) for q in qubits_of(s)}
        wire = {qubit: index for index, qubit in enumerate(sorted(used))}

        self.circuit = circuit = QuantumCircuit(len(wire), len(self.measured))
        self.prepared = np.zeros((2, self.n_values))
        parameters = iter(ParameterVector("v", self.n_values))
        last_tilt = {}
        # In a calibration row, the quarter turns by which single pulses have moved each qubit.
        turned = dict.fromkeys(wire, 0)
        for step in steps:
            if not isinstance(step, _GateRun):
                _append(circuit, step, [wire[qubit] for qubit in qubits_of(step) if qubit in wire])
                continue
            if step.leads:
                lead = next(parameters)
                circuit.rz(lead, wire[step.qubit])
            if step.pulse:
                getattr(circuit, step.pulse)(wire[step.qubit])
                turned[step.qubit] += _QUARTER_TURNS[step.pulse]
            if step.tilts:
                tilt = next(parameters)
                circuit.sx(wire[step.qubit])
                circuit.rz(tilt, wire[step.qubit])
                circuit.sx(wire[step.qubit])
                # In a calibration row this run is rx(-back), which returns the qubit to |0⟩.
                if back := turned[step.qubit] % 4 * np.pi / 2:
                    self.prepared[:, lead.index] = np.pi / 2
                self.prepared[:, tilt.index], turned[step.qubit] = np.pi - back, 0
                last_tilt[step.qubit] = tilt.index
            if step.trails:
                circuit.rz(next(parameters), wire[step.qubit])
        circuit.measure([wire[qubit] for qubit in self.measured], circuit.clbits)
        ends = [last_tilt[qubit] for qubit in self.measured]
        self.prepared[1, ends] -= np.copysign(np.pi, self.prepared[0, ends])

    def values(self, angles: Floats) -> Floats:
        """Convert the program's (rows, slots) angles to (rows, n_values), each within ±π."""
        carried: dict[int, Floats] = {}
        columns = []
        for run in self._runs:
            theta, phase_a, phase_b = fold_run(run.gates, angles, carried.pop(run.qubit, None))
            trail = -2 * phase_a
            if run.leads:
                columns.append(-phase_a - phase_b - (np.pi / 2 if run.pulse else 0))
            if run.pulse:
                trail = phase_b - phase_a + np.pi / 2 if run.pulse == "sx" else 2 * phase_b + np.pi
            if run.tilts:
                columns.append(theta + np.pi)
                trail = phase_b - phase_a + np.pi
            if run.trails:
                columns.append(trail)
            else:
                carried[run.qubit] = trail
        values: Floats = np.stack(columns, axis=1)
        return (values + np.pi) % (2 * np.pi) - np.pi


def _append(circuit: QuantumCircuit, step: _Break, wires: list[int]) -> None:
    if isinstance(step, Entangler):
        getattr(circuit, step.name)(*wires)
    elif isinstance(step, Delay):
        circuit.delay(step.duration, wires, step.unit)
    elif wires:
        circuit.barrier(wires)


def _fold(program: Program, measured: tuple[int, ...]) -> list[_GateRun | _Break]:
    """Group a program's one-qubit gates into runs, between the steps that end them."""
    steps: list[_GateRun | _Break] = []
    waiting: list[list[Rotation | Fixed]] = [[] for _ in range(program.n_qubits)]
    touched: set[int] = set()
    carrying: set[int] = set()

    def send(qubit: int, tilts: bool, trails: bool) -> None:
        steps.append(
            _GateRun(qubit, tuple(waiting[qubit]), tilts and qubit in touched, tilts, trails)
        )
        waiting[qubit].clear()
        (carrying.discard if trails else carrying.add)(qubit)

    for gate in program.steps:
        assert not isinstance(gate, Channel), "A device brings its own noise."
        if isinstance(gate, Rotation | Fixed):
            waiting[gate.qubit].append(gate)
            continue
        for qubit in qubits_of(gate):
            flips = isinstance(gate, Entangler) and gate.name == "cx" and qubit == gate.target
            tilts = not all(map(_is_diagonal, waiting[qubit]))
            if tilts or (flips and (waiting[qubit] or qubit in carrying)):
                send(qubit, tilts, trails=flips)
            if tilts or isinstance(gate, Entangler):
                touched.add(qubit)
        steps.append(gate)
    # Every measured qubit ends in a tilt, with which a calibration row prepares its 1.
    for qubit in measured:
        send(qubit, tilts=True, trails=False)
    return steps


def _with_single_pulses(steps: list[_GateRun | _Break]) -> list[_GateRun | _Break]:
    """Send a run as one pulse if that is enough, and if calibration rows can undo it in time.

    No values switch a single pulse off. So a run of two must follow, to bring a calibration row's
    qubit back to |0⟩ before an entangler could spread its state or a delay could relax it. Only
    a barrier can part two such runs, so a circuit without barriers stays as it is.
    """
    undone_later: set[int] = set()
    shortened = []
    for step in reversed(steps):
        if isinstance(step, Entangler | Delay):
            undone_later.difference_update(qubits_of(step))
        elif isinstance(step, _GateRun) and step.tilts:
            if step.qubit in undone_later and (pulse := _single_pulse(step.gates)):
                # An rz before an x is carried past it, with its sign changed.
                step = replace(step, leads=step.leads and pulse == "sx", tilts=False, pulse=pulse)
            undone_later.add(step.qubit)
        shortened.append(step)
    return shortened[::-1]


def _single_pulse(gates: tuple[Rotation | Fixed, ...]) -> _Pulse | None:
    """Find the one pulse that these gates come to between two rz, whatever their angles."""
    tilting = [at for at, gate in enumerate(gates) if not _is_diagonal(gate)]
    middle = gates[tilting[0] : tilting[-1] + 1]
    if any(isinstance(gate, Rotation) for gate in middle):
        return None
    theta = fold_run(middle, np.empty((1, 0)))[0].item()
    return next((p for p, n in _QUARTER_TURNS.items() if abs(theta - n * np.pi / 2) < 1e-12), None)


def _is_diagonal(gate: Rotation | Fixed) -> bool:
    return gate.axis == "z" if isinstance(gate, Rotation) else gate.theta == 0
