"""Converting a job to the input of IBM's Sampler, and its result back to bits."""

from typing import Any

import numpy as np

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.errors import JobError


def pubs_of(job: Job) -> list[tuple[Any, ...]]:
    """Build the Sampler's input, which has one pub (a circuit with its values) for each circuit.

    A circuit with no parameters gets one for each row, or the Sampler would run it only once.
    """
    if job.circuit.num_parameters:
        return [(circuit, job.values) for circuit in job.circuits]
    return [(circuit,) for circuit in job.circuits for _ in job.values]


def bits_of(result: Any, job: Job) -> Bools:
    """Read the outcomes in a Sampler's result, as (rows, shots, clbits) with clbit 0 first."""
    register = job.circuit.cregs[0].name
    bits = np.array([pub.data[register].to_bool_array(order="little") for pub in result])
    bits = bits.reshape(-1, *bits.shape[-2:])
    if bits.shape != job.shape:
        raise JobError(f"The device returned {bits.shape} (rows, shots, bits), not {job.shape}.")
    return bits
