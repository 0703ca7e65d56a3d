"""The parameter-shift rule and measurement bases, for every backend that takes shots."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import (
    Evaluation,
    Evaluator,
    Group,
    Request,
    Sampler,
    Samples,
    Usage,
)
from qiskit_qnn.backends.shots import Shots
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.shifts import BinDerivatives, Shifts, measure_in_z

#: The most angles, or probabilities of bins, that a call should hold.
NUMBERS_PER_CALL = 2**21


class ShiftEvaluator(Evaluator):
    """Gets values and derivatives from a sampler, with shifts and bases as more rows of one call.

    Outputs and shifts never share shots, so a gradient that multiplies the two is unbiased.
    """

    def __init__(self, program: Program, compile_sampler: Callable[[Program], Sampler]) -> None:
        self._program, self._bases = program, measure_in_z(program)
        self.sampler = compile_sampler(self._bases.program)
        self._n_bins = program.bins.count if program.bins else 1
        self.chunk_rows = max(1, min(self.sampler.chunk_rows, NUMBERS_PER_CALL // self._n_bins))
        self.shifts = Shifts(program, self._bases)

    @property
    def gradient_chunk_rows(self) -> int:
        per_row = self.shifts.n_circuits * max(self._bases.program.n_slots, self._n_bins)
        return max(1, min(self.chunk_rows, NUMBERS_PER_CALL // max(1, per_row)))

    def estimate(self, requests: Sequence[Request]) -> Usage:
        calls = [[group for group in self._groups(r, self.shifts) if group.rows] for r in requests]
        return self.sampler.estimate([call for call in calls if call])

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        def sample(circuits: Floats, groups: Sequence[Group]) -> Samples:
            return self.sampler.sample(circuits, groups, rng, key)

        if self._program.loaded:
            return self._evaluate_loaded(angles, request, rng)
        return self._evaluate(angles, request, self.shifts, sample)

    def _evaluate_loaded(
        self, rows: Floats, request: Request, rng: np.random.Generator
    ) -> Evaluation:
        """Shift the rows' angles alone, and tell the sampler which row's state each circuit has."""
        angles, states = np.hsplit(rows, [self._program.n_slots])
        outputs, shifted = self._groups(request, self.shifts)
        owners = np.concatenate(
            [
                np.arange(outputs.rows) // len(self._bases.angles),
                np.arange(shifted.rows) // max(1, self.shifts.n_circuits),
            ]
        )
        sample = partial(self.sampler.sample_from, states, owners, rng=rng)
        found = self._evaluate(angles, request, self.shifts, sample)

        def widened(derivatives: Callable[..., Floats], *cotangent: Floats) -> Floats:
            by_angles = derivatives(*cotangent)
            by_columns = np.zeros((*by_angles.shape[:-1], rows.shape[1]))
            by_columns[..., : angles.shape[1]] = by_angles
            return by_columns

        jacobian = found.jacobian and partial(widened, found.jacobian)
        return found._replace(pullback=partial(widened, found.pullback), jacobian=jacobian)

    def _groups(self, request: Request, shifts: Shifts) -> tuple[Group, Group]:
        """Count the rows and shots of a request's output circuits and of its shifted ones."""
        output_rows = request.rows * len(self._bases.angles) if request.output_shots else 0
        shift_rows = request.gradient_rows * shifts.n_circuits
        outputs = Group(output_rows, request.output_shots, keeps_shots=request.keeps_shots)
        return outputs, Group(shift_rows, request.shots, paired=True)

    def _evaluate(
        self,
        angles: Floats,
        request: Request,
        shifts: Shifts,
        sample: Callable[[Floats, Sequence[Group]], Samples],
    ) -> Evaluation:
        """Sample the outputs in every basis, and then every shift, in one call."""
        bases, n_slots = self._bases, self._program.n_slots
        outputs, shifted = self._groups(request, shifts)
        circuits = np.empty((outputs.rows + shifted.rows, bases.program.n_slots))
        if outputs.rows:
            by_basis = circuits[: outputs.rows].reshape(request.rows, len(bases.angles), -1)
            by_basis[..., :n_slots], by_basis[..., n_slots:] = angles[:, None], bases.angles
        read_shifts = shifts.write(circuits[outputs.rows :], angles[: request.gradient_rows])

        samples = Samples(np.empty((0, bases.program.n_values)), Usage())
        if groups := [group for group in (outputs, shifted) if group.rows]:
            samples = sample(circuits, groups)
        shots = None
        if samples.tallies:
            shots = Shots(self._program, bases, samples.tallies, samples.spread)
        values = np.zeros((request.rows, self._program.n_values))
        if self._program.bins:
            values[: outputs.rows] = samples.means[: outputs.rows]
            shape = request.gradient_rows, shifts.n_circuits, self._n_bins
            slopes = BinDerivatives(
                read_shifts, samples.means[outputs.rows :].reshape(shape), n_slots
            )
            return Evaluation(
                values, slopes.pullback, samples.usage, samples.job_ids, slopes.jacobian, shots
            )
        if outputs.rows:
            by_basis = samples.means[: outputs.rows].reshape(request.rows, len(bases.angles), -1)
            values = by_basis[:, bases.basis_of_term, bases.parity_of_term]
        pullback = read_shifts(samples.means[outputs.rows :])
        return Evaluation(values, pullback, samples.usage, samples.job_ids, shots=shots)

    def admit(self, usage: Usage) -> None:
        self.sampler.admit(usage)

    def simulation_seconds(self, usage: Usage) -> float:
        return self.sampler.simulation_seconds(usage)

    def remember(self) -> dict[str, Floats]:
        return self.sampler.remember()

    def recall(self, memory: dict[str, Floats]) -> None:
        self.sampler.recall(memory)

    def provenance(self) -> dict[str, Any]:
        return self.sampler.provenance()

    def close(self) -> None:
        self.sampler.close()
