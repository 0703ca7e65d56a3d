"""The part of ``benchmarks.soak`` that kills whole scripts, which fit, score and cross-validate.

A script has no seed, so nothing says what it should end with. But whatever it reported before it
died, it must report again, and its jobs must be exactly those that ``estimate`` planned.
"""

import signal
from collections import Counter
from contextlib import chdir

from sklearn.datasets import load_iris
from sklearn.model_selection import StratifiedKFold

from benchmarks.soak_fits import working_folder
from qiskit_qnn import QNNClassifier
from qiskit_qnn.runs.ledger import Ledger
from tests.support.scripts import SMALL, Script

FOLDS = 3
SOURCE = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
model = classifier().fit(X, y)
report(model.weights_)
report(model.score(X, y))
report(cross_val_score(classifier(), X, y, cv={folds}, n_jobs={n_jobs}, error_score="raise"))
report("The end.")
"""
ROUTES = ("submit", "submit", "job", "results", "metrics")
#: Each kind of death, and the exit status that it gives.
DEATHS = {
    "sys.exit(1)": 1,
    "SIGTERM with a handler": 143,
    "SIGKILL at a request": -signal.SIGKILL,
    "SIGKILL at a write": -signal.SIGKILL,
    "SIGKILL between two calls": -signal.SIGKILL,
    "Ctrl-C": -signal.SIGINT,
    "uncaught exception": 1,
}


def planned_jobs():
    """The jobs of the script's fit and score, and of those in each fold."""
    X, y = (array[::5] for array in load_iris(return_X_y=True))
    model, everything = QNNClassifier(backend="ibm", **SMALL), slice(None)
    splits = [(everything, everything), *StratifiedKFold(FOLDS).split(X, y)]
    return sum(
        model.estimate(X[train], y[train], predict_rows=len(y[test])).jobs for train, test in splits
    )


def attempt(server, source, death, rng):
    """Start the script once, with this death in store for it. It may end first."""
    if death == "SIGKILL at a write":
        return Script(source, kill_at_write=rng.integers(1, 60)).wait()
    if death == "SIGKILL between two calls":
        return Script(source, kill_at_report=rng.integers(1, 4)).wait()
    if death == "sys.exit(1)":
        return Script(source, exit_at_report=rng.integers(1, 4)).wait()
    if death == "SIGTERM with a handler":
        return Script(source, term_at_report=rng.integers(1, 4)).wait()
    if death == "uncaught exception":
        return Script(source, raise_at_report=rng.integers(1, 4)).wait()
    route, skip, after_acting = str(rng.choice(ROUTES)), int(rng.integers(8)), bool(rng.integers(2))
    with server.lock:
        script = Script(source)
        server.inject(
            route, "drop", 1, skip, after_acting, then=lambda: script.send(-DEATHS[death])
        )
    ending = script.wait()
    server.faults.clear()
    return ending


def soak_script(server, n_jobs, planned, kinds, rng):
    """Restart one script, with a death of the next of ``kinds`` in store, until it ends.

    Returns its deaths, and what the ledger counted.
    """
    source, deaths, reported = SOURCE.format(folds=FOLDS, n_jobs=n_jobs), Counter(), []
    while True:
        death, server.queue_polls = next(kinds), int(rng.integers(3))
        with chdir(working_folder(rng)):
            ending = attempt(server, source, death, rng)
        shared = min(len(reported), len(ending.reports))
        assert ending.reports[:shared] == reported[:shared], "A result changed at a restart."
        assert len(server.completed) <= planned, "The script paid for something again."
        reported = max(reported, ending.reports, key=len)
        # A script that has run its last line has ended, even if it is killed while Python exits.
        if ["The end."] in ending.reports:
            break
        assert ending.status == DEATHS[death], f"After {death}:\n{ending.printed}"
        deaths[death] += 1
    server.drain()
    contents = {job.content for job in server.completed}
    assert len(server.completed) == len(contents), "A job ran twice."
    assert len(contents) == planned, "The jobs run are not those planned."
    counted = Ledger("ibm").spent()
    assert counted >= server.billed - 1e-6, "The ledger is short."
    return deaths, counted
