"""Storing a job's outcomes in the run's folder, for a service that can't give them again."""

import base64
from pathlib import Path

import numpy as np

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.journal import DAMAGE_ADVICE


class Outcomes(Document):
    """One job's outcomes. ``bits`` is (rows, shots, clbits), eight to a byte, in base 64."""

    FORMAT = "qiskit-qnn outcomes"

    bits: str


def outcomes_path(folder: Path, tag: str) -> Path:
    return folder / "outcomes" / f"{tag}.json"


def save_outcomes(path: Path, bits: Bools) -> None:
    Outcomes(bits=base64.b64encode(np.packbits(bits).tobytes()).decode()).write(path)


def load_outcomes(path: Path, job: Job) -> Bools:
    outcomes = Outcomes.read_required(path, DAMAGE_ADVICE)
    packed = np.frombuffer(base64.b64decode(outcomes.bits), np.uint8)
    return np.unpackbits(packed, count=int(np.prod(job.shape))).reshape(job.shape).astype(bool)
