"""The records that a tape is written in, and that the kernel reads."""

import numpy as np

#: An operation's kinds. MIRRORED_TURN applies a turn's complex conjugate, for a density matrix.
GROW, TURN, MIRRORED_TURN, CX, CZ, MATRIX, MEASURE, END = range(8)
#: In place of a factor's slot, and of a qubit's bit.
CONSTANT = UNREAD = -1
#: How many rows have their turns multiplied out at a time.
BLOCK_ROWS = 32


def _record(integers: str, doubles: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(n, "f8") for n in doubles.split()]
    return np.dtype(fields, align=True)


#: An operation on a state of ``size`` amplitudes. ``first`` and ``second`` are the two wires of CX
#: or CZ. For a turn (a fused one-qubit gate), a matrix or a measurement, they are its wires and its
#: number. Wires are always given as a mask of their bits in an amplitude's index.
OPERATION = _record("kind size first second")
#: A gate of SU(2) is held as the first column (a, b) of its matrix. A rotation's is
#: (cos(t/2), 0) + sin(t/2)·(a, b), with t read from ``slot``.
FACTOR = _record("slot", "a_real a_imag b_real b_imag")
#: A range of factors, whose product is a turn, or of the entries of a matrix.
SPAN = _record("start end")
#: ``row`` and ``column`` are offsets from the amplitude that has 0 on all the matrix's wires.
ENTRY = _record("row column", "real imag")
#: A place where a jump may fall, just before ``operation``. The jump belongs after the factors
#: from ``start`` to ``end``, which a later turn applies. ``offsets`` and ``operators`` say where
#: its ``dimension`` offsets and its ``count`` Kraus operators K begin, each followed by K†K.
#: ``sees_phases`` is 0 if every K†K is diagonal.
SITE = _record("operation size wires offsets dimension operators count sees_phases start end")
#: A qubit's wire when it is read, its bit among the outcomes, and its chances of being misread.
READ = _record("wire bit", "misread_0 misread_1")
