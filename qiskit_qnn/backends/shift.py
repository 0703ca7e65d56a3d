"""Parameter shift and measurement bases, written once for everything that samples."""

from collections.abc import Callable, Sequence

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Evaluation, Evaluator, Request, Usage
from qiskit_qnn.backends.sampling import Group, Sampler, Samples
from qiskit_qnn.circuits.bases import measure_in_z
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.pruning import reach

_ANGLES_PER_CALL = 2**21


class ShiftEvaluator(Evaluator):
    """dE/dt = (E(t + π/2) - E(t - π/2)) / 2, with shifts and bases as more rows of one call.

    Outputs and shifts never share shots, so a gradient that multiplies the two is unbiased.
    """

    def __init__(self, program: Program, compile_sampler: Callable[[Program], Sampler]) -> None:
        self._n_slots = program.n_slots
        self._bases = bases = measure_in_z(program)
        self.sampler = compile_sampler(bases.program)
        self.chunk_rows = self.sampler.chunk_rows

        # A slot is shifted in a basis only if it can move one of the terms read there.
        reaches = reach(program)
        shifts = [
            (slot, basis, np.flatnonzero(reaches[slot] & (bases.basis_of_term == basis)))
            for slot in program.trainable
            for basis in range(len(bases.angles))
        ]
        shifts = [shift for shift in shifts if len(shift[2])]
        self._output_offsets = np.pad(bases.angles, ((0, 0), (program.n_slots, 0)))
        offsets = self._output_offsets[[basis for _, basis, _ in shifts]].repeat(2, axis=0)
        for pair, (slot, _, _) in enumerate(shifts):
            offsets[2 * pair : 2 * pair + 2, slot] = np.pi / 2, -np.pi / 2
        self._shift_offsets = offsets
        entries = [(p, slot, t) for p, (slot, _, terms) in enumerate(shifts) for t in terms]
        self._pair, self._slot, self._term = np.array(entries, dtype=np.intp).reshape(-1, 3).T

    @property
    def gradient_chunk_rows(self) -> int:
        fitting = _ANGLES_PER_CALL // max(1, self._shift_offsets.size)
        return max(1, min(self.chunk_rows, fitting))

    def _groups(self, request: Request) -> tuple[Group, Group]:
        output_rows = request.rows * len(self._output_offsets) if request.output_shots else 0
        shift_rows = request.gradient_rows * len(self._shift_offsets)
        return Group(output_rows, request.output_shots), Group(shift_rows, request.shots, True)

    def estimate(self, requests: Sequence[Request]) -> Usage:
        calls = [[group for group in self._groups(r) if group.rows] for r in requests]
        return self.sampler.estimate([call for call in calls if call])

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        outputs, shifts = self._groups(request)
        parity = self._bases.parity_of_term
        values = np.zeros((request.rows, len(parity)))
        jacobian = np.zeros((request.gradient_rows, self._n_slots, len(parity)))

        def pullback(cotangent: Floats) -> Floats:
            return (jacobian @ cotangent[:, :, None])[:, :, 0]

        if not (outputs.rows or shifts.rows):
            return Evaluation(values, pullback, Usage())
        means, usage, job_ids = self.measure(angles, request, rng, key)
        if outputs.rows:
            by_basis = means[: outputs.rows].reshape(request.rows, -1, means.shape[1])
            values = by_basis[:, self._bases.basis_of_term, parity]
        if shifts.rows:
            pairs = means[outputs.rows :].reshape(request.gradient_rows, -1, 2, means.shape[1])
            slopes = (pairs[:, :, 0] - pairs[:, :, 1]) / 2
            jacobian[:, self._slot, self._term] = slopes[:, self._pair, parity[self._term]]
        return Evaluation(values, pullback, usage, job_ids)

    def measure(
        self, angles: Floats, request: Request, rng: np.random.Generator, key: str | None
    ) -> Samples:
        """Sample the outputs in every basis, and then every shift, in one call."""
        outputs, shifts = self._groups(request)
        rows = np.empty((outputs.rows + shifts.rows, self._output_offsets.shape[1]))
        if outputs.rows:
            _spread_into(rows[: outputs.rows], angles, self._output_offsets)
        if shifts.rows:
            _spread_into(rows[outputs.rows :], angles[: request.gradient_rows], self._shift_offsets)
        groups = [group for group in (outputs, shifts) if group.rows]
        return self.sampler.sample(rows, groups, rng, key)

    def admit(self, usage: Usage) -> None:
        self.sampler.admit(usage)

    def simulation_seconds(self, usage: Usage) -> float:
        return self.sampler.simulation_seconds(usage)

    def remember(self) -> dict[str, Floats]:
        return self.sampler.remember()

    def recall(self, memory: dict[str, Floats]) -> None:
        self.sampler.recall(memory)

    def close(self) -> None:
        self.sampler.close()


def _spread_into(rows: Floats, angles: Floats, offsets: Floats) -> None:
    """Write every row of angles plus every offset, the offsets varying fastest."""
    spread = rows.reshape(len(angles), *offsets.shape)
    spread[:] = offsets
    spread[:, :, : angles.shape[1]] += angles[:, None]
