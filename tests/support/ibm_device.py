"""The devices behind the stand-in service: a snapshot's files, with Aer to run the jobs."""

import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.resources import files

import numpy as np
import rustworkx
from ibm_quantum_schemas.common import CompressedTensorModel
from ibm_quantum_schemas.executor import version_2_0 as wire
from qiskit import QuantumCircuit
from qiskit_aer import AerSimulator

MAX_EXECUTIONS = 10_000_000


class RejectedError(Exception):
    pass


@cache
def _snapshot_text(snapshot, kind):
    folder = files("qiskit_ibm_runtime.fake_provider.backends") / snapshot
    return (folder / f"{kind}_{snapshot}.json").read_text()


class ServedDevice:
    """It has no noise, so that a test can tell a wrong bit from bad luck."""

    def __init__(self, name, snapshot, queue_length=0):
        self.name, self.queue_length, self.status = name, queue_length, "online"
        self.configuration = json.loads(_snapshot_text(snapshot, "conf")) | {"backend_name": name}
        self.properties = json.loads(_snapshot_text(snapshot, "props")) | {"backend_name": name}

    def recalibrate(self):
        """Give each qubit another's readout error, so that other tiles become the best."""
        errors = [f for q in self.properties["qubits"] for f in q if f["name"] == "readout_error"]
        ranked = sorted(errors, key=lambda figure: figure["value"])
        for rank, figure in enumerate(ranked):
            figure["value"] = 0.08 * (1 - rank / len(ranked))

    def kill_coupler(self, a, b, error=1):
        """Report this error for the coupler. A dead one stays among the gates, as IBM's do."""
        for gate in self.properties["gates"]:
            if sorted(gate["qubits"]) == sorted((a, b)):
                _figure(gate["parameters"], "gate_error")["value"] = error

    def kill_qubit(self, qubit):
        """Have the qubit's readout tell nothing."""
        _figure(self.properties["qubits"][qubit], "readout_error")["value"] = 0.5

    def accept(self, params):
        """Check a job as the service does. Returns its program and its QPU seconds."""
        program = wire.ParamsModel.model_validate(params).quantum_program
        for item in program.items:
            # Jobs are told apart by their values, which a twirled item keeps in another place.
            if item.item_type == "samplex":
                vars(item)["circuit_arguments"] = item.samplex_arguments["parameter_values"]
        if program.shots > self.configuration["max_shots"]:
            raise RejectedError("Too many shots.")
        seconds, executions = 2.0, 0
        for circuit, values, _ in _items(program, np.random.default_rng(0)):
            if not np.isfinite(values).all():
                raise RejectedError("An angle is not finite.")
            executions += (own := int(np.prod(values.shape[:-1])) * program.shots)
            delay = self.configuration["default_rep_delay"] * 1e-6
            seconds += own * (delay + self._duration(circuit))
        if executions > MAX_EXECUTIONS:
            raise RejectedError("The job holds more than 10M executions.")
        return program, seconds

    def _duration(self, circuit):
        lengths = {
            (gate["gate"], tuple(gate["qubits"])): _nanoseconds(gate["parameters"], "gate_length")
            for gate in self.properties["gates"]
            if gate["gate"] in self.configuration["basis_gates"]
        }
        for qubit, figures in enumerate(self.properties["qubits"]):
            lengths["measure", (qubit,)] = _nanoseconds(figures, "readout_length")
        clock = defaultdict(float)
        for step in circuit.data:
            qubits = _indices(circuit, step.qubits)
            if step.name == "delay":
                clock[qubits[0]] += step.operation.duration * self.configuration["dt"]
                continue
            if step.name != "barrier" and (step.name, qubits) not in lengths:
                raise RejectedError(f"{step.name} on {qubits} is not in the device's ISA.")
            end = max(clock[qubit] for qubit in qubits) + lengths.get((step.name, qubits), 0)
            clock.update(dict.fromkeys(qubits, end))
        return max(clock.values()) * 1e-9


def couplers_used(program):
    """The pairs of qubits that a job's two-qubit gates act on, each in rising order."""
    return {
        tuple(sorted(_indices(circuit, step.qubits)))
        for circuit in program.circuits.to_python(use_cached=True)
        for step in circuit.data
        if len(step.qubits) == 2 and step.name != "barrier"
    }


