"""``gpu`` beside its peers on the same card, and beside ``exact``. gpu.md gives the method.

python -m benchmarks.gpu [--cases QUBITSxROWS...] [--limit SECONDS] [--device cpu]
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from benchmarks import gpu_contenders as contenders
from benchmarks.cases import Case
from benchmarks.report import figure, heading, line, milliseconds, verdict
from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.cuda.card import current_card
from qiskit_qnn.backends.native.cuda.kernel import CudaKernel
from qiskit_qnn.backends.native.frame import GATE, PHASE
from qiskit_qnn.backends.native.schedule import make_schedule

CASES = "4x64", "8x64", "8x4096", "12x1024", "14x512", "16x256", "20x16", "24x2", "30x1"
PEERS = {
    "PennyLane with JAX": contenders.pennylane_jax,
    "TensorCircuit-NG": contenders.tensorcircuit,
    "PennyLane with PyTorch": contenders.pennylane_torch,
    "FlagQuantum": contenders.flagquantum,
}
#: The peers and the CPU aren't started on more qubits, nor fits and layers on more than the second.
MOST_FOR_OTHERS, MOST_FOR_TRAINING = 24, 20
#: The multiply-adds that apply an operation to one amplitude, and undo it with its overlaps.
MULTIPLY_ADDS = {GATE: 8 + 22, PHASE: 4 + 10}
# The card's rate is measured on rows with so many amplitudes in all, where launches are no burden.
_AMPLITUDES = 1 << 27
_SECONDS, _REPEATS = 0.5, 1 << 14


class Timing(NamedTuple):
    answer: Floats
    seconds: float


class Bench(NamedTuple):
    """Times each contender in a process of its own, which has the card's memory to itself."""

    device: str
    limit: float

    def time(self, build: Callable[..., Any], case: Case, device: str = "") -> Timing | str:
        """Give a contender's answer and its median warm time, or say why there are none."""
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            try:
                return pool.apply_async(_time, (build, case, device or self.device)).get(self.limit)
            except multiprocessing.TimeoutError:
                return f"not finished in {self.limit:g} s"

    def ours(self, build: Callable[..., Any], case: Case, device: str = "") -> Timing:
        timing = self._replace(limit=10 * self.limit).time(build, case, device)
        if isinstance(timing, str):
            raise SystemExit(f"{build.__name__} failed on {case.label}: {timing}")
        return timing


def _time(build: Callable[..., Any], case: Case, device: str) -> Timing | str:
    try:
        step = build(case, device)
        answer, ticks = step(), [time.perf_counter()]
        while len(ticks) < 3 or ticks[-1] < ticks[0] + _SECONDS:
            again = step()
            ticks.append(time.perf_counter())
    except Exception as error:  # A peer may be missing, or run out of memory.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if build not in PEERS.values() and not np.array_equal(answer, again):
        return "its answer doesn't repeat"
    return Timing(answer, median(np.diff(ticks)))


def require_agreement(name: str, case: Case, found: Floats, expected: Floats, rtol: float) -> None:
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error <= rtol:
        raise SystemExit(f"{name} is off on {case.label}, by {error:.2g} of the largest entry.")


def against_the_peers(bench: Bench, cases: Sequence[Case]) -> None:
    heading("A gradient", "Qubits × rows", "Contender", "Warm, ms", "× ours", "Target")
    for case in cases:
        own, single = (bench.ours(b, case) for b in (contenders.ours, contenders.ours_in_single))
        require_agreement("Single precision", case, single.answer, own.answer, 1e-3)
        others: dict[str, Timing | str] = {}
        if case.qubits <= MOST_FOR_OTHERS:
            others["`exact`, on the CPU"] = bench.ours(contenders.ours, case, "cpu")
            others |= {name: bench.time(build, case) for name, build in PEERS.items()}
        timed = {name: each for name, each in others.items() if isinstance(each, Timing)}
        for name, timing in timed.items():
            require_agreement(name, case, timing.answer, own.answer, 1e-9)
        fastest = min(timed.keys() & PEERS, key=lambda name: timed[name].seconds, default=None)
        target = 10 if case.qubits >= 12 else 2 if (case.qubits, case.rows) == (8, 4096) else None

        line(case.label, "`gpu`", milliseconds(own.seconds), "", "")
        for name, timing in {"`gpu`, in single precision": single, **others}.items():
            if isinstance(timing, str):
                line("", name, timing, "", "")
            else:
                ratio = timing.seconds / own.seconds
                outcome = verdict(ratio, target) if target and name == fastest else ""
                line("", name, milliseconds(timing.seconds), figure(ratio), outcome)


