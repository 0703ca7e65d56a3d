"""Expressibility and entangling capability, after Sim, Johnson and Aspuru-Guzik (2019)."""

from dataclasses import replace

import numpy as np
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.analysis.ensemble import Ensemble, Seed, Subject, ensemble_of, simulator_of
from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.outputs import Bins, Probabilities
from qiskit_qnn.circuits.program import Fixed, Gate, Program, Rotation
from qiskit_qnn.errors import ConfigError


def expressibility(
    circuit: Subject, *, samples: int = 5000, bins: int = 75, random_state: Seed = None
) -> float:
    """Measure how far a circuit's states are from being spread evenly. Lower is more expressive.

    This is the KL divergence, in nats, of the histogram of fidelities F = |⟨ψ(θ)|ψ(φ)⟩|² from that
    of Haar-random states, whose density on n qubits is (2ⁿ - 1)(1 - F)^(2ⁿ - 2). It follows Sim,
    Johnson and Aspuru-Guzik (2019). It is computed exactly, and submits no job.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, ProbabilityQNN, fitted estimator or Pipeline
        What to analyse. Its weights are drawn uniformly from [0, 2π), and a model's features from
        the range that it scales them to.
    samples : int, default=5000
        The number of pairs of states.
    bins : int, default=75
        The number of equal bins of the fidelity.
    random_state : int or Generator, optional
        Seeds the draws, so that the result repeats.

    Returns
    -------
    float
        From 0 up to (2ⁿ - 1)·ln(bins), which is the value of a circuit with only one state.

    Examples
    --------
    >>> from qiskit import QuantumCircuit
    >>> from qiskit_qnn.analysis import expressibility
    >>> round(expressibility(QuantumCircuit(1)), 3)  # ln 75
    4.317
    """
    return kl_divergence(*fidelity_histograms(ensemble_of(circuit), samples, bins, random_state))


def entangling_capability(
    circuit: Subject, *, samples: int = 1000, random_state: Seed = None
) -> float:
    """Compute the mean Meyer-Wallach entanglement of a circuit's states, over random parameters.

    A state's entanglement is Q = 2·(1 - the mean purity of its qubits, each taken alone). It is
    computed exactly, and submits no job.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, ProbabilityQNN, fitted estimator or Pipeline
        What to analyse. Its weights are drawn uniformly from [0, 2π), and a model's features from
        the range that it scales them to.
    samples : int, default=1000
        The number of states.
    random_state : int or Generator, optional
        Seeds the draws, so that the result repeats.

    Returns
    -------
    float
        From 0, for product states, to 1. Haar-random states have (2ⁿ - 2) / (2ⁿ + 1).

    Examples
    --------
    >>> from qiskit import QuantumCircuit
    >>> from qiskit_qnn.analysis import entangling_capability
    >>> bell = QuantumCircuit(2)
    >>> _ = bell.h(0), bell.cx(0, 1)
    >>> round(entangling_capability(bell), 6)
    1.0
    """
    return float(entanglements(ensemble_of(circuit), samples, random_state).mean())


def entanglements(ensemble: Ensemble, samples: int, random_state: Seed) -> Floats:
    """Return the Meyer-Wallach entanglement of each of some random states.

    A qubit with the Bloch vector r has the purity (1 + |r|²) / 2.
    """
    lowered, rng = _bloch_vectors(ensemble), np.random.default_rng(random_state)
    simulator, found = simulator_of(lowered.program), []
    for trace in ensemble.draws(lowered, samples, simulator.chunk_rows, rng):
        values = simulator.evaluate(trace.angles, Request(len(trace.angles)), rng).values
        found.append(1 - (values**2).sum(axis=1) / len(ensemble.qubits))
    return np.concatenate(found).clip(0, 1)


def fidelities(ensemble: Ensemble, samples: int, random_state: Seed) -> Floats:
    """Return the fidelity of each of some random pairs of states.

    It is the probability of all zeros, after one state's gates and the inverse of the other's.
    """
    lowered = _bloch_vectors(ensemble).prepared(loads=False)  # Only gates have an inverse.
    rng = np.random.default_rng(random_state)
    simulator, found = simulator_of(_followed_by_inverse(lowered.program)), []
    draws = (ensemble.draws(lowered, samples, simulator.chunk_rows, rng) for _ in range(2))
    for there, back in zip(*draws, strict=True):
        angles = np.hstack([there.angles, -back.angles[:, ::-1]])
        found.append(simulator.evaluate(angles, Request(len(angles)), rng).values[:, 0])
    return np.concatenate(found).clip(0, 1)


def fidelity_histograms(
    ensemble: Ensemble, samples: int, bins: int, random_state: Seed
) -> tuple[Floats, Floats]:
    """Return the circuit's histogram of fidelities, and the logarithm of the Haar-random one."""
    if not isinstance(bins, int | np.integer) or bins < 2:
        raise ConfigError(f"bins must be an integer of 2 or more, not {bins!r}.")
    counts, edges = np.histogram(fidelities(ensemble, samples, random_state), bins, (0, 1))
    # P(F > f) is (1 - f)^(2ⁿ - 1), which underflows from 8 qubits on, so it is kept as a logarithm.
    above = np.append((2.0 ** len(ensemble.qubits) - 1) * np.log1p(-edges[:-1]), -np.inf)
    return counts / samples, above[:-1] + np.log(-np.expm1(np.diff(above)))


def kl_divergence(shares: Floats, log_reference: Floats) -> float:
    """Return the Kullback-Leibler divergence, in nats, of a histogram from a reference."""
    seen = shares > 0
    return float(shares[seen] @ (np.log(shares[seen]) - log_reference[seen]))


def _bloch_vectors(ensemble: Ensemble) -> Lowered:
    """Lower the circuit for X, Y and Z on every qubit, which keeps every gate that matters."""
    width = ensemble.circuit.num_qubits
    letters = [(letter, [qubit], 1.0) for qubit in ensemble.qubits for letter in "XYZ"]
    return ensemble.lower([SparsePauliOp.from_sparse_list([one], width) for one in letters])


def _followed_by_inverse(program: Program) -> Program:
    """Append the inverse gates, in slots of their own. The first bin is the outcome 0 alone."""

    def undone(gate: Gate) -> Gate:
        if isinstance(gate, Rotation):
            return replace(gate, slot=2 * program.n_slots - 1 - gate.slot)
        if isinstance(gate, Fixed):
            return Fixed(gate.qubit, -gate.theta, -gate.lam, -gate.phi)
        return gate

    width = program.n_qubits
    reading = Probabilities(tuple(range(width)), Bins(2, bool))
    gates = program.gates + tuple(map(undone, reversed(program.gates)))
    return Program(width, gates, reading.terms(width), bins=reading.bins)
