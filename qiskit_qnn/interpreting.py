"""From ``SamplerQNN``'s ``interpret`` and ``output_shape`` to bins of outcomes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from qiskit_machine_learning.exceptions import QiskitMachineLearningError

from qiskit_qnn.backends.memory import usable_bytes
from qiskit_qnn.circuits.bins import Probabilities, probabilities_of
from qiskit_qnn.errors import ConfigError, TooWideError
from qiskit_qnn.runs.describing import unidentified

Interpret = Callable[[int], int | tuple[int, ...]]
Shape = int | tuple[int, ...]

# Up to this many bits, every outcome is interpreted once. Past it, each is when it occurs.
_MOST_TABULATED_BITS = 20
# What each output takes while a few rows are worked on.
_BYTES_PER_OUTPUT = 64


class InterpretError(ConfigError, QiskitMachineLearningError):
    """``interpret`` and ``output_shape`` don't agree.

    It is also a ``QiskitMachineLearningError``, which is what ``SamplerQNN`` raises for this.
    """

    __str__ = ValueError.__str__


def uninterpreted(
    qubit_of_bit: dict[int, int], n_qubits: int
) -> tuple[tuple[int, ...], Probabilities]:
    """Return the outputs' shape and bins for a network in which each outcome is an output."""
    n_bits = max(n_qubits, max(qubit_of_bit, default=0) + 1)
    if _BYTES_PER_OUTPUT << n_bits > usable_bytes():
        raise TooWideError(
            f"The probabilities of all 2^{n_bits} outcomes don't fit in memory. "
            "Give interpret and output_shape, to add them up into fewer outputs."
        )
    worth = _worth_of_qubits(qubit_of_bit)
    is_in_order = list(worth.values()) == [1 << bit for bit in range(len(worth))]
    table = None if is_in_order else _numbers(list(worth.values()))
    return (1 << n_bits,), probabilities_of(list(worth), 1 << n_bits, table)


def interpreted(
    qubit_of_bit: dict[int, int], interpret: Interpret, output_shape: Shape | None
) -> tuple[tuple[int, ...], Probabilities]:
    """Return the outputs' shape, and a bin for each output in C order, by calling ``interpret``."""
    if not callable(interpret):
        raise InterpretError(f"interpret must be a function of an outcome, not {interpret!r}.")
    sizes = np.atleast_1d(np.asarray(output_shape))
    if sizes.dtype.kind not in "iu" or sizes.ndim > 1 or (sizes < 1).any():
        raise InterpretError(
            "With interpret, output_shape must be a positive integer or a tuple of them, "
            f"not {output_shape!r}."
        )
    shape, worth = tuple(sizes.tolist()), _worth_of_qubits(qubit_of_bit)
    rule = _Rule(interpret, shape, list(worth.values()))
    if len(worth) > _MOST_TABULATED_BITS:
        return shape, probabilities_of(list(worth), math.prod(shape), rule)
    table = list(map(rule.output_of, _numbers(list(worth.values()))))
    return shape, probabilities_of(list(worth), math.prod(shape), table)


class _Rule:
    """Maps the number that the measured qubits spell to an output. Bit k is worth ``worths[k]``."""

    def __init__(self, interpret: Interpret, shape: tuple[int, ...], worths: list[int]) -> None:
        self._interpret, self._shape, self._worths = interpret, shape, worths
        self._name = unidentified(interpret)

    def __repr__(self) -> str:
        # A paid call is found by its program's text, which must never match another function's.
        return self._name

    def __call__(self, number: int) -> int:
        return self.output_of(sum(w for bit, w in enumerate(self._worths) if number >> bit & 1))

    def output_of(self, outcome: int) -> int:
        answer: Any = self._interpret(outcome)
        if type(answer) is int and len(self._shape) == 1 and 0 <= answer < self._shape[0]:
            return answer
        indices = tuple(answer) if np.iterable(answer) else (answer,)
        if len(indices) != len(self._shape) or not all(map(_is_index, indices, self._shape)):
            raise InterpretError(
                f"interpret({outcome}) gave {answer!r}, which is no index into the "
                f"output_shape {self._shape}."
            )
        return int(np.ravel_multi_index(tuple(map(int, indices)), self._shape))


def _is_index(index: Any, size: int) -> bool:
    return isinstance(index, Integral | np.bool_) and 0 <= int(index) < size


def _worth_of_qubits(qubit_of_bit: dict[int, int]) -> dict[int, int]:
    """What each qubit's 1 adds to an outcome's number. One qubit may be read into several bits."""
    worth: Counter[int] = Counter()
    for bit, qubit in qubit_of_bit.items():
        worth[qubit] += 1 << bit
    return worth


def _numbers(worths: Sequence[int]) -> list[int]:
    """The number of every outcome, with the first qubit changing fastest."""
    numbers = [0]
    for worth in worths:
        numbers += [number + worth for number in numbers]
    return numbers
