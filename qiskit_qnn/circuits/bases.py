"""Reading X and Y terms with a measurement in Z."""

from dataclasses import dataclass, replace

import numpy as np

from qiskit_qnn.arrays import Floats, Ints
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
