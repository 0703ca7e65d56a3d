"""Choosing which shifts can share a circuit: those whose light cones have no term in common.

This is the colouring that compresses a sparse Jacobian (Curtis, Powell and Reid, 1974). A paid
run is resumed by building its circuits again, so the result depends on nothing but the cones.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

TermList = Sequence[int]

_RECOLOURINGS = 12


def colour_cones(cones: Sequence[TermList]) -> list[int]:
    """A colour 0, 1, 2, … for each cone, as few as we can find, so that cones that meet differ.

    A cone is a sorted, non-empty list of terms. Where each is a range of terms, as on a chain of
    qubits, no colouring has fewer colours.

    >>> colour_cones([[0, 1], [1, 2], [2, 3]])
    [0, 1, 0]
    """
    fewest_possible = max(Counter(chain.from_iterable(cones)).values(), default=0)
    indices = range(len(cones))
    orders = (
        sorted(indices, key=lambda index: cones[index][0]),
        sorted(indices, key=lambda index: (-len(cones[index]), cones[index][0])),
        indices,
    )
    found = []
    for order in orders:
        colours = _first_fit(cones, order)
        for attempt in range(_RECOLOURINGS):
            if len(set(colours)) == fewest_possible:
                return colours
            colours = _first_fit(cones, _colour_by_colour(colours, attempt))
        found.append(colours)
    return min(found, key=max)


def _first_fit(cones: Sequence[TermList], order: Iterable[int]) -> list[int]:
    """Give each cone in turn the lowest colour that none of its terms has yet."""
    colours = [0] * len(cones)
    colours_of_term: dict[int, int] = {}  # Bit c is set once the term has colour c.
    for index in order:
        taken = 0
        for term in cones[index]:
            taken |= colours_of_term.get(term, 0)
        lowest_free = ~taken & (taken + 1)
        for term in cones[index]:
            colours_of_term[term] = colours_of_term.get(term, 0) | lowest_free
        colours[index] = lowest_free.bit_length() - 1
    return colours


def _colour_by_colour(colours: list[int], attempt: int) -> list[int]:
    """An order that keeps each colour together, with which first fit never needs more colours."""
    sizes = Counter(colours)
    rank = {c: (sizes[c] if attempt % 3 == 2 else 0, -c) for c in sizes}
    return sorted(range(len(colours)), key=lambda index: rank[colours[index]])
