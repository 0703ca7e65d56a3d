"""The models that a fit chooses among: a few sizes, each with a penalty and starting slopes."""

import math
from itertools import product
from typing import NamedTuple

from qiskit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.circuits.amplitudes import qubits_for
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.model.architecture import Architecture, Recipe
from qiskit_qnn.model.data import Data
from qiskit_qnn.planning.keywords import Keywords

_NARROW, _WIDE, _WIDEST, _MOST_QUBITS = 4, 6, 8, 12
_MANY_ROWS = 1000
_GENTLE_SLOPES = 0.3
# Steep slopes find wavy boundaries in few features, but make noise of more than this many.
_MOST_FEATURES_FOR_STEEP_SLOPES = 32
_MOST_LAYERS_OF_GIVEN_WEIGHTS = 16


class Candidate(NamedTuple):
    """A model to try: its size, its L2 penalty and the spread of its starting slopes."""

    n_layers: int
    n_qubits: int
    alpha: float
    initial_slopes: float

    @property
    def size(self) -> tuple[int, int]:
        """The key that orders candidates by size. Depth comes first: it costs most on a device."""
        return self.n_layers, self.n_qubits


#: (layers, whether it is wide, alpha, slopes), from nearly linear models to very wavy ones.
_REUPLOADING = [
    (2, False, 20.0, _GENTLE_SLOPES),
    (2, False, 5.0, _GENTLE_SLOPES),
    (2, False, 1.0, _GENTLE_SLOPES),
    (2, True, 5.0, _GENTLE_SLOPES),
    (3, True, 3.0, _GENTLE_SLOPES),
    (4, False, 1.5, _GENTLE_SLOPES),
    (4, False, 0.03, 1.0),
    (6, False, 0.2, 1.0),
    (6, False, 0.05, 2.0),
]
_LARGEST = (4, True, 3.0, _GENTLE_SLOPES)
#: The other encodings fix the width, and have no slopes.
_ENCODED_ONCE = [(layers, False, alpha, 0.0) for layers, alpha in product((2, 4), (2.0, 0.1))]


def candidates(keywords: Keywords, data: Data) -> list[Candidate]:
    """List the distinct candidates for this table, with the user's settings in place of ours."""
    rows = _REUPLOADING if keywords.encoding == "reuploading" else _ENCODED_ONCE
    if data.shape.features > _MOST_FEATURES_FOR_STEEP_SLOPES:
        rows = [row for row in rows if row[-1] <= _GENTLE_SLOPES]
    wide = _WIDE
    if data.shape.rows >= _MANY_ROWS:  # They can pin down more weights, and pay for more trials.
        wide, rows = _WIDEST, [_LARGEST if row[:2] == (3, True) else row for row in rows]
    listed = [
        _with_given_settings(
            keywords, data, Candidate(layers, wide if is_wide else _NARROW, alpha, slopes)
        )
        for layers, is_wide, alpha, slopes in rows
    ]
    return list(dict.fromkeys(listed))


def mild_candidate(keywords: Keywords, data: Data) -> Candidate:
    """The fallback for when no trial can be made, with a penalty that lets it fit the rows."""
    slopes = min(1.0, max(_GENTLE_SLOPES, 6 / data.shape.features))
    # The penalty is divided by the rows, and a few rows must still be able to outweigh it.
    alpha = min(1.0, data.shape.rows / 2000)
    return _with_given_settings(keywords, data, Candidate(3, _NARROW, alpha, slopes))


def _with_given_settings(keywords: Keywords, data: Data, listed: Candidate) -> Candidate:
    """Put the user's settings into a candidate, and raise its penalty for unequal row weights."""
    is_reuploading = keywords.encoding == "reuploading"
    is_taken_as_written = not is_reuploading and isinstance(keywords.ansatz, QuantumCircuit)
    slopes = listed.initial_slopes if keywords.initial_slopes is None else keywords.initial_slopes
    # Where a few rows carry most of the weight, they can be learnt by heart as a small table can.
    alpha = listed.alpha * round(data.shape.rows / data.effective_rows, 6)
    return Candidate(
        keywords.n_layers or (1 if is_taken_as_written else listed.n_layers),
        given_width(keywords, data) or max(listed.n_qubits, _fewest_qubits(keywords, data)),
        alpha if keywords.alpha is None else keywords.alpha,
        slopes if is_reuploading else 0.0,
    )


def given_width(keywords: Keywords, data: Data) -> int | None:
    """The number of qubits, if it is given or follows from the circuits or the observables."""
    if keywords.n_qubits:
        return keywords.n_qubits
    if keywords.encoding == "angle":
        return data.shape.features
    parts = [keywords.encoding, keywords.ansatz]
    if keywords.observables is not None:
        parts += as_operators(keywords.observables)
    widths = (part.num_qubits for part in parts if isinstance(part, QuantumCircuit | SparsePauliOp))
    return next(widths, None)


def _fewest_qubits(keywords: Keywords, data: Data) -> int:
    """The fewest qubits that the head can read. "bitstrings" needs an outcome for each class."""
    is_one_per_class = keywords.head == "bitstrings" and keywords.multiclass == "softmax"
    return qubits_for(data.shape.targets) if is_one_per_class else 1


def widened(candidate: Candidate, keywords: Keywords, data: Data) -> Candidate:
    """The candidate with enough outputs for the head to tell many classes or targets apart.

    This comes after the trials, since they would take many times as long at that width.
    """
    if given_width(keywords, data) or (
        data.classes is not None and keywords.multiclass != "softmax"
    ):
        return candidate
    needed = min(_MOST_QUBITS, math.ceil(0.75 * data.shape.targets))
    return candidate._replace(n_qubits=max(candidate.n_qubits, needed))


def sized_for_weights(
    candidate: Candidate, keywords: Keywords, data: Data, recipe: Recipe
) -> Candidate:
    """Resize the candidate, if need be, so that it has as many weights as ``initial_weights``."""
    if keywords.initial_weights is None:
        return candidate
    given = given_width(keywords, data)
    widths = [given] if given else [_NARROW, _WIDE, _WIDEST, *range(1, _MOST_QUBITS + 1)]
    depths = (
        [keywords.n_layers] if keywords.n_layers else range(1, _MOST_LAYERS_OF_GIVEN_WEIGHTS + 1)
    )
    for n_qubits, n_layers in [(candidate.n_qubits, candidate.n_layers), *product(widths, depths)]:
        sized = Architecture.of(keywords, data.shape, recipe, n_qubits, n_layers)
        counts = product((1, sized.n_models), (sized.n_weights, sized.n_circuit_weights))
        if keywords.initial_weights.size in map(math.prod, counts):
            return candidate._replace(n_qubits=n_qubits, n_layers=n_layers)
    return candidate
