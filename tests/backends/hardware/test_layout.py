import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterExpression
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Pauli, Statevector
from qiskit.transpiler import CouplingMap, Target
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import fake_provider as fakes

from qiskit_qnn.backends.hardware.chip import Chip, scheduled_seconds
from qiskit_qnn.backends.hardware.layout import lay_out, on_tiles, require_isa
from qiskit_qnn.errors import CircuitError, TooWideError
from tests.backends.hardware.support import (
    exact,
    fez,
    layered,
    line,
    random_angles,
    random_program,
    with_error,
)

PROGRAMS = {
    "chain": layered(4),
    "ring": layered(4, "ring", 3, "cx", ("ZIII", "IIZZ")),
    "all to all": layered(5, "full"),
    "two pairs": layered(4, "pairs", entangler="cx"),
    "separable": layered(4, "none"),
    "one qubit": layered(1),
    "random": random_program(np.random.default_rng(1), 4, 60),
}
TARGETS = {
    "cz": fez,
    "directed ecr": lambda: fakes.FakeBrisbane().target,
    "cx and ecr": lambda: fakes.FakeCairoV2().target,
    "u1 u2 u3": lambda: fakes.FakeAlmadenV2().target,
    "fractional": lambda: fakes.FakeFractionalBackend().target,
    "no coupling map": lambda: AerSimulator().target,
    "no qubit count": lambda: BasicSimulator().target,
    "no figures": lambda: (
        GenericBackendV2(12, coupling_map=CouplingMap.from_grid(2, 6), noise_info=False).target
    ),
}


def layout_on(target, program, most=None):
    return lay_out(program, Chip.read(target, program.n_qubits), most, "device")


def terms_on_tile(layout, program, index, angles):
    """The terms, from the gates and measurements that the packed circuit has on one tile."""
    template, circuit, tile = layout.template, layout.circuit, layout.tiles[index]
    values = np.zeros((len(layout.tiles), template.n_values))
    values[index] = template.values(angles)[0]
    alone, wire_of_clbit = QuantumCircuit(len(tile)), {}
    for step in circuit.assign_parameters(values.ravel()).data:
        qubits = [circuit.find_bit(qubit).index for qubit in step.qubits]
        if qubits[0] in tile and step.name == "measure":
            wire_of_clbit[circuit.find_bit(step.clbits[0]).index] = tile.index(qubits[0])
        elif qubits[0] in tile:
            alone.append(step.operation, [tile.index(qubit) for qubit in qubits])
    first = index * len(template.measured)
    wires = [wire_of_clbit[first + bit] for bit in range(len(template.measured))]
    labels = ["".join(term[q] for q in reversed(template.measured)) for term in program.terms]
    return [Statevector(alone).expectation_value(Pauli(label), wires).real for label in labels]


@pytest.mark.parametrize("make_target", TARGETS.values(), ids=list(TARGETS))
def test_separate_tiles_run_the_program_in_plain_device_gates(make_target):
    target = make_target()
    coupling = target.build_coupling_map()
    edges = {frozenset(edge) for edge in coupling or ()}
    for program in PROGRAMS.values():
        layout, angles = layout_on(target, program), random_angles(program, 1)
        require_isa(layout.circuit, target, "device")
        assert not {"rx", "rzz"} & layout.circuit.count_ops().keys()
        parameters = [p for step in layout.circuit.data for p in step.params]
        assert all(isinstance(p, Parameter) for p in parameters if type(p) is not float)
        assert not isinstance(layout.circuit.global_phase, ParameterExpression)
        assert coupling or len(layout.tiles) == 1
        for one, other in combinations(layout.tiles, 2):
            assert not any(a == b or frozenset((a, b)) in edges for a in one for b in other)
        for index in {0, len(layout.tiles) - 1}:
            actual = terms_on_tile(layout, program, index, angles)
            np.testing.assert_allclose(actual, exact(program, angles)[0], atol=1e-7)


@pytest.mark.parametrize("layers", [1, 2, 4])
def test_fez_holds_sixteen_good_chains_with_no_swap(layers):
    layout, target = layout_on(fez(), layered(4, layers=layers)), fez()
    assert len(layout.tiles) >= 16
    assert layout.circuit.count_ops().get("cz", 0) == len(layout.tiles) * 3 * (layers - 1)
    for step in layout.circuit.data:
        qubits = tuple(layout.circuit.find_bit(qubit).index for qubit in step.qubits)
        assert target[step.name][qubits].error < 0.1


