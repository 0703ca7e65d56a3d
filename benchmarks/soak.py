"""Kills and faults at random through paid work: no step may be lost, and no job may run twice.

    python -m benchmarks.soak [--seed 0] [--mishaps 300] [--deaths 8]

IBM's real client talks to the tests' stand-in service on 127.0.0.1, behind their guard. Fits, alone
or three on one cap, are restarted in any folder until they finish, and the service may never bill
more than the cap or a fit's budget. Then unseeded scripts that fit, score and call
``cross_val_score`` are killed likewise, or exit with an error.
"""

import argparse
import logging
import os
import tempfile
from collections import Counter
from contextlib import chdir, contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np

from tests.support.isolation import isolate

#: Each script's mode and ``n_jobs``. An open session refuses other work, so it has no workers.
SCRIPTS = (("job", None), ("job", 2), ("batch", None), ("session", None))


@contextmanager
def fresh_service(mode):
    """A new server, state folder and working folder."""
    from benchmarks.soak_fits import set_entry
    from tests.support.ibm_server import IbmServer

    with IbmServer() as server, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(server.environment, QISKIT_QNN_HOME=folder)
        set_entry(mode, cap=300)
        yield server


def soak_fits(mishaps, rng):
    """Soak one trial after another until that many mishaps have struck, and print the totals."""
    from benchmarks.soak_fits import CROWD, OPTIMIZERS, TRIALS, Trial, calm_fit

    calm = {}
    for optimizer in OPTIMIZERS:
        with fresh_service("job"):
            calm[optimizer] = [calm_fit(optimizer, seed) for seed in range(CROWD)]
    totals, struck, conditions, closest = Counter(), Counter(), Counter(), Counter()
    # Two trials in five have budgets, so that in time each kind of trial has had both.
    budgets = cycle([False, True, False, False, True])
    for mode, optimizer, processes in cycle(TRIALS):
        with fresh_service(mode) as server:
            trial = Trial(server, mode, calm[optimizer][:processes], next(budgets), rng)
            totals.update(trial.run())
        struck += trial.struck
        conditions.update([optimizer, f"{mode} mode", *trial.conditions])
        closest |= trial.closest
        if struck.total() >= mishaps:
            break
    print("Trials with:", ", ".join(f"{name} {count}" for name, count in conditions.items()))
    print_totals(struck, "fits", totals, "no step was lost")
    print(
        f"The cap stopped a fit {totals['refusals']} times and was then raised. "
        f"{totals['budgets']} fits had budgets, and {totals['moves']} starts were in another "
        f"folder.\nThe service's bills reached at most {closest['cap']:.1%} of a cap and "
        f"{closest['budget']:.1%} of a budget.",
        flush=True,
    )


def soak_scripts(deaths, rng):
    """Soak one script after another until they have died that often, and print the totals."""
    from benchmarks.soak_scripts import DEATHS, planned_jobs, soak_script

    with fresh_service("job"):
        planned = planned_jobs()
    totals, struck, kinds = Counter(), Counter(), cycle(DEATHS)
    for mode, n_jobs in cycle(SCRIPTS):
        with fresh_service(mode) as server:
            own, counted = soak_script(server, n_jobs, planned, kinds, rng)
        struck += own
        totals.update(
            scripts=1, starts=own.total() + 1, jobs=planned, billed=server.billed, counted=counted
        )
        if struck.total() >= deaths:
            break
    print_totals(struck, "scripts", totals, "no result changed")


def print_totals(struck, what, totals, verdict):
    for kind, times in struck.most_common():
        print(f"{times:4d}  {kind}")
    print(
        f"{struck.total()} mishaps in {totals[what]} {what}, started {totals['starts']} times. "
        f"{totals['jobs']} jobs were used and each ran once; {verdict}.\n"
        f"The service billed {totals['billed']:.1f} s, "
        f"and the ledgers counted {totals['counted']:.1f} s.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mishaps", type=int, default=300, help="how many must strike the fits")
    parser.add_argument("--deaths", type=int, default=8, help="how often the scripts must die")
    options = parser.parse_args()
    isolate()
    logging.getLogger("qiskit_qnn").addHandler(logging.NullHandler())
    # The fits' processes start in other folders, and must import this copy of the code.
    os.environ["PYTHONPATH"] += os.pathsep + str(Path(__file__).resolve().parents[1])
    if options.mishaps:
        soak_fits(options.mishaps, np.random.default_rng(options.seed))
    if options.deaths:
        soak_scripts(options.deaths, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
