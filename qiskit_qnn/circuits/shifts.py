"""The circuits that measure a program's terms and their Jacobian, and how those are read.

X and Y terms are read in Z, after a turn that depends on the basis. Shifts share a circuit if their
light cones have no term in common, which is the colouring that compresses a sparse Jacobian
(Curtis, Powell and Reid, 1974). A paid run is resumed by building its circuits again, so the
colours must depend on nothing but the cones.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from qiskit_qnn.arrays import Bools, Floats, Ints
from qiskit_qnn.circuits.cones import slots_in_cones
from qiskit_qnn.circuits.directions import Directions, choose_directions
from qiskit_qnn.circuits.program import Axis, Program, Rotation

# The rotation that turns each letter's eigenbasis into Z's.
_TURNS: dict[str, tuple[Axis, float]] = {"X": ("y", -np.pi / 2), "Y": ("x", np.pi / 2)}


@dataclass(frozen=True)
class Bases:
    """One circuit for all measurement bases: each basis is a row of extra angles.

    Term k of the original is term ``parity_of_term[k]`` of ``program``, in a run whose last
    slots hold ``angles[basis_of_term[k]]``.
    """

    program: Program
    angles: Floats
    basis_of_term: Ints
    parity_of_term: Ints


def measure_in_z(program: Program) -> Bases:
    """Group the terms that agree on every qubit, and append the turns that the groups need."""
    bases: list[dict[int, str]] = []
    basis_of_term = np.zeros(len(program.terms), dtype=np.intp)
    widest_first = sorted(enumerate(program.terms), key=lambda item: item[1].count("I"))
    for index, term in widest_first:
        letters = {qubit: letter for qubit, letter in enumerate(term) if letter != "I"}
        fits = (
            number
            for number, basis in enumerate(bases)
            if all(basis.get(qubit, letter) == letter for qubit, letter in letters.items())
        )
        basis_of_term[index] = number = next(fits, len(bases))
        if number == len(bases):
            bases.append({})
        bases[number].update(letters)

    turns = sorted({item for basis in bases for item in basis.items() if item[1] != "Z"})
    rotations = tuple(
        Rotation(_TURNS[letter][0], qubit, program.n_slots + index)
        for index, (qubit, letter) in enumerate(turns)
    )
    angles = [
        [_TURNS[letter][1] if basis.get(qubit) == letter else 0.0 for qubit, letter in turns]
        for basis in bases
    ]
    supports = [term.replace("X", "Z").replace("Y", "Z") for term in program.terms]
    parities = {support: index for index, support in enumerate(dict.fromkeys(supports))}
    gates = program.gates + rotations
    written = None if program.written is None else program.written + rotations
    return Bases(
        replace(program, gates=gates, written=written, terms=tuple(parities), trainable=()),
        np.array(angles),
        basis_of_term,
        np.array([parities[support] for support in supports]),
    )


#: From the (rows, terms) derivatives of a loss by the terms, to those by the (rows, slots) angles.
Pullback = Callable[[Floats], Floats]


class Shifts:
    """Parameter shift, dE/dt = (E(t + π/2) - E(t - π/2)) / 2, for many gates in each circuit.

    Shifts share a pair where no term can see two of them, so each term's difference is the exact
    derivative along the one that it sees. Without ``program.groups_shifts``, there is a pair for
    each slot and basis, in that order.

    A program with bins is shifted as if it had one term, which sees all that any bit does. That
    term is the sum of the bins, each times its cotangent.
    """

    def __init__(self, program: Program, bases: Bases) -> None:
        moves = slots_in_cones(program)
        if program.bins:
            joint = "".join("IZ"[qubit in program.measured] for qubit in range(program.n_qubits))
            program = replace(program, terms=(joint,), bins=None)
            moves, bases = np.atleast_2d(moves.any(axis=1)).T, measure_in_z(program)
        directions = choose_directions(program, moves)
        cones = np.concatenate([d.cones.reshape(-1, len(program.terms)) for d in directions])
        pairs, basis_of_pair = _number_pairs(program, bases, cones)
        #: The circuits that one row's Jacobian takes.
        self.n_circuits = 2 * len(basis_of_pair)
        self._n_slots, self._basis_angles = program.n_slots, bases.angles[basis_of_pair]

        wanted = moves & np.isin(np.arange(program.n_slots), program.trainable)[:, None]
        ends = np.cumsum([d.cones[..., 0].size for d in directions])
        self._parts = [
            _DirectionIndex(own, own_pairs, wanted, bases)
            for own, own_pairs in zip(directions, np.split(pairs, ends[:-1]), strict=True)
        ]
        # The Jacobian is kept as its entries that can be other than zero, with a slot's together.
        self._terms = np.concatenate([part.terms for part in self._parts])
        slots = np.concatenate([part.slots for part in self._parts])
        self._starts = np.flatnonzero(np.diff(slots, prepend=-1))
        self._slots = slots[self._starts]

    def write(self, circuits: Floats, angles: Floats) -> Callable[[Floats], Pullback]:
        """Fill in ``n_circuits`` rows of ``circuits`` for each row of angles, pair after pair.

        The function that is returned takes those circuits' mean parities, and gives the pullback.
        """
        if not len(angles):
            return lambda means: self._pullback_of(np.empty((0, len(self._terms))))
        shape = len(angles), self.n_circuits // 2, 2
        by_pair = circuits.reshape(*shape, circuits.shape[1])
        by_pair[..., : self._n_slots] = angles[:, None, None]
        by_pair[..., self._n_slots :] = self._basis_angles[:, None]
        factors = [part.shift(by_pair.transpose(3, 1, 2, 0), angles) for part in self._parts]

        def read(means: Floats) -> Pullback:
            pairs = means.reshape(*shape, means.shape[1])
            slopes = (pairs[:, :, 0] - pairs[:, :, 1]).T / 2
            entries = [part.read(slopes, f) for part, f in zip(self._parts, factors, strict=True)]
            return self._pullback_of(np.concatenate(entries, axis=1))

        return read

    def _pullback_of(self, jacobian: Floats) -> Pullback:
        def pullback(cotangent: Floats) -> Floats:
            d_angles = np.zeros((len(jacobian), self._n_slots))
            products = jacobian * cotangent[:, self._terms]
            d_angles[:, self._slots] = np.add.reduceat(products, self._starts, axis=1)
            return d_angles

        return pullback


class BinDerivatives:
    """The derivatives of bins' probabilities, from their frequencies in each shifted circuit.

    ``read`` is what ``Shifts.write`` returned, and ``shares`` is (rows, circuits, bins).
    """

    def __init__(self, read: Callable[[Floats], Pullback], shares: Floats, n_slots: int) -> None:
        self._read, self._shares, self._n_slots = read, shares, n_slots

    def pullback(self, cotangent: Floats) -> Floats:
        return self._by_angles((self._shares @ cotangent[..., None])[..., 0])

    def jacobian(self) -> Floats:
        """The (rows, bins, slots) Jacobian. It is linear in the circuits, so each is read once."""
        rows, n_circuits, _ = self._shares.shape
        parts = np.empty((rows, n_circuits, self._n_slots))
        for circuit, unit in enumerate(np.eye(n_circuits)):
            parts[:, circuit] = self._by_angles(np.tile(unit, (rows, 1)))
        return self._shares.swapaxes(1, 2) @ parts

    def _by_angles(self, means: Floats) -> Floats:
        return self._read(means.reshape(-1, 1))(np.ones((len(means), 1)))


class _DirectionIndex:
    """Where one set of directions is written, and its entries of the Jacobian are read.

    Entry k is the derivative of ``terms[k]`` by ``slots[k]``.
    """

    def __init__(self, directions: Directions, pairs: Ints, wanted: Bools, bases: Bases) -> None:
        self._directions = directions
        pairs = pairs.reshape(*directions.cones.shape[:2], len(bases.angles))
        run, direction, basis = np.nonzero(pairs >= 0)
        self._sources = np.arange(directions.slots.shape[1])[:, None], direction, slice(None), run
        self._targets = directions.slots[run].T, pairs[run, direction, basis]

        run, place, self.terms = np.nonzero(wanted[directions.slots])
        self.slots, self._places = directions.slots[run, place], (place, slice(None), run)
        self._is_seen = directions.cones[run, :, self.terms, None]
        self._readings = (
            bases.parity_of_term[self.terms, None],
            pairs[run, :, bases.basis_of_term[self.terms]],
        )

    def shift(self, by_slot: Floats, angles: Floats) -> Floats:
        """Shift the (slots, pairs, 2, rows) circuits, and give the factors that ``read`` needs."""
        own = angles.T[self._directions.slots.T]
        shifted, factors = self._directions.shift(own.reshape(len(own), -1))
        by_slot[self._targets] = shifted.reshape(shifted.shape[:3] + own.shape[1:])[self._sources]
        return factors.reshape(factors.shape[:2] + own.shape[1:])[self._places] * self._is_seen

    def read(self, slopes: Floats, factors: Floats) -> Floats:
        """From the (parities, pairs, rows) slopes to the (rows, entries) derivatives."""
        entries: Floats = np.einsum("edr,edr->re", slopes[self._readings], factors)
        return entries


def _number_pairs(program: Program, bases: Bases, cones: Bools) -> tuple[Ints, Ints]:
    """The pair of circuits for each direction in each basis, and the basis of each pair.

    A direction that moves none of a basis's terms isn't shifted in it, and has -1 there.
    """
    in_basis = bases.basis_of_term == np.arange(len(bases.angles))[:, None]
    is_shifted = cones @ in_basis.T
    pairs = np.full(is_shifted.shape, -1)
    if not program.groups_shifts:
        pairs[is_shifted] = np.arange(is_shifted.sum())
        return pairs, np.nonzero(is_shifted)[1]

    # In the order of their qubits, the terms that a gate moves tend to be neighbours.
    order = np.argsort([-len(term.lstrip("I")) for term in program.terms], kind="stable")
    basis_of_pair: list[int] = []
    for basis, shifted in enumerate(is_shifted.T):
        own_cones = (cones[shifted] & in_basis[basis])[:, order]
        colours = colour_cones([np.flatnonzero(cone).tolist() for cone in own_cones])
        pairs[shifted, basis] = len(basis_of_pair) + np.array(colours, dtype=np.intp)
        basis_of_pair += [basis] * len(set(colours))
    return pairs, np.array(basis_of_pair, dtype=np.intp)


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
