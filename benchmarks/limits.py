"""How near one thread comes to the arithmetic and the memory traffic that one core can do."""

import timeit
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import CASES, Case
from benchmarks.contenders import OURS, qiskit_model
from benchmarks.report import figure, heading, line, milliseconds
from benchmarks.runs import Run
from benchmarks.scaling import warm_seconds
from qiskit_qnn.backends.native.cpu.kernel import CpuKernel
from qiskit_qnn.backends.native.cpu.tables import Tables
from qiskit_qnn.backends.native.frame import GATE, PHASE, TERM
from qiskit_qnn.circuits.lowering import lower

# Additions and multiplications per amplitude, forward and backward, counted from the sweeps.
_FLOPS = {GATE: (14, 40), PHASE: (6, 16), TERM: (4, 4)}
_SINCOS_FLOPS = 60
_AMPLITUDE_BYTES = 16


def main() -> None:
    flops_limit, bytes_limit = _machine()
    arithmetic = f"Of {flops_limit / 1e9:.0f} GFLOP/s"
    traffic = f"Of {bytes_limit / 1e9:.0f} GB/s"
    columns = "Qubits × rows", "ms", "GFLOP/s", arithmetic, "GB/s", traffic
    heading("One thread against one core's limits", *columns)
    cases = [CASES[name] for name in ("4x32", "8x32", "12x32", "16x32", "20x4", "zz")]
    with Run(OURS) as run:
        for case in [*cases, Case(22, 1, layers=6)]:
            seconds = warm_seconds(run, replace(case, threads=1))
            tables = CpuKernel.of(lower(*qiskit_model(case).values()).program).tables
            flops, moved = (case.rows * amount / seconds for amount in _work_per_row(tables))
            shares = f"{flops / flops_limit:.0%}", f"{moved / bytes_limit:.0%}"
            speeds = figure(flops / 1e9), f"{moved / 1e9:.1f}"
            line(case.label, milliseconds(seconds), speeds[0], shares[0], speeds[1], shares[1])


def _machine() -> tuple[float, float]:
    """What a BLAS matrix product reaches on one thread, and a large copy, read and write."""
    matrix, source = np.ones((1500, 1500)), np.ones(1 << 25)
    target = source.copy()
    with threadpool_limits(1):
        product = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))
    copy = min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=5))
    return 2 * len(matrix) ** 3 / product, 2 * source.nbytes / copy


def _work_per_row(tables: Tables) -> tuple[float, float]:
    """The sweeps' arithmetic in a step, and the bytes between blocks and the stored state.

    Spare lanes, the gates' own sines and running the last pass again are overhead, not counted.
    """
    flops = moved = 0.0
    for number, trip in enumerate(tables.passes):
        copies = int(trip["blocks"]) << int(trip["low_lane"] | trip["high_lane"]).bit_count()
        for k in range(trip["first"], trip["end"]):
            operation = tables.operations[k]
            amplitudes, run = operation["size"] // 2, operation["run"]
            forward, backward = _FLOPS[operation["kind"]]
            if operation["kind"] == GATE and not operation["is_undone"]:
                backward -= 2 * forward  # Only its overlaps are taken.
            if run > 1:
                forward += np.log2(amplitudes) + _SINCOS_FLOPS
                backward += 2 * np.log2(amplitudes) + _SINCOS_FLOPS
            flops += copies * amplitudes * (forward + backward * (k >= trip["first_undone"])) / run
        # Each way, one vector goes forward and two come back. The last pass reads twice instead.
        old, new = copies * trip["old_size"] // 2, copies * trip["size"] // 2
        is_last = number == len(tables.passes) - 1
        moved += _AMPLITUDE_BYTES * (4 * old if is_last else 3 * (old + new))
    return flops, moved
