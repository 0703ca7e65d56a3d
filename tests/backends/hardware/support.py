"""Programs, their exact answers, and a device whose true noise a test can choose."""

import copy
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, pairwise

import numpy as np
from qiskit.circuit import Parameter
from qiskit.circuit.library import CZGate, Measure, RZGate, SXGate
from qiskit.quantum_info import Pauli, Statevector
from qiskit.transpiler import InstructionProperties, Target
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.fake_provider import FakeFez

from qiskit_qnn.backends.aer.runner import AerEngine
from qiskit_qnn.backends.config import DeviceEntry
from qiskit_qnn.backends.hardware.device import Device, JobResult
from qiskit_qnn.backends.hardware.noise import CalibrationNoise
from qiskit_qnn.backends.hardware.rehearsal import JobSimulator
from qiskit_qnn.backends.hardware.sampler import PackedSampler
from qiskit_qnn.circuits.program import Entangler, Fixed, Program, Rotation

LINKS = {
    "chain": lambda n: list(pairwise(range(n))),
    "ring": lambda n: [*pairwise(range(n)), (n - 1, 0)],
    "full": lambda n: list(combinations(range(n), 2)),
    "pairs": lambda n: list(pairwise(range(n)))[::2],
    "none": lambda n: [],
}


def layered(n, links="chain", layers=2, entangler="cz", terms=None):
    """Layers of rx rz ry rz with entanglers between them. Z is read on every qubit by default."""
    gates, slots = [], iter(range(4 * n * layers))
    for layer in range(layers):
        gates += [Entangler(entangler, *pair) for pair in LINKS[links](n) if layer]
        gates += [Rotation(axis, qubit, next(slots)) for qubit in range(n) for axis in "xzyz"]
    every_z = tuple("I" * qubit + "Z" + "I" * (n - qubit - 1) for qubit in range(n))
    return Program(n, tuple(gates), terms or every_z)


def random_program(rng, n, length):
    gates, slot = [], 0
    for kind in rng.choice(["x", "y", "z", "z", "u", "phase", "cx", "cz"], length).tolist():
        qubit, other = rng.permutation(n)[:2].tolist()
        if kind in ("cx", "cz"):
            gates.append(Entangler(kind, qubit, other))
        elif kind in ("u", "phase"):
            gates.append(Fixed(qubit, rng.uniform(0, 3) * (kind == "u"), *rng.uniform(0, 6, 2)))
        else:
            gates.append(Rotation(kind, qubit, slot))
            slot += 1
    return Program(n, tuple(gates), tuple("".join(rng.choice(["I", "Z"], n)) for _ in range(2)))


def random_angles(program, rows, seed=0):
    return np.random.default_rng(seed).uniform(-7, 7, (rows, program.n_slots))


def exact(program, angles):
    circuit, _ = program.to_circuit()
    states = [Statevector(circuit.assign_parameters(row)) for row in angles]
    paulis = [Pauli(term[::-1]) for term in program.terms]
    return np.array([[state.expectation_value(p).real for p in paulis] for state in states])


@cache
def fez():
    return FakeFez().target


def line(n, readout=0.01, cz=0.0):
    """Qubits in a row. The errors are one figure, or one for each qubit and each coupler."""
    target = Target(num_qubits=n)
    for gate in (RZGate(Parameter("t")), SXGate()):
        target.add_instruction(gate, {(q,): InstructionProperties(error=0.0) for q in range(n)})
    errors = enumerate(np.broadcast_to(readout, n).tolist())
    target.add_instruction(Measure(), {(q,): InstructionProperties(error=e) for q, e in errors})
    errors = enumerate(np.broadcast_to(cz, n - 1).tolist())
    target.add_instruction(
        CZGate(), {(q, q + 1): InstructionProperties(error=e) for q, e in errors}
    )
    return target


def with_error(target, name, qubits, error):
    target = copy.deepcopy(target)
    target[name][qubits].error = error
    return target


def on_aer(target, **options):
    return JobSimulator(CalibrationNoise(target), partial(AerEngine, name="test", options=options))


class Bench(Device):
    """It publishes ``target`` and keeps its jobs, but has only the noise that it is given.

    ``misread`` holds the chances that a 0 and that a 1 is misread, for all clbits or for each.
    """

    name = "bench"
    rep_delay = 250e-6

    def __init__(self, target, misread=(0.0, 0.0), **limits):
        self.target, self.misread, self.jobs = target, misread, []
        self.simulator = on_aer(AerSimulator().target)
        vars(self).update(limits)

    def run(self, jobs, rng, key):
        results = []
        for job in jobs:
            whole = replace(job, folded=(), bare_rows=0)
            parts = [replace(whole, circuit=circuit, values=rows) for circuit, rows in job.pubs]
            bits = np.concatenate([self._sample(part, rng) for part in parts])
            results.append(JobResult(bits, job.usage, f"job-{len(self.jobs)}"))
        return results

    def _sample(self, job, rng):
        self.jobs.append(job)
        bits = self.simulator.run(job, rng)
        return bits ^ (rng.random(bits.shape) < np.where(bits, self.misread[1], self.misread[0]))


def packed(program, target, misread=(0.0, 0.0), limits=None, **entry):
    return PackedSampler(program, Bench(target, misread, **limits or {}), DeviceEntry(**entry))
