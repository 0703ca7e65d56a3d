"""Real fits on ``backend="ibm"`` in processes of their own, which can be killed."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_iris
from tqdm import tqdm

from qiskit_qnn import QNNClassifier
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import JobError, QNNError
from tests.support.commits import before_each_commit
from tests.support.ibm_server import QUICK_PACE

X, y = (array[::3] for array in load_iris(return_X_y=True))

# Children are forked from a process that has imported everything and has started no thread.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["qiskit_qnn.estimators", "qiskit_qnn.backends.ibm", "sklearn.datasets"]
)


class Outcome(NamedTuple):
    """Either the name of an error, or what a finished fit holds."""

    error: str | None = None
    weights: np.ndarray | None = None
    job_ids: tuple = ()
    usage: object = None


def classifier(**keywords):
    """Four jobs: three steps, and the closing validation."""
    small = {"n_qubits": 2, "n_layers": 1, "batch_size": 4, "max_steps": 3, "random_state": 0}
    return QNNClassifier(backend="ibm", validation_fraction=0.2, **small | keywords)


def fit(**keywords):
    model = classifier(**keywords).fit(X, y)
    job_ids = tuple(step["job_id"] for step in model.history_)
    return Outcome(None, model.weights_, job_ids, model.usage_)


def fit_and_predict(**keywords):
    return classifier(**keywords).fit(X, y).predict_proba(X[:5])


class Child:
    """Runs ``work(**keywords)`` with this process's environment and working folder.

    ``die_at`` is (pattern, n): SIGKILL comes just before the nth write to a matching file lands.
    """

    def __init__(self, work=fit, die_at=None, stall=pace.STALL, **keywords):
        self._pipe, end = _CONTEXT.Pipe(duplex=False)
        arguments = (end, dict(os.environ), die_at, stall, work, keywords)
        self._process = _CONTEXT.Process(target=_main, args=arguments, daemon=True)
        self._process.start()
        end.close()

    def kill(self):
        self._send(signal.SIGKILL)

    def interrupt(self):
        self._send(signal.SIGINT)

    def _send(self, signal_number):
        # Once the child has ended, its id may be another process's.
        if not wait([self._process.sentinel], 0):
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal_number)

    def outcome(self):
        """What ``work`` returned, or an ``Outcome`` with the error, which may be "SIGKILL"."""
        try:
            assert self._pipe.poll(120), "The child hangs."
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            assert self._process.exitcode == -signal.SIGKILL, "The child crashed."
            return Outcome("SIGKILL")
        finally:
            self.kill()
            self._process.join()


def _main(pipe, environment, die_at, stall, work, keywords):
    os.environ.clear()
    os.environ.update(environment)
    vars(pace).update(QUICK_PACE, STALL=stall)
    logging.getLogger("qiskit_qnn").addHandler(logging.NullHandler())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # tqdm's own lock is a semaphore, which SIGKILL would leave behind.
    tqdm.set_lock(threading.RLock())
    writes = count(1)

    def before_write(path):
        if Path(path).match(die_at[0]) and next(writes) == die_at[1]:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if event == "os.rename":
            before_write(arguments[1])

    if die_at:
        sys.addaudithook(audit)
        before_each_commit(before_write).start()
    try:
        pipe.send(work(**keywords))
    except (QNNError, KeyboardInterrupt) as error:
        pipe.send(Outcome("JobError" if isinstance(error, JobError) else type(error).__name__))
