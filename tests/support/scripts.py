"""Users' scripts, each run by an interpreter of its own, which can be killed and started again.

A script runs in the working folder with this process's environment, so it is behind the same guard
and reaches the same stand-in service.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from qiskit_qnn.notices import COMPILING
from tests.support.ibm_server import QUICK_PACE

#: With these, a fit is three jobs: two steps and the closing validation. A score is one more.
SMALL = {"n_qubits": 2, "n_layers": 1, "batch_size": 4, "max_steps": 2, "predict_shots": 64}
SMALL |= {"optimizer": "adam", "alpha": 1, "initial_slopes": 0.5}

_REPOSITORY = Path(__file__).parents[2]
_PATIENCE_SECONDS = 300
_PRELUDE = f"""
import itertools, json, logging, os, signal, sys

import numpy as np
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score

from qiskit_qnn import QNN, QNNClassifier
from qiskit_qnn.backends.ibm import pace

vars(pace).update({QUICK_PACE!r})
signal.signal(signal.SIGINT, signal.default_int_handler)
logging.getLogger("qiskit_qnn").addHandler(logging.FileHandler("notices.txt"))
X, y = (array[::5] for array in load_iris(return_X_y=True))
reports, writes = itertools.count(1), itertools.count(1)


def classifier(backend="ibm"):
    return QNNClassifier(backend=backend, **{SMALL!r})


def die_if_due(event, number):
    if os.environ.get("KILL_AT_" + event) == str(number):
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("TERM_AT_" + event) == str(number):
        signal.raise_signal(signal.SIGTERM)
    if os.environ.get("EXIT_AT_" + event) == str(number):
        sys.exit(1)
    if os.environ.get("RAISE_AT_" + event) == str(number):
        raise RuntimeError("A mistake in the script.")


def report(*values):
    with open("reports.txt", "a") as file:
        print(json.dumps([np.asarray(value).tolist() for value in values]), file=file)
    die_if_due("REPORT", next(reports))


sys.addaudithook(lambda event, _: event == "os.rename" and die_if_due("WRITE", next(writes)))
"""


class Ending(NamedTuple):
    #: The exit status, or minus the signal that ended the script.
    status: int
    #: The values of each call of ``report``.
    reports: list
    #: The lines that went to the ``qiskit_qnn`` logger in the script's own process.
    notices: list
    #: Standard output and standard error.
    printed: str


class Script:
    """Starts ``source``, which finds ``X``, ``y``, ``classifier()`` and ``report(*values)`` set up.

    ``kill_at_report=n`` sends SIGKILL just after the nth report, and ``raise_at_report=n`` raises
    an exception there, ``term_at_report=n`` SIGTERM and ``exit_at_report=n`` ``SystemExit``.
    ``kill_at_write=n`` sends SIGKILL just before the nth file is replaced.
    These go through the environment, so that the file and the command line stay the same.
    """

    def __init__(self, source, **deaths):
        Path("script.py").write_text(_PRELUDE + dedent(source))
        for name in ("reports.txt", "notices.txt"):
            Path(name).write_text("")
        paths = os.pathsep.join([os.environ["PYTHONPATH"], str(_REPOSITORY)])
        environment = {name.upper(): str(number) for name, number in deaths.items()}
        with Path("printed.txt").open("w") as printed:
            self._process = subprocess.Popen(
                [sys.executable, "script.py"],
                env={**os.environ, **environment, "PYTHONPATH": paths},
                stdout=printed,
                stderr=printed,
                # A process group of its own, which holds the script and its workers alone.
                start_new_session=True,
            )

    def send(self, signal_number):
        """Signal the script and its workers, as a terminal or a batch system does."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def wait(self):
        try:
            status = self._process.wait(_PATIENCE_SECONDS)
        finally:
            self.send(signal.SIGKILL)
        reports = [json.loads(line) for line in Path("reports.txt").read_text().splitlines()]
        notices = [n for n in Path("notices.txt").read_text().splitlines() if n != COMPILING]
        return Ending(status, reports, notices, Path("printed.txt").read_text())


def when_waiting_for_job(server, number, act):
    """Call ``act`` at the first question about a job after ``number`` more have been sent.

    That question gets no answer, so the job stays in the queue.
    """
    server.inject("submit", skip=number - 1, then=partial(server.inject, "job", "drop", then=act))
