"""The part of ``benchmarks.soak`` that restarts seeded fits under a tight cap until they finish.

A trial draws how the service bills, and each start draws mishaps. A fit must end with the weights
of one that met no trouble, unless a coupler died and so its jobs ran on other qubits. A fit
with a budget may end early instead, and may never be billed more than that budget.
"""

from collections import Counter
from contextlib import chdir
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.files import runs_folder
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Ledger
from tests.support.fits import Child, Outcome, X, classifier, fit, y
from tests.support.ibm_cloud import INTERNAL_ERROR, PAID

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
    "three failed jobs",
    "invalid job",
)
ANSWERS = {"429": 429, "5xx": 502, "dropped connection": "drop", "stalled connection": "stall"}
PASSING = (*ANSWERS, "failed job", "expired group", "dying coupler")
PASSING_PER_START = 4
STOPS = ("SIGKILL", "KeyboardInterrupt", "JobError", "BudgetError")
#: A fit whose budget went on failed jobs before its first step can't go on.
SPENT = "OutOfBudgetError"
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


def working_folder(rng):
    """Draw where to start: here, or in a folder that has no backends.toml."""
    Path("elsewhere").mkdir(exist_ok=True)
    return str(rng.choice([".", "elsewhere"]))


class Trial:
    """Runs each of ``fits`` in a process of its own, all at once and on one cap."""

    def __init__(self, server, mode, fits, has_budget, rng):
        self.server, self.mode, self.fits, self.rng = server, mode, fits, rng
        self.budget = self._near_the_estimate(fits[:1]) if has_budget else None
        self.struck, self.conditions = Counter(), self._draw_conditions()
        #: The greatest share of the cap, and of a budget, that the service has billed.
        self.closest = Counter()

    def run(self):
        """Restart the fits until all have finished, check them, and return the trial's figures."""
        cap, left = self._near_the_estimate(self.fits), self.fits
        figures, steps = Counter(fits=len(self.fits), budgets=len(left) * bool(self.budget)), set()
        set_entry(self.mode, cap)
        resolve_backend("ibm")  # The cap is known from the entry's first use.
        while left:
            with chdir(folder := working_folder(self.rng)):
                outcomes = self._start(left)
            figures.update(starts=len(left), moves=len(left) * (folder != "."))
            assert figures["starts"] < MOST_STARTS, "The fits make no headway."
            for calm, outcome in zip(left, outcomes, strict=True):
                self._check(calm, outcome)
                steps.update(outcome.job_ids)
                figures["jobs"] += outcome.usage.jobs if outcome.usage else 0
            left = [c for c, end in zip(left, outcomes, strict=True) if end.error in STOPS]
            refusals = sum(outcome.error == "BudgetError" for outcome in outcomes)
            if refusals or not left:
                self.server.drain()
            self._check_limits(cap)
            if refusals:
                figures["refusals"] += refusals
                set_entry(self.mode, cap := 1.5 * cap)
        completed = self.server.completed
        assert len(completed) == len({job.content for job in completed}), "A job ran twice."
        assert len(completed) == figures["jobs"], "A job was paid for and not used."
        assert steps <= {job.id for job in completed}, "A step has no job."
        counted = sum(charge.held for charge in Ledger("ibm").charges().values())
        assert counted >= self.server.billed - 1e-3, "The ledger is short."
        return {**figures, "billed": self.server.billed, "counted": counted}

    def _near_the_estimate(self, fits):
        planned = sum((calm.planned for calm in fits), Usage())
        usual_gaps = 10 * planned.jobs * (self.mode == "session")
        return (planned.qpu_seconds + usual_gaps) * self.rng.uniform(0.9, 1.5)

    def _check_limits(self, cap):
        shares = Counter(cap=self.server.billed / cap)
        if self.budget:
            bills = map(self._billed_for, runs_folder().glob("fit-*"))
            shares["budget"] = max(bills, default=0) / self.budget
        assert max(shares.values()) <= 1, f"{shares} of {self.budget}. {self._account(cap)}"
        self.closest |= shares

    def _billed_for(self, run):
        """What the service has billed for the jobs and the sessions of the run in this folder."""
        tags = {record.tag for record in Journal(run).records()}
        jobs = [job for job in self.server.jobs.values() if tags & set(job.tags)]
        clocks = {s.id: s.elapsed for s in self.server.sessions.values() if s.mode == "dedicated"}
        alone = sum(job.billed for job in jobs if job.session not in clocks)
        return alone + sum(clocks.get(name, 0) for name in {job.session for job in jobs})

    def _account(self, cap):
        jobs = [(j.id, j.status, j.limit, j.billed) for j in self.server.jobs.values()]
        return (
            f"The service billed {self.server.billed} s under a cap of {cap}, with "
            f"{self.server.billing}.\n{jobs}\n{self.server.sessions}\n{Ledger('ibm').charges()}"
        )

    def _check(self, calm, outcome):
        if outcome.error:
            assert outcome.error in STOPS or (self.budget and outcome.error == SPENT), outcome.error
        if outcome.error or self.budget:
            return
        assert len(outcome.job_ids) == len(calm.outcome.job_ids), "A step was lost."
        assert outcome.usage.jobs == calm.planned.jobs, "The jobs run are not those planned."
        if not self.struck["dying coupler"]:
            assert np.array_equal(outcome.weights, calm.outcome.weights), "The weights differ."

    def _draw_conditions(self):
        server, billing, choose = self.server, self.server.billing, self.rng.choice
        changes = {
            "whole-second bills": (billing, "whole_seconds", True),
            "late bills": (billing, "pending_polls", choose([2, 5, 15])),
            "inflated bills": (billing, "factor", choose([1.3, 2.5])),
            "timings": (billing, "shows_timings", True),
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
        drawn += ["a budget"] * bool(self.budget)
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
            start = partial(Child, stall=stall, budget_seconds=self.budget)
            children = [start(die_at=die_at, **fits[0].keywords)]
            children += [start(**calm.keywords) for calm in fits[1:]]
            faults = {kind: self._inject(kind, children[0]) for kind in [*passing, fatal]}
        outcomes = [child.outcome() for child in children]
        with server.lock:
            server.faults.clear()
            server.quota_is_spent, server.failure = False, INTERNAL_ERROR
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
            "three failed jobs": lambda: server.endings.extend(["Failed"] * pace.JOB_TRIES),
            "invalid job": self._reject_the_next_job,
            "cancelled job": lambda: server.endings.append("Cancelled"),
            "expired group": server.expire_sessions,
            "no quota": lambda: setattr(server, "quota_is_spent", True),
            "dying coupler": self._kill_a_coupler_in_use,
        }
        return inject("submit", then=effects[kind])

    def _reject_the_next_job(self):
        self.server.endings.append("Failed")
        self.server.failure = {"reason": "Too many executions.", "reason_code": 1520}

    def _kill_a_coupler_in_use(self):
        job = list(self.server.jobs.values())[-1]
        circuit = job.program.circuits.to_python()[0]
        gate = next(step for step in circuit.data if len(step.qubits) == 2)
        pair = [circuit.find_bit(qubit).index for qubit in gate.qubits]
        self.server.devices[job.device].kill_coupler(*pair)
