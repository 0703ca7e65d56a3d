"""The savings that speed rests on, as counts rather than times."""

from dataclasses import replace

from qiskit_qnn.backends.native.frame import GATE, PHASE, TERM
from qiskit_qnn.circuits.program import Entangler, Fixed
from tests.backends.native.programs import build, cpu_kernel, layered


def test_entanglers_take_no_sweep_and_a_run_takes_one():
    link = Entangler("cx", 0, 1)
    steps = [("x", 0), Fixed(0, 1, 2, 3), ("y", 0), link, ("z", 1), link, Entangler("cz", 0, 1)]
    assert list(cpu_kernel(build(2, steps, ["XY"])).tables.operations["kind"]) == [
        GATE,
        PHASE,
        TERM,
    ]


def test_a_shallow_chain_costs_as_many_full_sweeps_at_any_width():
    def sweeps(n_qubits):
        layer = [("y", qubit) for qubit in range(n_qubits)]
        layer += [Entangler("cz", qubit, qubit + 1) for qubit in reversed(range(n_qubits - 1))]
        return (
            cpu_kernel(build(n_qubits, layer * 3, ["Z" * n_qubits])).schedule.cycles / 2**n_qubits
        )

    assert sweeps(24) < 1.1 * sweeps(12)


def test_a_product_state_is_never_stored_whole():
    steps = [("y", qubit) for qubit in range(20)]
    assert cpu_kernel(build(20, steps, ["Z" * 20])).stored == 2**9


def test_a_pass_over_a_wide_state_holds_many_gates():
    tables = cpu_kernel(layered(20, 20)).tables
    assert len(tables.operations) >= 10 * len(tables.passes)


def test_undoing_stops_at_the_first_trainable_slot():
    steps = [("x", 0), ("x", 1), Entangler("cz", 0, 1)] * 3
    assert cpu_kernel(build(2, steps, ["ZZ"], trainable=[4, 5])).tables.passes["first_undone"] == 4


def test_the_first_layer_on_a_loaded_state_is_not_undone():
    program = replace(layered(4, 3), loaded=4)
    for by_state, left_applied in ((False, 4), (True, 0)):
        operations = cpu_kernel(replace(program, differentiates_state=by_state)).tables.operations
        assert (operations["is_undone"][operations["kind"] == GATE] == 0).sum() == left_applied
