"""The probabilities of a program's bins, summed as the kernel passes over the whole state."""

from dataclasses import replace

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.outcomes import CALL_CYCLES, CALL_NUMBERS
from qiskit_qnn.backends.native.plan import KernelPlan, make_plan
from qiskit_qnn.backends.native.simulator import Simulator
from qiskit_qnn.backends.native.tables import BINS
from qiskit_qnn.circuits.outputs import powers_of_two
from qiskit_qnn.circuits.program import Program

# Each share of a row has sums of its own, so a row with more bins stays on one thread.
_MOST_SHARED_BINS = 1 << 12
# A measured cost, in the units of ``KernelPlan.cycles``.
_CYCLES_PER_BIN = 100


def plan_bins(program: Program) -> KernelPlan:
    """Plan the probabilities of a program's bins: those of its outcomes, each added to its bin."""
    assert program.bins is not None
    plan, powers = make_plan(program, outcomes=True), powers_of_two(len(program.terms))
    # The plan numbers only the outcomes that can occur. Each of its bits flips some of ours.
    numbers = np.zeros(1, powers.dtype)
    for bit in range(len(plan.outcome_masks)):
        flipped = powers[plan.term_masks >> bit & 1 == 1].sum()
        numbers = np.concatenate([numbers, numbers ^ flipped])
    operations = plan.operations.copy()
    operations["kind"][-1] = BINS
    return replace(
        plan,
        operations=operations,
        outcome_masks=np.concatenate([plan.outcome_masks, program.bins.of_numbers(numbers)]),
        is_divisible=program.bins.count <= _MOST_SHARED_BINS,
    )


class BinSimulator:
    """Draws shots straight from the bins' exact probabilities."""

    def __init__(self, program: Program, threads: int | None) -> None:
        self._simulator, self._count = Simulator(plan_bins(program), threads), program.n_values

    def cycles(self, shots: int) -> int:
        """Roughly the processor cycles of one row."""
        return self._simulator.plan.cycles + _CYCLES_PER_BIN * self._count

    def draw_into(
        self, means: Floats, angles: Floats, shots: int, rng: np.random.Generator
    ) -> None:
        """Fill ``means`` with the fraction of each row's shots that fall in each bin."""
        size = min(max(4, CALL_NUMBERS // self._count), max(32, CALL_CYCLES // self.cycles(shots)))
        for first in range(0, len(angles), size):
            chances, _ = self._simulator.forward(angles[first : first + size], self._count)
            totals = chances.sum(axis=1, keepdims=True)
            counts = rng.multinomial(shots, np.nan_to_num(chances / totals))
            means[first : first + size] = np.where(np.isnan(totals), np.nan, counts / shots)
