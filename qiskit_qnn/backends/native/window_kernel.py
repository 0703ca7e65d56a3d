"""The compiled loop that takes shots through a window's steps, many side by side.

Amplitude j of shot s is at ``j * lanes + s`` of the real and of the imaginary parts, so the
innermost loops run over neighbouring numbers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.native.jit import borrowing, inner
from qiskit_qnn.backends.native.pointers import Pointer, advance, bit_count, count_up, pointer_to
from qiskit_qnn.backends.native.tables import FINISHED, TAKEN

#: The kinds of step. ``TURN`` multiplies a one-qubit gate into a product, which ``APPLY`` applies.
ADD_QUBIT, TURN, APPLY, CX, CZ, MEASURE = range(6)
STEP = np.dtype(
    [
        ("kind", "i8"),
        ("size", "i8"),  # the window's amplitudes before the step
        ("bit", "i8"),  # the qubit's place in the window, as a power of two
        ("control_bit", "i8"),
        ("index", "i8"),  # a turn's slot, which is -1 for a constant, or the qubit measured
        # The first column of a constant gate in SU(2), or of a rotation by π.
        ("top", "c16"),
        ("bottom", "c16"),
    ]
)
#: A qubit's outcomes in this many shots are the bits of one integer.
MOST_LANES = 64


@inner
def _apply(real: Pointer, imag: Pointer, end: int, gap: int, a: complex, b: complex) -> None:
    """Apply [[a, -b*], [b, a*]] to the pairs of numbers that lie ``gap`` apart."""
    for start in range(0, end, 2 * gap):
        real0, imag0 = advance(real, start), advance(imag, start)
        real1, imag1 = advance(real0, gap), advance(imag0, gap)
        for i in range(gap):
            x0, y0, x1, y1 = real0[i], imag0[i], real1[i], imag1[i]
            real0[i] = a.real * x0 - a.imag * y0 - b.real * x1 - b.imag * y1
            imag0[i] = a.real * y0 + a.imag * x0 - b.real * y1 + b.imag * x1
            real1[i] = b.real * x0 - b.imag * y0 + a.real * x1 + a.imag * y1
            imag1[i] = b.real * y0 + b.imag * x0 + a.real * y1 - a.imag * x1


@inner
def _entangle(parts: Pointer, lanes: int, size: int, control: int, bit: int, flips: bool) -> None:
    """Apply a CX or a CZ to the real parts or to the imaginary ones."""
    for amplitude in range(size):
        if amplitude & control and amplitude & bit:
            one, zero = advance(parts, amplitude * lanes), advance(parts, (amplitude - bit) * lanes)
            if flips:
                for lane in range(lanes):
                    zero[lane], one[lane] = one[lane], zero[lane]
            else:
                for lane in range(lanes):
                    one[lane] = -one[lane]


@inner
def _draw(
    real: Pointer, imag: Pointer, lanes: int, size: int, bit: int, uniforms: Pointer, keep: Pointer
) -> int:
    """Measure a qubit in every lane, and give the outcomes as bits.

    ``keep`` gets the factors by which ``_collapse`` scales the halves with 0 and with 1.
    """
    for lane in range(2 * lanes):
        keep[lane] = 0.0
    for amplitude in range(size):
        sums = advance(keep, lanes if amplitude & bit else 0)
        x, y = advance(real, amplitude * lanes), advance(imag, amplitude * lanes)
        for lane in range(lanes):
            sums[lane] += x[lane] * x[lane] + y[lane] * y[lane]
    outcomes, keep_one = 0, advance(keep, lanes)
    for lane in range(lanes):
        is_one = uniforms[lane] * (keep[lane] + keep_one[lane]) < keep_one[lane]
        scale = 1 / np.sqrt(keep_one[lane] if is_one else keep[lane])
        keep[lane], keep_one[lane] = scale * (1 - is_one), scale * is_one
        outcomes |= is_one << lane
    return outcomes


@inner
def _collapse(parts: Pointer, lanes: int, size: int, bit: int, keep: Pointer) -> None:
    """Take a measured qubit out of the window. Those above it move down by one place."""
    for amplitude in range(size // 2):
        zero = advance(parts, (2 * amplitude - (amplitude & bit - 1)) * lanes)
        one, kept = advance(zero, bit * lanes), advance(parts, amplitude * lanes)
        for lane in range(lanes):
            kept[lane] = keep[lane] * zero[lane] + keep[lanes + lane] * one[lane]


@borrowing
def _take_shots(
    steps: NDArray[Any],
    angles: Pointer,
    uniforms: Pointer,
    lanes: int,
    scratch: Floats,
    outcomes: Pointer,
) -> None:
    """Take one shot in each lane, and write each qubit's outcomes as the bits of an integer."""
    keep = pointer_to(scratch)
    real = advance(keep, 2 * MOST_LANES)
    imag = advance(real, len(scratch) // 2 - MOST_LANES)
    for lane in range(lanes):
        real[lane], imag[lane] = 1.0, 0.0
    a, b = 1 + 0j, 0j
    for step in steps:
        kind, size, bit, index = step["kind"], step["size"], step["bit"], step["index"]
        if kind == TURN:
            c, d = step["top"], step["bottom"]
            if index >= 0:
                sine = np.sin(angles[index] / 2)
                c, d = np.cos(angles[index] / 2) + sine * c, sine * d
            a, b = c * a - np.conj(d) * b, d * a + np.conj(c) * b
        elif kind == APPLY:
            _apply(real, imag, size * lanes, bit * lanes, a, b)
            a, b = 1 + 0j, 0j
        elif kind == ADD_QUBIT:
            for i in range(size * lanes, 2 * size * lanes):
                real[i] = imag[i] = 0.0
        elif kind == MEASURE:
            outcomes[index] = _draw(real, imag, lanes, size, bit, uniforms, keep)
            uniforms = advance(uniforms, lanes)
            _collapse(real, lanes, size, bit, keep)
            _collapse(imag, lanes, size, bit, keep)
        else:
            _entangle(real, lanes, size, step["control_bit"], bit, kind == CX)
            _entangle(imag, lanes, size, step["control_bit"], bit, kind == CX)


def count_odd_shots(
    steps: NDArray[Any],
    term_starts: NDArray[Any],
    term_qubits: NDArray[Any],
    angles: Floats,
    uniforms: Floats,
    odd_shots: Floats,
    most_lanes: int,
    counters: NDArray[Any],
    scratch: Floats,
    outcomes: NDArray[Any],
) -> None:
    """Add to (rows, terms) ``odd_shots`` the shots in which a term's qubits have odd parity.

    Term k reads ``term_qubits[term_starts[k] : term_starts[k + 1]]``. A row of ``uniforms`` has a
    number for each shot and qubit. Threads take their rows from ``counters``.
    """
    n_qubits = len(outcomes)
    shots = uniforms.shape[1] // n_qubits
    while True:
        row = count_up(advance(pointer_to(counters), TAKEN), 1)
        if row >= len(angles):
            return
        own_angles = advance(pointer_to(angles), row * angles.shape[1])
        for first in range(0, shots, most_lanes):
            own_uniforms = advance(pointer_to(uniforms), (row * shots + first) * n_qubits)
            lanes = min(most_lanes, shots - first)
            _take_shots(steps, own_angles, own_uniforms, lanes, scratch, pointer_to(outcomes))
            for term in range(len(term_starts) - 1):
                parities = 0
                for place in range(term_starts[term], term_starts[term + 1]):
                    parities ^= outcomes[term_qubits[place]]
                odd_shots[row, term] += bit_count(parities)
        count_up(advance(pointer_to(counters), FINISHED), 1)
