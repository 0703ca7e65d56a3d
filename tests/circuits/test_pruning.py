import numpy as np
import pytest

from qiskit_qnn.circuits.lowering import lower
from tests.support.reach import reach
from tests.support.reference import random_case, random_observable, textbook_case


def test_eight_of_the_textbook_weights_are_dead():
    assert len(lower(*textbook_case(4, 3)).program.trainable) == 36 - 8


def test_one_textbook_layer_never_sees_feature_zero():
    assert lower(*textbook_case(4, 1)).angles.feature_slots == {0, 1, 2}


@pytest.mark.parametrize("seed", range(60))
def test_pruning_changes_nothing_on_circuits_where_much_commutes(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(["h", "s", "sx", "x", "y", "t", "cx", "cx", "cz", "rx", "ry", "rz"], 16)
    case = random_case(rng, 3, names, scramble=False)
    case = case._replace(observables=[random_observable(rng, 3, 1) for _ in range(2)])
    X, w = case.draw(rng)
    np.testing.assert_allclose(case.qnn().forward(X, w), case.outputs(X, w), atol=1e-12)

    program = lower(*case).program
    circuit, slots = program.to_circuit()
    by_slot = case._replace(circuit=circuit, inputs=[], weights=list(slots))
    by_slot = by_slot._replace(observables=[term[::-1] for term in program.terms])
    if program.n_slots:
        _, jacobian = by_slot.qnn().backward(None, rng.uniform(0, 6, program.n_slots))
        assert np.abs(jacobian[0].T[~reach(program)]).max(initial=0) < 1e-12
