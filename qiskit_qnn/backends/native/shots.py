"""Drawing shots from the probabilities of outcomes. Every term of a row reads the same shots."""

from typing import Any

from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.pointers import Pointer, advance, bit_count, pointer_to


@inner
def _search(
    weights: Pointer, n_outcomes: int, uniforms: Pointer, n_shots: int, outcomes: Pointer
) -> None:
    """Bisect the running sums for all shots a level at a time, so that none waits for another."""
    total = 0.0
    for outcome in range(n_outcomes):
        total += weights[outcome]
        weights[outcome] = total
    for shot in range(n_shots):
        outcomes[shot] = 0
    gap = n_outcomes // 2
    while gap:
        for shot in range(n_shots):
            outcomes[shot] += gap * (weights[outcomes[shot] + gap - 1] <= total * uniforms[shot])
        gap //= 2


def tally(
    weights: Floats,
    uniforms: Floats,
    term_masks: NDArray[Any],
    drawn: NDArray[Any],
    totals: Floats,
) -> None:
    """Sum the shots' ±1 for every row and term.

    With no ``uniforms``, ``weights`` counts the shots of each outcome. Otherwise it holds the
    outcomes' probabilities, which are overwritten, and each uniform number makes one shot, whose
    outcome goes in the scratch array ``drawn``.
    """
    n_outcomes, n_shots, outcomes = weights.shape[1], uniforms.shape[1], pointer_to(drawn)
    for row in range(len(weights)):
        row_weights = advance(pointer_to(weights), row * n_outcomes)
        if n_shots:
            targets = advance(pointer_to(uniforms), row * n_shots)
            _search(row_weights, n_outcomes, targets, n_shots, outcomes)
        for term in range(len(term_masks)):
            mask, total, odd = term_masks[term], 0.0, 0
            for shot in range(n_shots):
                odd += bit_count(outcomes[shot] & mask) & 1
            for outcome in range(0 if n_shots else n_outcomes):
                total += row_weights[outcome] * (1 - 2 * (bit_count(outcome & mask) & 1))
            totals[row, term] = total + (n_shots - 2 * odd)
