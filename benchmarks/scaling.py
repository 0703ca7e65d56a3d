"""Our own side: compile time, threads, linearity and memory."""

import os
import tempfile
from dataclasses import replace
from unittest import mock

from benchmarks.cases import CASES, FIT_STEPS, Case
from benchmarks.contenders import OUR_FIT, OURS
from benchmarks.report import figure, heading, line, megabytes, milliseconds
from benchmarks.runs import Run


def compile_time() -> None:
    heading("First call", "Process", "Qubits × rows", "First call, s")
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        for when, contender, name in [
            ("The first on a machine", OURS, "8x32"),
            ("The next", OURS, "zz"),
            ("The first with a whole `fit`", OUR_FIT, "4x32"),
            ("The next with a whole `fit`", OUR_FIT, "8x32"),
        ]:
            with Run(contender) as run:
                run.start(CASES[name])
                line(when, CASES[name].label, figure(run.first_seconds))


def threads() -> None:
    heading("Threads", "Qubits × rows", "One, ms", "Two, ms", "Gain")
    cases = [CASES[name] for name in ("12x32", "16x32", "20x4", "20x1")] + [Case(20, 1, layers=8)]
    with Run(OURS) as run:
        for case in cases:
            one, two = (warm_seconds(run, replace(case, threads=count)) for count in (1, 2))
            line(case.label, milliseconds(one), milliseconds(two), f"{one / two:.2f}")
    with Run(OUR_FIT) as run:
        case = CASES["8x32"]
        one, two = (warm_seconds(run, replace(case, threads=n)) / FIT_STEPS for n in (1, 2))
        label = f"{case.label}, a step of `fit`"
        line(label, milliseconds(one), milliseconds(two), f"{one / two:.2f}")


def linearity() -> None:
    heading("Ten times the work", "From", "To", "ms", "ms", "Ratio")
    pairs = [
        (Case(12, 32), Case(12, 320)),
        (Case(4, 100_000, predict=True), Case(4, 1_000_000, predict=True)),
        (Case(10, 32, layers=30), Case(10, 32, layers=300)),
    ]
    with Run(OURS) as run:
        for small, large in pairs:
            times = warm_seconds(run, small), warm_seconds(run, large)
            line(small.label, large.label, *map(milliseconds, times), f"{times[1] / times[0]:.1f}")


def memory() -> None:
    """Features, targets, outputs and cotangents count as data."""
    heading("Peak memory of the whole process", "Qubits × rows", "MB", "Of which data", "The rest")
    smaller = [
        Case(8, 20_000),
        Case(4, 2_000, backend="sampled"),
        Case(4, 2_000, backend="aer", predict=True),
        Case(4, 2_000, layers=1, backend="fake_fez", predict=True),
    ]
    cases = [replace(case, rows=case.rows * factor) for case in smaller for factor in (1, 10)]
    cases += [
        Case(4, 200, layers=1, backend="fake_fez", shots=shots, predict=True)
        for shots in (2**17, 10 * 2**17)
    ]
    for case in [*cases, Case(24, 1), Case(24, 1, layers=6)]:
        with Run(OURS) as run:
            run.start(case)
            peak, data = run.peak_bytes(), 8 * case.rows * (case.qubits + 3 * case.n_outputs)
            line(case.label, megabytes(peak), megabytes(data), megabytes(peak - data))


def warm_seconds(run: Run, case: Case) -> float:
    run.start(case)
    return run.warm_seconds()
