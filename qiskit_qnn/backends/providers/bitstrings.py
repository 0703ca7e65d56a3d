"""Reading another provider's shots, and checking that reading on states that are known."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from qiskit import QuantumCircuit

from qiskit_qnn.arrays import Bools
from qiskit_qnn.errors import JobError

# Each known state gets at least this many shots.
_CHECK_SHOTS = 32
# Noise misreads a bit half of the time at worst, and a wrong reading does so nearly always.
_MISREAD = 0.75


class ReadingError(JobError):
    """A provider's result can't be read as the shots that were asked for."""


def read_shots(data: Mapping[str, Any], shots: int, width: int, rng: np.random.Generator) -> Bools:
    """Read one circuit's (shots, clbits) outcomes, clbit 0 first, from its memory or its counts."""
    memory = data.get("memory")
    if memory is not None and len(memory):
        words, which = np.unique(memory, return_inverse=True)
    else:
        counts = data.get("counts") or {}
        words = np.array(list(counts), dtype=object)
        # Counts have no order, and a row may use only its first few shots.
        which = rng.permutation(np.repeat(np.arange(len(words)), [*map(round, counts.values())]))
    if which.ndim != 1 or 2 * len(which) < shots:
        raise ReadingError(f"a circuit came back with {len(which)} of its {shots} shots")
    # Counts that were rounded from probabilities needn't add up.
    if len(which) < shots:
        which = rng.permutation(np.append(which, rng.choice(which, shots - len(which))))
    numbers = [_number(word, width) for word in words.tolist()]
    digits = "".join(format(number, f"0{width}b")[::-1] for number in numbers)
    bits = np.frombuffer(digits.encode(), np.uint8).reshape(-1, width) == ord("1")
    return np.asarray(bits[which[:shots]], dtype=bool)


def _number(word: object, width: int) -> int:
    """Parse an outcome that is given as an integer, in hexadecimal or in binary."""
    text = re.sub(r"[\s_]", "", word) if isinstance(word, str) else ""
    if isinstance(word, Integral):
        number = int(word)
    elif re.fullmatch("0x[0-9a-f]+", text, re.IGNORECASE):
        number = int(text, 16)
    elif re.fullmatch("(0b)?[01]+", text):
        number = int(text, 2)
    else:
        raise ReadingError(f"the outcome {word!r} is neither binary nor hexadecimal")
    if number >> width:
        raise ReadingError(f"the outcome {word!r} has more than the circuit's {width} bits")
    return number


def known_states(width: int, shots: int) -> Bools:
    """Choose (circuits, clbits) test states in which no two bits are alike, so any mix-up shows.

    Across the states, bit i spells i + 1 in binary. They repeat until each has enough shots.
    """
    codes = np.arange(1, width + 1) >> np.arange((width + 1).bit_length())[:, None] & 1
    return np.repeat(codes.astype(bool), -(-_CHECK_SHOTS // shots), axis=0)


def preparing(state: Bools, like: QuantumCircuit) -> QuantumCircuit:
    """Build a circuit that prepares and reads ``state`` on the qubits that ``like`` measures."""
    circuit = QuantumCircuit(like.num_qubits, like.num_clbits, name="known")
    read = [
        (like.find_bit(step.qubits[0]).index, like.find_bit(step.clbits[0]).index)
        for step in like.data
        if step.name == "measure"
    ]
    for qubit, clbit in read:
        if state[clbit]:
            circuit.x(qubit)
    circuit.measure(*zip(*read, strict=True))
    return circuit


def require_states(bits: Bools, states: Bools) -> None:
    """Raise ``ReadingError`` unless (circuits, shots, clbits) outcomes show their known states."""
    for state in np.unique(states, axis=0):
        ones = bits[(states == state).all(axis=1)].mean(axis=(0, 1))
        if (np.abs(ones - state) > _MISREAD).any():
            raise ReadingError(f"the known state {_text(state)} was read as {_text(ones > 0.5)}")


def _text(bits: Bools) -> str:
    return "".join("01"[bit] for bit in bits[::-1].tolist())
