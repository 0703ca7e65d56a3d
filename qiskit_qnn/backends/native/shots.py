"""Drawing shots from the probabilities of outcomes. Every term of a row reads the same shots."""

from typing import Any

from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.pointers import advance, bit_count, pointer_to


def tally(weights: Floats, uniforms: Floats, term_masks: NDArray[Any], totals: Floats) -> None:
    """Add each shot's ±1 to every term of its row.

    With no ``uniforms``, ``weights`` counts the shots of each outcome. Otherwise it holds the
    outcomes' probabilities, which are overwritten, and each uniform number makes one shot.
    """
    n_outcomes, n_shots, masks = weights.shape[1], uniforms.shape[1], pointer_to(term_masks)
    for row in range(len(weights)):
        row_weights = advance(pointer_to(weights), row * n_outcomes)
        row_totals = advance(pointer_to(totals), row * len(term_masks))
        if n_shots:
            running = 0.0
            for outcome in range(n_outcomes):
                running += row_weights[outcome]
                row_weights[outcome] = running
        for draw in range(n_shots or n_outcomes):
            if n_shots:
                target = uniforms[row, draw] * row_weights[n_outcomes - 1]
                outcome, count, gap = 0, 1.0, n_outcomes // 2
                while gap:
                    outcome += gap * (row_weights[outcome + gap - 1] <= target)
                    gap //= 2
            else:
                outcome, count = draw, row_weights[draw]
            for term in range(len(term_masks)):
                row_totals[term] += count * (1 - 2 * (bit_count(outcome & masks[term]) & 1))
