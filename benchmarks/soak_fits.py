"""The part of ``benchmarks.soak`` that restarts seeded fits under a tight cap until they finish.

A trial draws how the service bills, and each start draws mishaps. A fit must end with the weights
of one that met no trouble, unless a coupler died and so its jobs ran on other qubits.
"""

from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.runs.ledger import Ledger
from tests.support.fits import Child, Outcome, X, classifier, fit, y
from tests.support.ibm_cloud import PAID

OPTIMIZERS = {"adam": {"max_steps": 6}, "gauss_newton": {"max_steps": 4, "batch_size": 8}}
CROWD = 3
#: The mode, the optimizer and the processes of each trial. An open session refuses other work.
TRIALS = [
    (mode, optimizer, processes)
    for (mode, processes), optimizer in product(
        [
            ("job", 1),
            ("session", 1),
            ("batch", CROWD),
            ("batch", 1),
            ("session", 1),
            ("job", CROWD),
        ],
        OPTIMIZERS,
    )
]
ROUTES = ("submit", "submit", "submit", "job", "results", "list_jobs", "usage", "metrics")
#: A start draws one mishap that ends it, and some that it should ride out.
FATAL = (
    *["SIGKILL at a request", "SIGKILL at a write"] * 3,
    "Ctrl-C",
    "outage",
    "no quota",
    "cancelled job",
)
ANSWERS = {"429": 429, "5xx": 502, "dropped connection": "drop", "stalled connection": "stall"}
PASSING = (*ANSWERS, "failed job", "expired group", "dying coupler")
PASSING_PER_START = 4
STOPS = ("SIGKILL", "KeyboardInterrupt", "JobError", "BudgetError")
MOST_STARTS = 100


class CalmFit(NamedTuple):
    keywords: dict
    planned: Usage
    outcome: Outcome


def calm_fit(optimizer, seed):
    # Two layers, since a single layer's couplers have no effect and are left out.
    keywords = {"optimizer": optimizer, "random_state": seed, "shots": 8, "n_layers": 2}
    keywords |= OPTIMIZERS[optimizer]
    return CalmFit(keywords, classifier(**keywords).estimate(X, y), fit(**keywords))


def set_entry(mode, cap):
    entry = f'kind = "ibm"\nmax_qpu_seconds = {cap}\nmode = "{mode}"\ninstance = "{PAID}"'
    Path("backends.toml").write_text(f"[backends.ibm]\n{entry}")