def against_the_card(bench: Bench, widths: Sequence[int]) -> None:
    rate = measured_rate()
    title = f"The share of the card's {figure(2e-12 * rate)} TFLOPS in double precision"
    heading(title, "Qubits × rows", "Warm, ms", "Per cent", "Target")
    for qubits, layers in product(widths, (3, 10)):
        case = Case(qubits, max(1, _AMPLITUDES >> qubits), layers=layers)
        seconds = bench.ours(contenders.ours, case).seconds
        share = 100 * case.rows * multiply_adds(case) / seconds / rate
        line(case.label, milliseconds(seconds), figure(share), verdict(share, 100 / 3))


def multiply_adds(case: Case) -> int:
    """Count those of one row's gates. Terms, and work that is done twice, don't count."""
    program = contenders.network(case, "cuda")._lowered.program
    bits = total = 0
    for members in make_schedule(program, CudaKernel.block_bits(case.qubits)).passes:
        for operation in members:
            bits = max(bits, operation.pauli.flips.bit_length())
            total += MULTIPLY_ADDS.get(operation.kind, 0) << bits
    return total


def _multiply_and_add(numbers: Any) -> None:
    thread = cuda.grid(1)
    a = numbers[thread]
    b, c, d, factor = a + 1, a + 2, a + 3, a + 0.5
    for _ in range(_REPEATS):
        a, b, c, d = a * factor + 1, b * factor + 1, c * factor + 1, d * factor + 1
    numbers[thread] = a + b + c + d


def measured_rate() -> float:
    """Measure the multiply-adds a second of a kernel that does nothing else."""
    card, count, best = current_card(), 1 << 22, np.inf
    for _ in range(5):
        numbers = card.xp.zeros(count)
        card.download(numbers[:1])
        start = time.perf_counter()
        card.launch(_multiply_and_add, count, numbers)
        last = card.download(numbers[-1:])
        best = min(best, time.perf_counter() - start)
    assert last[0] == 8  # Each of the four has reached 2.
    return 4 * _REPEATS * count / best


def against_the_cpu(bench: Bench, cases: Sequence[Case]) -> None:
    kinds = {
        "A layer's forward and backward pass": (contenders.our_layer, 1e-9),
        # Adam divides by a gradient's size, which magnifies the rounding of those near 0.
        f"A whole `fit` of {contenders.FIT_STEPS} steps": (contenders.our_fit, 1e-5),
    }
    for title, (build, rtol) in kinds.items():
        heading(title, "Qubits × rows", "GPU, ms", "CPU, ms", "× the GPU")
        wins_from = None
        for case in sorted(cases, key=lambda case: case.rows << case.qubits):
            gpu, cpu = bench.ours(build, case), bench.ours(build, case, "cpu")
            require_agreement(title, case, gpu.answer, cpu.answer, rtol)
            ratio = cpu.seconds / gpu.seconds
            line(case.label, milliseconds(gpu.seconds), milliseconds(cpu.seconds), figure(ratio))
            wins_from = (wins_from or case.label) if ratio > 1 else None
        print(f"\nThe GPU wins from {wins_from} on." if wins_from else "\nThe GPU doesn't win.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="QUBITSxROWS")
    parser.add_argument("--limit", type=float, default=120, help="a peer's seconds for a case")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    cases = [Case(*map(int, text.split("x"))) for text in options.cases]
    bench = Bench(options.device, options.limit)
    if options.device == "cuda":
        name = current_card().xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
        print(f"{name}, beside {os.cpu_count()} CPU cores.")
    else:
        print("A trial of this program: every contender runs on the CPU, `gpu` too.")
    against_the_peers(bench, cases)
    if options.device == "cuda":
        against_the_card(bench, sorted({case.qubits for case in cases if case.qubits >= 14}))
    against_the_cpu(bench, [case for case in cases if case.qubits <= MOST_FOR_TRAINING])


if __name__ == "__main__":
    main()
