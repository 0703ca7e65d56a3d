"""Drawing shots from the probabilities of a program's outcomes, found from its whole state."""

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.compiled import kernels
from qiskit_qnn.backends.native.plan import make_plan
from qiskit_qnn.backends.native.simulator import Simulator
from qiskit_qnn.circuits.program import Program

#: A call of a kernel can't be interrupted, so it should take about a second at most.
CALL_CYCLES = 1 << 30
#: Probabilities and random numbers held at once.
CALL_NUMBERS = 1 << 20
# A binomial draw per outcome costs as much as searching for this many shots.
_SHOTS_PER_BINOMIAL = 8
# Measured costs, in the units of ``KernelPlan.cycles``.
_CYCLES_PER_OUTCOME, _CYCLES_PER_SHOT, _CYCLES_PER_BIT = 8, 10, 3


class OutcomeSimulator:
    """Draws shots from the whole state, for a program whose terms hold only I and Z."""

    def __init__(self, program: Program, threads: int | None) -> None:
        self._plan = plan = make_plan(program, outcomes=True)
        self._simulator = Simulator(plan, threads)
        self._n_outcomes = 1 << len(plan.outcome_masks)
        self._most_searched = _SHOTS_PER_BINOMIAL * self._n_outcomes

    def cycles(self, shots: int) -> int:
        """Roughly the processor cycles of one row."""
        bits = len(self._plan.outcome_masks) + len(self._plan.term_masks)
        drawing = min(shots, self._most_searched) * (_CYCLES_PER_SHOT + _CYCLES_PER_BIT * bits)
        return self._plan.cycles + _CYCLES_PER_OUTCOME * self._n_outcomes + drawing

    def draw_into(
        self, means: Floats, angles: Floats, shots: int, rng: np.random.Generator
    ) -> None:
        """Fill in each term's ±1 outcome for each row, averaged over the shots."""
        numbers = self._n_outcomes + min(shots, self._most_searched)
        size = min(max(2, CALL_NUMBERS // numbers), max(32, CALL_CYCLES // (self._plan.cycles + 1)))
        for first in range(0, len(angles), size):
            self._draw_chunk(means[first : first + size], angles[first : first + size], shots, rng)

    def _draw_chunk(
        self, means: Floats, angles: Floats, shots: int, rng: np.random.Generator
    ) -> None:
        weights, _ = self._simulator.forward(angles, self._n_outcomes)
        totals = weights.sum(axis=1, keepdims=True)
        if shots <= self._most_searched:
            uniforms = rng.random((len(angles), shots))
        else:
            uniforms = np.empty((0, 0))
            shares = np.fmax(weights / totals, 0)  # It turns NaN into 0.
            weights = rng.multinomial(shots, shares).astype(np.float64)
        drawn = np.empty(uniforms.shape[1], np.int64)
        kernels().tally(weights, uniforms, self._plan.term_masks, drawn, means)
        means /= shots
        means[np.isnan(totals[:, 0])] = np.nan