def test_a_limit_on_copies_keeps_the_best_qubits():
    readout = np.full(14, 0.02)
    readout[[3, 4, 9, 10]] = 0.001, 0.001, 0.002, 0.002
    assert layout_on(line(14, readout), layered(2), most=2).tiles == ((3, 4), (9, 10))


def test_dead_couplers_and_bad_readout_are_left_out():
    target = with_error(with_error(line(11), "cz", (1, 2), 1.0), "measure", (7,), 0.3)
    tiles = layout_on(target, layered(3)).tiles
    assert len(tiles) == 2
    assert not any({1, 2} <= set(tile) or 7 in tile for tile in tiles)


def test_a_missing_figure_counts_as_typical_and_not_as_perfect():
    target = with_error(line(5, [0.02, 0.02, 0.02, 0.02, 0.01]), "measure", (0,), None)
    assert layout_on(target, layered(1), most=1).tiles == ((4,),)


def test_unlinked_parts_need_no_working_coupler_between_them():
    assert sorted(layout_on(line(4, cz=[0, 1, 0]), layered(4, "pairs")).tiles[0]) == [0, 1, 2, 3]


def test_a_long_chain_still_needs_no_swap():
    layout = layout_on(fez(), layered(30))
    assert layout.circuit.count_ops()["cz"] == 29 * len(layout.tiles)


def test_too_wide_a_program_is_refused():
    with pytest.raises(TooWideError, match="6 qubits, and device has 5"):
        layout_on(line(5), layered(6))
    with pytest.raises(TooWideError, match=r"4 connected qubits.*at most 3 that work"):
        layout_on(line(5, cz=[0, 1, 0, 0]), layered(4))


def test_a_device_that_cannot_express_the_circuit_is_named():
    target = Target.from_configuration(["h", "cz", "measure"], 2, CouplingMap.from_line(2))
    with pytest.raises(CircuitError, match="can't be put in device's gates"):
        layout_on(target, layered(2))


def test_a_gate_that_the_device_lacks_is_refused():
    circuit = QuantumCircuit(3)
    circuit.cz(0, 2)
    with pytest.raises(CircuitError, match=r"no 'cz' on qubits \(0, 2\)"):
        require_isa(circuit, line(3), "device")


def test_an_equal_calibration_is_not_searched_again_but_a_new_one_is():
    first = layout_on(line(6), layered(2))
    assert layout_on(line(6), layered(2)) is first
    assert layout_on(with_error(line(6), "cz", (0, 1), 1.0), layered(2)).tiles != first.tiles


FINGERPRINT = """
import hashlib, io
from qiskit import qpy
from tests.backends.hardware.support import fez, layered, packed
for program in layered(4), layered(4, "ring", 3, "cx"), layered(3, "none"):
    qpy.dump(packed(program, fez()).circuit, file := io.BytesIO())
    print(hashlib.sha256(file.getvalue()).hexdigest())
"""


@pytest.mark.slow
def test_every_process_builds_the_same_circuit_to_the_byte(monkeypatch):
    outputs = []
    for number in "12":
        monkeypatch.setenv("PYTHONHASHSEED", number)
        monkeypatch.setenv("RAYON_NUM_THREADS", number)
        command = [sys.executable, "-c", FINGERPRINT]
        outputs.append(subprocess.check_output(command, cwd=Path(__file__).parents[3]).split())
    assert outputs[0] == outputs[1]
    assert len(set(outputs[0])) == 3


def test_barriers_and_delays_are_kept_and_take_their_time():
    copy = QuantumCircuit(2, 2)
    copy.cz(0, 1)
    copy.barrier()
    copy.cz(0, 1)
    copy.delay(5, 0, "us")
    copy.barrier()
    copy.delay(500, 1)
    copy.measure([0, 1], [0, 1])
    circuit = on_tiles(copy, ((0, 1),), Chip.read(fez(), 2))
    require_isa(circuit, fez(), "fez")
    assert circuit.count_ops() == copy.count_ops()
    assert scheduled_seconds(circuit, fez()) == pytest.approx(circuit.estimate_duration(fez()))
