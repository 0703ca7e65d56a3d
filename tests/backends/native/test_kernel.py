"""A kernel of one's own, written with dense matrices, serves all that the built-in one does."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit.library import efficient_su2

from qiskit_qnn.backends.config import NativeEntry
from qiskit_qnn.backends.native import NativeBackend
from qiskit_qnn.backends.native.exact import ConeEvaluator
from qiskit_qnn.backends.native.frame import CONSTANT, TERM
from qiskit_qnn.backends.native.kernel import Kernel
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.lowering import lower
from qiskit_qnn.circuits.outputs import probabilities_of
from qiskit_qnn.runs.run import Run
from tests.backends.native.programs import chain, cpu_kernel, random_program, reference_values


class DenseKernel(Kernel):
    """Every operation is a matrix, and every derivative is a parameter shift."""

    rows_run = 0

    def forward(self, angles, kept_rows=0):
        DenseKernel.rows_run += len(angles)
        return np.array([self.values(row) for row in angles]), None

    def backward(self, angles, cotangents, kept=None):
        derivatives = np.zeros(angles.shape)
        for slot in self.schedule.trainable:
            shift = np.pi / 2 * (np.arange(angles.shape[1]) == slot)
            slopes = (self.forward(angles + shift)[0] - self.forward(angles - shift)[0]) / 2
            derivatives[:, slot] = (slopes * cotangents).sum(axis=1)
        # The values are quadratic in a loaded state, so a central difference is exact too.
        for column in (
            range(-2 << self.schedule.loaded, 0) if self.schedule.differentiates_state else ()
        ):
            step = np.eye(angles.shape[1])[column]
            slopes = (self.forward(angles + step)[0] - self.forward(angles - step)[0]) / 2
            derivatives[:, column] = (slopes * cotangents).sum(axis=1)
        return derivatives

    def values(self, row):
        index = np.arange(1 << self.schedule.n_bits)
        state, values = (index == 0).astype(complex), np.zeros(self.schedule.n_values)
        if loaded := self.schedule.loaded:
            state[: 1 << loaded] = row[-2 << loaded :].view(complex)
        for operation in itertools.chain(*self.schedule.passes):
            flips, signs, power = operation.pauli
            pauli = 1j**power * np.diag(sign(index & signs))[index ^ flips]
            if operation.kind == TERM:
                values[operation.column] = (state.conj() @ pauli @ state).real
            z = np.diag(sign(index & operation.z))
            for axis, slot, angle in operation.turns:
                generator = (pauli, 1j * pauli @ z, z)[axis]
                half = (angle if slot == CONSTANT else row[slot]) / 2
                state = np.cos(half) * state - 1j * np.sin(half) * generator @ state
        if readout := self.schedule.readout:
            outcomes = np.zeros_like(index)
            for bit, mask in enumerate(readout.masks):
                outcomes[sign(index & mask) < 0] += 1 << bit
            columns = outcomes if readout.bins is None else readout.bins[outcomes]
            np.add.at(values, columns, np.abs(state) ** 2)
        return values


def sign(bits):
    return (-1.0) ** np.bitwise_count(bits)


def assert_kernels_agree(program, shots=0, rows=2):
    """Run a program through the backend on both kernels. Give the dense one's evaluator."""
    rng, entry = np.random.default_rng(0), NativeEntry(sampling=shots > 0)
    angles = rng.uniform(-3, 3, (rows, program.n_slots))
    cotangent, request = rng.normal(size=(1, program.n_values)), Request(rows, 1, shots, shots)
    ours = NativeBackend("ours", entry).compile(program, Run())
    dense = NativeBackend("dense", entry, DenseKernel).compile(program, Run())
    DenseKernel.rows_run = 0
    expected, found = (e.evaluate(angles, request, np.random.default_rng(1)) for e in (ours, dense))
    assert DenseKernel.rows_run >= rows
    assert_allclose(found.values, expected.values, atol=1e-12)
    difference = found.pullback(cotangent) - expected.pullback(cotangent)
    assert_allclose(difference[:, program.trainable], 0, atol=1e-12)
    return dense


@pytest.mark.parametrize("shots", [0, 5])
@pytest.mark.parametrize("seed", range(4))
def test_pauli_terms_exactly_and_by_shots(seed, shots):
    assert_kernels_agree(random_program(np.random.default_rng(seed), 2 + seed, 25), shots)


def test_the_schedule_alone_gives_what_qiskit_does():
    rng = np.random.default_rng(0)
    program = random_program(rng, 5, 60, letters="IXYZ")
    angles = rng.uniform(-3, 3, (3, program.n_slots))
    values, _ = DenseKernel.of(program).forward(angles)
    assert_allclose(values, reference_values(program, angles), atol=1e-12)


@pytest.mark.parametrize("block_bits", [2, 11])
@pytest.mark.parametrize(
    ("n_qubits", "loaded", "n_gates"), [(1, 1, 4), (5, 3, 20), (4, 4, 0), (5, 5, 9)]
)
def test_a_loaded_state_and_its_derivatives(n_qubits, loaded, n_gates, block_bits):
    rng = np.random.default_rng(n_gates)
    program = replace(
        random_program(rng, n_qubits, n_gates), loaded=loaded, differentiates_state=True
    )
    rows, cotangents = rng.normal(size=(5, program.n_columns)), rng.normal(size=(5, 4))
    ours, dense = cpu_kernel(program, block_bits=block_bits), DenseKernel.of(program)
    values, kept = ours.forward(rows, 2)
    assert_allclose(values, dense.forward(rows)[0], atol=1e-11)
    found = ours.backward(rows, cotangents, kept)[[0, 4]]
    assert_allclose(found, dense.backward(rows[[0, 4]], cotangents[[0, 4]]), atol=1e-11)


def test_light_cones():
    assert isinstance(assert_kernels_agree(chain(30, 2, "y"), rows=1), ConeEvaluator)


@pytest.mark.parametrize("shots", [0, 5])
def test_bins(shots):
    circuit = efficient_su2(3, reps=1)
    program = lower(circuit, [], circuit.parameters, probabilities_of(range(3), 3)).program
    assert_kernels_agree(program, shots)
