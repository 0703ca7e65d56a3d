"""Pauli twirling and dynamical decoupling, which IBM's client applies as it sends a job."""

from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit_ibm_runtime.executor_sampler.prepare import prepare
from qiskit_ibm_runtime.options_models.sampler import SamplerOptions

from qiskit_qnn.backends.entries import IbmEntry

# The client's own bounds: at most so many randomizations of a row, each of at least so many shots.
_MOST_RANDOMIZATIONS, _FEWEST_SHOTS = 32, 64


def sampler_options(entry: IbmEntry, shots: int) -> dict[str, Any]:
    """Build the Sampler's options for a job of this many shots a row."""
    options: dict[str, Any] = {}
    if entry.twirling:
        options["twirling"] = _twirling(shots)
    if entry.dynamical_decoupling:
        # Otherwise the idle qubits that keep the tiles apart would be pulsed too.
        options["dynamical_decoupling"] = {"enable": True, "skip_reset_qubits": True}
    return options


def twirled(circuit: QuantumCircuit) -> QuantumCircuit:
    """Build the longer circuit that the client sends when twirling, with room for random gates."""
    pub = (circuit, np.zeros((1, circuit.num_parameters)))
    program, _ = prepare([pub], SamplerOptions(twirling=_twirling(1)), shots=1)
    return program.items[0].circuit


def _twirling(shots: int) -> dict[str, Any]:
    """Choose twirling options that run exactly this many shots.

    Left to itself the client rounds shots up to a multiple of 64 or more, and they are billed.
    Every row is randomized on its own, so one randomization is enough for a row of few shots.
    """
    most = max(1, min(_MOST_RANDOMIZATIONS, shots // _FEWEST_SHOTS))
    randomizations = max(count for count in range(1, most + 1) if shots % count == 0)
    return {
        "enable_gates": True,
        "enable_measure": True,
        "num_randomizations": randomizations,
        "shots_per_randomization": shots // randomizations,
    }
