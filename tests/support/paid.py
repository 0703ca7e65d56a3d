"""A small program with known answers, driven on a paid backend as the training loop drives it."""

from pathlib import Path

import numpy as np
from pytest import approx

from qiskit_qnn.backends.config import IbmEntry
from qiskit_qnn.backends.ibm import IbmBackend
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.circuits.program import Entangler, Program, Rotation
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.run import Run

PROGRAM = Program(
    2, (Rotation("y", 0, 0), Rotation("y", 1, 1), Entangler("cx", 0, 1)), ("ZI", "IZ"), (0, 1)
)
REQUEST = Request(rows=4, output_shots=16)
RUN = Path("runs/one")
# Whole turns and half turns, so that every shot of a row gives the same bits.
_BITS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
EXPECTED = 1.0 - 2.0 * np.column_stack([_BITS[:, 0], _BITS[:, 0] ^ _BITS[:, 1]])


def angles(step):
    return np.pi * (_BITS + 2 * step)


def ibm(**entry):
    """Without readout correction unless asked, so that every job costs the same."""
    defaults = {"max_qpu_seconds": 300, "readout_correction": False}
    return IbmBackend("ibm", IbmEntry(**defaults | entry))


def train(backend, steps, folder=RUN, show_status=len):
    """Evaluate these steps under their keys, and check their values."""
    evaluator = backend.compile(
        PROGRAM, Run(folder=folder and folder.absolute(), show_status=show_status)
    )
    try:
        evaluator.admit(evaluator.estimate([REQUEST] * len(steps)))
        return [call(evaluator, step, f"step-{step}" if folder else None) for step in steps]
    finally:
        evaluator.close()


def predict(backend, step=0):
    return train(backend, [step], folder=None)[0]


def call(evaluator, step=0, key=None):
    evaluation = evaluator.evaluate(angles(step), REQUEST, np.random.default_rng(step), key)
    assert evaluation.values == approx(EXPECTED)
    return evaluation


def estimate(backend, calls=1):
    return backend.compile(PROGRAM, Run()).estimate([REQUEST] * calls)


def interrupt(status):
    """As ``show_status``, this presses Ctrl-C during the wait for a job."""
    raise KeyboardInterrupt


def assert_paid_once(server, jobs):
    """The server, left to finish its queue, has run this many jobs, and the ledger agrees."""
    server.drain()
    assert len(server.completed) == len({job.content for job in server.completed}) == jobs
    assert Ledger("ibm").spent() == approx(server.billed)
