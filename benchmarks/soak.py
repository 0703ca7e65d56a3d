"""Kills and faults at random through paid work: no step may be lost, and no job may run twice.

    python -m benchmarks.soak [--seed 0] [--mishaps 60] [--deaths 20]

IBM's real client talks to the tests' stand-in service on 127.0.0.1, behind their guard. Each fit
is restarted until it finishes, and must end with the weights of a fit that met no trouble. Then
unseeded scripts that fit, score and call ``cross_val_score`` are killed and restarted likewise.
"""

import argparse
import os
import tempfile
from collections import Counter
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np

from tests.support.isolation import isolate

STEPS = 8
MODES = ("job", "batch", "session")
#: Each script's mode and ``n_jobs``. An open session refuses other work, so it has no workers.
SCRIPTS = (("job", None), ("job", 2), ("batch", None), ("session", None))
ROUTES = ("submit", "submit", "submit", "job", "results", "list_jobs", "usage", "metrics")
KINDS = (
    *["SIGKILL at a request", "SIGKILL at a write"] * 3,
    *["5xx", "429", "dropped connection", "stalled connection", "failed job", "expired group"],
    *["cancelled job", "outage", "no quota", "Ctrl-C"],
)
ANSWERS = {"429": 429, "5xx": 502, "dropped connection": "drop", "stalled connection": "stall"}


@contextmanager
def fresh_service(mode):
    """A new server, state folder and working folder."""
    from tests.support.ibm_cloud import PAID
    from tests.support.ibm_server import IbmServer

    with IbmServer() as server, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(server.environment, QISKIT_QNN_HOME=folder)
        entry = f'kind = "ibm"\nmax_qpu_seconds = 300\nmode = "{mode}"\ninstance = "{PAID}"'
        Path("backends.toml").write_text(f"[backends.ibm]\n{entry}")
        yield server


def attempt(server, kind, rng):
    """Run the fit once, with a mishap of this kind. Returns its outcome, and whether it struck."""
    from tests.support.fits import Child

    if kind == "SIGKILL at a write":
        outcome = Child(die_at=("*", int(rng.integers(1, 16))), max_steps=STEPS).outcome()
        return outcome, outcome.error == "SIGKILL"
    route, skip = str(rng.choice(ROUTES)), int(rng.integers(2))
    after_acting = bool(rng.integers(2))
    effects = {
        "SIGKILL at a request": lambda: child.kill(),
        "Ctrl-C": lambda: child.interrupt(),
        "failed job": lambda: server.endings.append("Failed"),
        "cancelled job": lambda: server.endings.append("Cancelled"),
        "expired group": server.expire_sessions,
        "no quota": lambda: setattr(server, "quota_is_spent", True),
    }
    with server.lock:
        child = Child(stall=2.0, max_steps=STEPS)
        if kind in ANSWERS:
            fault = server.inject(route, ANSWERS[kind], skip=skip, after_acting=after_acting)
        elif kind == "outage":
            fault = server.inject(str(rng.choice(["submit", "job", "results"])), 503, 100, skip)
        elif kind in ("SIGKILL at a request", "Ctrl-C"):
            fault = server.inject(route, "drop", 1, skip, after_acting, then=effects[kind])
        else:
            fault = server.inject("submit", skip=skip, then=effects[kind])
    outcome = child.outcome()
    server.faults.clear()
    server.quota_is_spent = False
    return outcome, fault.skip < 0


def soak_one(mode, calm, planned, rng):
    """Returns the mishaps that struck one fit, and how often it was started."""
    from qiskit_qnn.runs.ledger import Ledger

    struck, starts = Counter(), 0
    with fresh_service(mode) as server:
        while True:
            kinds = [kind for kind in KINDS if mode != "job" or kind != "expired group"]
            kind, server.queue_polls = str(rng.choice(kinds)), int(rng.integers(3))
            outcome, did_strike = attempt(server, kind, rng)
            struck[kind] += did_strike
            starts += 1
            if outcome.error is None:
                break
            assert outcome.error in ("SIGKILL", "JobError", "KeyboardInterrupt"), outcome.error
        server.drain()
        contents = {job.content for job in server.completed}
        assert len(server.completed) == len(contents), "A job ran twice."
        assert len(contents) == planned.jobs, "The jobs run are not those planned."
        assert len(outcome.job_ids) == STEPS, "A step was lost."
        assert np.array_equal(outcome.weights, calm.weights), "The weights differ."
        counted = Ledger("ibm").spent()
        assert counted >= server.billed - 1e-6, "The ledger is short."
        return struck, starts, server.billed, counted


def soak_fits(mishaps, rng):
    """Soak one fit after another until that many mishaps have struck, and print the totals."""
    from tests.support.fits import X, classifier, fit, y

    with fresh_service("job"):
        planned, calm = classifier(max_steps=STEPS).estimate(X, y), fit(max_steps=STEPS)
    struck, rows = Counter(), []
    while struck.total() < mishaps:
        own, *row = soak_one(MODES[len(rows) % len(MODES)], calm, planned, rng)
        struck += own
        rows.append(row)
    print_totals(struck, "fits", rows, planned.jobs, "no step was lost")


def soak_scripts(deaths, rng):
    """Soak one script after another until they have died that often, and print the totals."""
    from benchmarks.soak_scripts import planned_jobs, soak_script

    with fresh_service("job"):
        planned = planned_jobs()
    struck, rows = Counter(), []
    while struck.total() < deaths:
        mode, n_jobs = SCRIPTS[len(rows) % len(SCRIPTS)]
        with fresh_service(mode) as server:
            own, counted = soak_script(server, n_jobs, planned, rng)
        struck += own
        rows.append((own.total() + 1, server.billed, counted))
    print_totals(struck, "scripts", rows, planned, "no result changed")


def print_totals(struck, what, rows, jobs_each, verdict):
    """``rows`` holds each fit's or script's starts, billed seconds and seconds in its ledger."""
    starts, billed, counted = np.sum(rows, axis=0)
    for kind, times in struck.most_common():
        print(f"{times:4d}  {kind}")
    print(
        f"{struck.total()} mishaps in {len(rows)} {what}, started {starts:.0f} times. "
        f"{len(rows) * jobs_each} jobs were planned and each ran once; {verdict}.\n"
        f"The service billed {billed:.1f} s, and the ledgers counted {counted:.1f} s.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mishaps", type=int, default=60, help="how many must strike the fits")
    parser.add_argument("--deaths", type=int, default=20, help="how often the scripts must die")
    options = parser.parse_args()
    isolate()
    if options.mishaps:
        soak_fits(options.mishaps, np.random.default_rng(options.seed))
    if options.deaths:
        soak_scripts(options.deaths, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