def run_program(program, rng, seconds=None):
    """The result of an accepted job, as it goes over the wire. It says so if it ran ``seconds``."""
    items, now = [], datetime.now(UTC)
    spans = [{"start": now, "stop": now + timedelta(0, seconds), "parts": []}] if seconds else []
    for circuit, values, flips in _items(program, rng):
        rows = values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1])
        bits = _sample(circuit, rows, program.shots, rng)
        bits = bits.reshape(*values.shape[:-1], *bits.shape[1:])
        arrays = {circuit.cregs[0].name: bits, **flips}
        results = {name: CompressedTensorModel.from_numpy(bits) for name, bits in arrays.items()}
        items.append({"results": results, "metadata": {}})
    return wire.QuantumProgramResultModel(
        data=items,
        metadata={"chunk_timing": spans},
        passthrough_data=program.passthrough_data,
        semantic_role=program.semantic_role,
    ).model_dump_json()


def _sample(circuit, values, shots, rng):
    """A packed circuit is too wide to simulate whole, so each independent part runs alone."""
    steps = [step for step in circuit.data if step.name not in ("barrier", "delay")]
    graph = rustworkx.PyGraph()
    graph.add_nodes_from(range(circuit.num_qubits))
    graph.add_edges_from_no_data([_indices(circuit, s.qubits) for s in steps if len(s.qubits) == 2])
    columns = dict(zip(circuit.parameters, values.T, strict=True))
    bits = np.zeros((len(values), shots, circuit.num_clbits), dtype=bool)
    # Left to choose, Aer takes its stabilizer method for all rows if the first is a Clifford.
    simulator = AerSimulator(
        method="statevector", max_parallel_threads=1, runtime_parameter_bind_enable=True
    )
    wires = [_indices(circuit, step.qubits) for step in steps]
    for qubits in map(sorted, rustworkx.connected_components(graph)):
        part, read = QuantumCircuit(len(qubits)), {}
        for step, own in zip(steps, wires, strict=True):
            if own[0] in qubits and step.name == "measure":
                read[qubits.index(own[0])] = circuit.find_bit(step.clbits[0]).index
            elif own[0] in qubits:
                part.append(step.operation, [qubits.index(qubit) for qubit in own])
        if not read:
            continue
        part.save_probabilities(list(read))
        binds = [{p: columns[p].tolist() for p in part.parameters}] if part.parameters else None
        result = simulator.run(part, parameter_binds=binds, shots=1).result()
        chances = np.array([experiment.data.probabilities for experiment in result.results])
        draws = rng.random((len(values), shots, 1))
        outcomes = (draws > chances.cumsum(axis=1)[:, None, :-1]).sum(axis=2)
        bits[:, :, list(read.values())] = outcomes[:, :, None] >> np.arange(len(read)) & 1
    return bits


def _items(program, rng):
    """Each circuit with its values, and the flips that undo its measurements' twirling."""
    circuits = program.circuits.to_python(use_cached=True)
    for circuit, item in zip(circuits, program.items, strict=True):
        if item.item_type == "circuit":
            yield circuit, item.circuit_arguments.to_numpy(), {}
            continue
        samplex, given = item.samplex.to_samplex().finalize(), item.circuit_arguments
        count, *rows = item.shape
        drawn = [
            samplex.sample({"parameter_values": row}, count, rng=rng, max_workers=1)
            for row in given.to_numpy().reshape(int(np.prod(rows)), -1)
        ]
        arrays = {name: np.stack([row[name] for row in drawn], axis=1) for name in drawn[0]}
        yield circuit, arrays.pop("parameter_values").astype(float), arrays


def _indices(circuit, qubits):
    return tuple(circuit.find_bit(qubit).index for qubit in qubits)


def _figure(figures, name):
    return next(figure for figure in figures if figure["name"] == name)


def _nanoseconds(figures, name):
    figure = _figure(figures, name)
    return figure["value"] * {"ns": 1, "us": 1e3}[figure["unit"]]
