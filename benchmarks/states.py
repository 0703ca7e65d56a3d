"""A gradient on quantum data, against PennyLane: ``python -m benchmarks.states [QUBITS…]``."""

import sys

from benchmarks.cases import Case
from benchmarks.contenders import JAX, LIGHTNING
from benchmarks.peers import compare

_WIDTHS, _ROWS, _TARGET = (8, 10, 12, 14), 32, 20
_FIRST_CALL_SECONDS = 60

if __name__ == "__main__":
    widths = [int(word) for word in sys.argv[1:]] or _WIDTHS
    cases = [Case(width, _ROWS, "states", target=_TARGET) for width in widths]
    compare(cases, [JAX, LIGHTNING], _FIRST_CALL_SECONDS)