class Trial:
    """Runs each of ``fits`` in a process of its own, all at once and on one cap."""

    def __init__(self, server, mode, fits, rng):
        self.server, self.mode, self.fits, self.rng = server, mode, fits, rng
        self.struck, self.conditions = Counter(), self._draw_conditions()
        #: The greatest share of the cap that the service has billed.
        self.closest = 0.0

    def run(self):
        """Restart the fits until all have finished, check them, and return the trial's figures."""
        planned = sum((calm.planned for calm in self.fits), Usage())
        usual_gaps = 10 * planned.jobs * (self.mode == "session")
        cap = (planned.qpu_seconds + usual_gaps) * self.rng.uniform(0.9, 1.5)
        left, figures = self.fits, Counter(fits=len(self.fits), jobs=planned.jobs)
        while left:
            set_entry(self.mode, cap)
            outcomes = self._start(left)
            figures["starts"] += len(left)
            assert figures["starts"] < MOST_STARTS, "The fits make no headway."
            for calm, outcome in zip(left, outcomes, strict=True):
                self._check(calm, outcome)
            left = [calm for calm, outcome in zip(left, outcomes, strict=True) if outcome.error]
            refusals = sum(outcome.error == "BudgetError" for outcome in outcomes)
            if refusals or not left:
                self.server.drain()
            assert self.server.billed <= cap, self._account(cap)
            self.closest = max(self.closest, self.server.billed / cap)
            figures["refusals"] += refusals
            cap *= 1.5 if refusals else 1
        contents = {job.content for job in self.server.completed}
        assert len(self.server.completed) == len(contents), "A job ran twice."
        assert len(contents) == planned.jobs, "The jobs run are not those planned."
        counted = sum(charge.held for charge in Ledger("ibm").charges().values())
        assert counted >= self.server.billed - 1e-3, "The ledger is short."
        return {**figures, "billed": self.server.billed, "counted": counted}

    def _account(self, cap):
        jobs = [(j.id, j.status, j.limit, j.billed) for j in self.server.jobs.values()]
        return (
            f"The service billed {self.server.billed} s under a cap of {cap}, with "
            f"{self.server.billing}.\n{jobs}\n{self.server.sessions}\n{Ledger('ibm').charges()}"
        )

    def _check(self, calm, outcome):
        if outcome.error:
            assert outcome.error in STOPS, outcome.error
            return
        assert len(outcome.job_ids) == len(calm.outcome.job_ids), "A step was lost."
        if not self.struck["dying coupler"]:
            assert np.array_equal(outcome.weights, calm.outcome.weights), "The weights differ."

    def _draw_conditions(self):
        server, billing, choose = self.server, self.server.billing, self.rng.choice
        changes = {
            "whole-second bills": (billing, "whole_seconds", True),
            "late bills": (billing, "pending_polls", choose([2, 5, 15])),
            "inflated bills": (billing, "factor", choose([1.3, 2.5])),
            "resource-unit bills": (billing, "form", choose(["units", "bare units"])),
        }
        if self.mode == "session":
            changes["slow session"] = (server, "session_gap", choose([10.0, 25.0]))
        drawn = [name for name in changes if self.rng.random() < 0.5]
        for name in drawn:
            owner, attribute, value = changes[name]
            setattr(owner, attribute, np.asarray(value).item())
        server.expired_status = str(choose(["Failed", "Cancelled"]))
        drawn += ["a coupler may die"] * (self.rng.random() < 0.4)
        return drawn + ["several processes"] * (len(self.fits) > 1)

    def _start(self, fits):
        """Run the fits once, with mishaps in store. Signals go to the first of them."""
        server, rng = self.server, self.rng
        # Another process's request could set off Ctrl-C before its victim is ready to catch it.
        fatal = str(rng.choice([kind for kind in FATAL if kind != "Ctrl-C" or len(fits) == 1]))
        possible = [kind for kind in PASSING if self._can_happen(kind)]
        passing = rng.choice(possible, PASSING_PER_START, replace=False).tolist()
        die_at = ("*", int(rng.integers(1, 30))) if fatal == "SIGKILL at a write" else None
        stall = 2.0 if "stalled connection" in passing else pace.STALL
        with server.lock:
            server.queue_polls = int(rng.integers(3))
            children = [Child(die_at=die_at, stall=stall, **fits[0].keywords)]
            children += [Child(stall=stall, **calm.keywords) for calm in fits[1:]]
            faults = {kind: self._inject(kind, children[0]) for kind in [*passing, fatal]}
        outcomes = [child.outcome() for child in children]
        with server.lock:
            server.faults.clear()
            server.quota_is_spent = False
        for kind, fault in faults.items():
            was_killed = outcomes[0].error == "SIGKILL"
            self.struck[kind] += was_killed if "SIGKILL" in kind else fault.skip < 0
        return outcomes

    def _can_happen(self, kind):
        if kind == "dying coupler":
            return "a coupler may die" in self.conditions and not self.struck[kind]
        if kind == "stalled connection":
            return self.rng.random() < 0.2  # Each takes seconds.
        return kind != "expired group" or self.mode != "job"

    def _inject(self, kind, victim):
        server, rng = self.server, self.rng
        route, skip = str(rng.choice(ROUTES)), int(rng.integers(3))
        inject = partial(server.inject, skip=skip, after_acting=bool(rng.integers(2)))
        if kind in ANSWERS:
            return inject(route, ANSWERS[kind])
        if kind == "outage":
            return inject(str(rng.choice(["submit", "job", "results"])), 503, times=100)
        if kind == "SIGKILL at a write":
            return None
        if kind in ("SIGKILL at a request", "Ctrl-C"):
            return inject(route, "drop", then=victim.interrupt if kind == "Ctrl-C" else victim.kill)
        effects = {
            "failed job": lambda: server.endings.append("Failed"),
            "cancelled job": lambda: server.endings.append("Cancelled"),
            "expired group": server.expire_sessions,
            "no quota": lambda: setattr(server, "quota_is_spent", True),
            "dying coupler": self._kill_a_coupler_in_use,
        }
        return inject("submit", then=effects[kind])

    def _kill_a_coupler_in_use(self):
        job = list(self.server.jobs.values())[-1]
        circuit = job.program.circuits.to_python()[0]
        gate = next(step for step in circuit.data if len(step.qubits) == 2)
        pair = [circuit.find_bit(qubit).index for qubit in gate.qubits]
        self.server.devices[job.device].kill_coupler(*pair)
