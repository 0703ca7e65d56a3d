"""The table against the peers. Nothing is timed warm until the answers agree."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from benchmarks.cases import SHOTS, Case
from benchmarks.contenders import (
    ESTIMATOR,
    ESTIMATOR_SHOTS,
    JAX,
    LIGHTNING,
    MINDQUANTUM,
    MINDQUANTUM_FOLDER,
    OURS,
    PEERS,
)
from benchmarks.report import figure, heading, line, megabytes, milliseconds, verdict
from benchmarks.runs import Run
from qiskit_qnn.arrays import Floats

# JAX spends its first call compiling, so it gets more time at widths where it may be the fastest.
_JAX_ALLOWANCE, _JAX_QUBITS = 6, 16
_EXACT_TOLERANCE = 1e-9

Answer = tuple[Floats, Floats]


def compare(cases: Sequence[Case], peers: Sequence[str], limit: float) -> None:
    columns = "Qubits × rows", "Contender", "Warm, ms", "First call, s", "Peak MB", "× ours"
    heading("Against the peers", *columns, "Target")
    unfinished: list[tuple[str, Case]] = []
    for case in cases:
        with ExitStack() as stack:
            runs = {OURS: stack.enter_context(Run(OURS))}
            runs[OURS].start(case)
            exact = _exact_answer(case, runs[OURS])
            absent = {}
            for peer in [peer for peer in _peers_of(case) if peer in peers]:
                is_contending_jax = peer == JAX and case.qubits <= _JAX_QUBITS
                seconds = limit * (_JAX_ALLOWANCE if is_contending_jax else 1)
                if peer == MINDQUANTUM and not MINDQUANTUM_FOLDER.exists():
                    absent[peer] = "not installed"
                elif any(peer in PEERS[name] for name in case.too_slow):
                    absent[peer] = "not run: takes over 20 s"
                elif any(peer == name and _is_larger(case, other) for name, other in unfinished):
                    absent[peer] = "not run: a smaller case didn't finish"
                elif (run := stack.enter_context(Run(peer))).start(case, seconds):
                    runs[peer] = run
                else:
                    absent[peer] = f"not finished in {seconds:g} s"
                    unfinished.append((peer, case))
            for name, run in runs.items():
                check_agreement(name, case, (run.outputs, run.gradient), exact)
            _report(case, runs, absent)


def check_agreement(name: str, case: Case, answer: Answer, exact: Answer) -> None:
    """Exact answers must agree to rounding, and sampled ones within their shot noise."""
    errors = [np.abs(found - expected) for found, expected in zip(answer, exact, strict=True)]
    if case.backend == "exact":
        agrees = all(np.all(error <= _EXACT_TOLERANCE) for error in errors)
    else:
        # A shot's variance and a slope are both at most 1, which bounds the gradient's variance.
        targets = case.data()[2]
        cotangent = 2 * (exact[0] - targets) / targets.size
        variance = (np.sum(cotangent**2) / 2 + 4 / targets.size) / SHOTS
        agrees = errors[0].max() <= 5 / np.sqrt(SHOTS) and np.mean(errors[1] ** 2) <= 2 * variance
    if not agrees:
        worst = " and ".join(f"{error.max(initial=0):.2g}" for error in errors)
        raise SystemExit(f"{name} is off on {case.label}: outputs and gradient by up to {worst}.")


def _exact_answer(case: Case, ours: Run) -> Answer:
    if case.backend == "exact":
        return ours.outputs, ours.gradient
    with Run(OURS) as run:
        run.start(replace(case, backend="exact"))
        return run.outputs, run.gradient


def _peers_of(case: Case) -> list[str]:
    if case.backend == "exact":
        return [JAX, LIGHTNING, MINDQUANTUM, ESTIMATOR]
    return [ESTIMATOR_SHOTS, ESTIMATOR]


def _is_larger(case: Case, other: Case) -> bool:
    same_work = (case.circuit, case.predict) == (other.circuit, other.predict)
    return same_work and case.rows << case.qubits >= other.rows << other.qubits


def _report(case: Case, runs: dict[str, Run], absent: dict[str, str]) -> None:
    warm = {name: run.warm_seconds() for name, run in runs.items()}
    # Where we take shots, the target is against the peer that takes them too.
    rivals = _peers_of(case) if case.backend == "exact" else [ESTIMATOR_SHOTS]
    fastest = min((name for name in rivals if name in warm), key=warm.__getitem__, default=None)
    for name, run in runs.items():
        ratio = warm[name] / warm[OURS]
        shown, outcome = "" if name == OURS else figure(ratio), ""
        if name == fastest:
            shown = f"**{shown}**"
            if case.target:
                outcome = verdict(ratio, case.target)
        times = milliseconds(warm[name]), figure(run.first_seconds)
        line(case.label * (name == OURS), name, *times, megabytes(run.peak_bytes()), shown, outcome)
    for name, reason in absent.items():
        line("", name, "", reason, "", "", "")
