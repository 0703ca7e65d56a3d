"""The probabilities of bins on a device, against the exact ones."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.quantum_info import Statevector

from qiskit_qnn.backends.hardware import readout as readers
from qiskit_qnn.backends.hardware.readout import CellShots, ReadoutCorrection
from qiskit_qnn.backends.protocol import Group
from qiskit_qnn.circuits.outputs import Bins
from tests.backends.hardware.support import layered, line, packed, random_angles

BINS = [Bins(8), Bins(3), Bins(2, (0, 1, 1, 0, 1, 0, 0, 1))]
ORDER = [2, 0, 1]


def reader_of(program, bins):
    return readers.reader_for(replace(program, bins=bins), program.measured)


def program_with(bins):
    terms = tuple("".join("IZ"[q == qubit] for q in range(3)) for qubit in ORDER)
    return replace(layered(3), terms=terms, bins=bins)


def exact(program, angles):
    circuit, _ = program.to_circuit()
    bin_of = program.bins.of_numbers(np.arange(8))
    chances = [Statevector(circuit.assign_parameters(row)).probabilities(ORDER) for row in angles]
    return np.array([np.bincount(bin_of, row) for row in chances])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["parities", "flips"])
def reader(request, monkeypatch):
    if request.param == "flips":
        monkeypatch.setattr(readers, "_MOST_PARITIES", 0)


@pytest.mark.parametrize("bins", BINS)
def test_a_known_readout_error_is_undone_without_bias(reader, bins, rng):
    program, shots = program_with(bins), 200_000
    up, down = np.array([0.02, 0.1, 0.05]), np.array([0.2, 0.04, 0.1])
    true = np.broadcast_to([True, False, False], (1, shots, 3))
    seen = true ^ (rng.random(true.shape) < np.where(true, down, up))
    read = reader_of(program, bins)
    contrast = np.where(read.reads, 1 - up - down, 1).prod(axis=1)[None]
    readout = ReadoutCorrection(read.reads, (down - up)[None], contrast, contrast == 0)
    first = np.zeros(1, int)
    totals, weights = read.totals(readout, CellShots(first, first, seen, np.ones((1, shots), bool)))
    shares = read.values(totals / weights)
    # Qubit 0 gives bit 1. No shot counts for more than 2, so the standard error is below 0.003.
    assert_allclose(shares[0], np.eye(bins.count)[bins.of_numbers(np.array(2))], atol=0.01)
    assert shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("bins", BINS)
def test_correction_brings_the_probabilities_near_the_exact_ones(reader, bins, rng):
    program = program_with(bins)
    angles = np.vstack([np.zeros(program.n_slots), random_angles(program, 3)])

    def sampled(**entry):
        sampler = packed(program, line(12), misread=(0.06, 0.15), **entry)
        return sampler.sample(angles, [Group(4, 8000)], rng).means

    corrected = sampled()
    assert_allclose(corrected, exact(program, angles), atol=0.04)
    assert np.abs(sampled(readout_correction=False) - exact(program, angles)).max() > 0.1
    assert corrected.min() >= 0
    assert_allclose(corrected.sum(axis=1), 1)


def test_shifts_keep_their_overshoot(reader, rng):
    program = program_with(Bins(8))
    sampler = packed(program, line(12), misread=(0.1, 0.1))
    shares = sampler.sample(np.zeros((20, program.n_slots)), [Group(20, 50, True)], rng).means
    assert shares.min() < 0
    assert_allclose(shares.sum(axis=1), 1)


def test_extrapolation_keeps_the_probabilities(reader, rng):
    program = program_with(Bins(3))
    angles = random_angles(program, 2)
    means = packed(program, line(12), zne=[1, 3]).sample(angles, [Group(2, 8000)], rng).means
    assert_allclose(means, exact(program, angles), atol=0.04)


def test_a_parity_of_many_bits_is_calibrated_as_one_term():
    parity = Bins(2, tuple(number.bit_count() % 2 for number in range(1 << 10)))
    assert reader_of(layered(10), parity).reads.tolist() == [[True] * 10]
    assert isinstance(reader_of(layered(10), Bins(3)), readers._FlipReader)
