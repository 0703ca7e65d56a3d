"""From a job to a Qiskit sampler's input, and from its result back to bits."""

from typing import Any

import numpy as np

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.errors import JobError


def pubs_of(job: Job) -> list[tuple[Any, ...]]:
    """One pub, unless there are no parameters: IBM's Sampler would then run a single row."""
    if job.circuit.num_parameters:
        return [(job.circuit, job.values)]
    return [(job.circuit,)] * len(job.values)


def bits_of(result: Any, job: Job) -> Bools:
    """(rows, shots, clbits), clbit 0 first."""
    register = job.circuit.cregs[0].name
    bits = np.array([pub.data[register].to_bool_array(order="little") for pub in result])
    bits = bits.reshape(-1, *bits.shape[-2:])
    wanted = (len(job.values), job.shots, job.circuit.num_clbits)
    if bits.shape != wanted:
        raise JobError(f"The device returned {bits.shape} (rows, shots, bits), not {wanted}.")
    return bits
