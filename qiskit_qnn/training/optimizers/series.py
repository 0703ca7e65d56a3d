"""A circuit's outputs as trigonometric series in the uploaded angles, fitted to measurements.

An *uploaded* angle is one that depends on the features. The others are the circuit's *gates*, which
are the same for every row. An output that sees k uploaded angles is exactly a sum of the 3ᵏ
products of 1, cos a and sin a over them, and so is its derivative by each gate. So, with δ for how
far the gates have moved since they were measured,

    output ≈ products(uploaded angles) · (c₀ + Σₖ cₖ·sin δₖ).

Rows come last in the arrays here, which makes every product one long, contiguous loop.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.arrays import Bools, Floats, Ints, matvec, vecmat
from qiskit_qnn.circuits.cones import slots_in_cones
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.outputs import PauliSums

# Measurements without shot noise are given this variance, which keeps the regression regular.
_LEAST_NOISE = 1e-8


class Cones(NamedTuple):
    """The slots of the uploaded angles and of the trained gates, and which each output sees."""

    uploads: Ints
    gates: Ints
    #: Masks of (outputs, uploads) and (outputs, gates).
    sees_upload: Bools
    sees_gate: Bools

    @classmethod
    def of(cls, lowered: Lowered) -> "Cones":
        """Find the cones from the circuit's structure."""
        angles, outputs, seen = lowered.angles, lowered.observables, slots_in_cones(lowered.program)
        if isinstance(outputs, PauliSums):
            seen = seen @ (outputs.coefficients != 0)
        else:  # Every probability depends on every bit.
            seen = seen @ np.ones((seen.shape[1], lowered.program.n_values), bool)
        uploads = np.array(sorted(angles.feature_slots), np.intp)
        gates = np.array(sorted(angles.weight_slots - angles.feature_slots), np.intp)
        return cls(uploads, gates, seen[uploads].T, seen[gates].T)

    @property
    def most_uploads(self) -> int:
        """The most uploaded angles that any output sees."""
        return int(self.sees_upload.sum(axis=1).max())


class Series:
    """Fits and evaluates the series of a circuit with these cones.

    Coefficients are (models, outputs, 1 + gates, products): c₀, and then each cₖ. An output that
    sees fewer angles than another is padded with ones whose coefficients are 0.
    """

    def __init__(self, cones: Cones) -> None:
        self.cones = cones
        self._uploads, self._gates = _listed(cones.sees_upload), _listed(cones.sees_gate)
        self._halves = np.hsplit(self._uploads, [self._uploads.shape[1] // 2])
        self._is_gate = np.take_along_axis(cones.sees_gate, self._gates, axis=1)
        self._to_uploads = _summing(self._uploads, len(cones.uploads))
        self._to_gates = _summing(self._gates, len(cones.gates))
        # Scaled by these, the products have equal mean squares over random angles, which sum to 1.
        is_seen = np.take_along_axis(cones.sees_upload, self._uploads, axis=1)
        sizes = _products(np.where(is_seen[..., None, None], [[1], [2], [2]], [[1], [0], [0]]))
        self._scales = np.sqrt(sizes[..., 0] / 3.0 ** is_seen.sum(axis=1, keepdims=True))
        #: The shape of one model's coefficients.
        self.shape = len(self._gates), 1 + self._gates.shape[1], self._scales.shape[1]

    def fit(
        self, angles: Floats, outputs: Floats, jacobian: Floats | None, noise: tuple[Floats, Floats]
    ) -> tuple[Floats, Floats]:
        """Regress one model's measurements on the products, for its coefficients and leverages.

        ``angles`` is (rows, uploads). ``noise`` has, for each output, the variance of a value and
        that of a derivative. Without a ``jacobian``, every cₖ is 0. A leverage is the share of a
        measured output in the series' own value for it.
        """
        coefficients, leverages = np.zeros(self.shape), np.empty(outputs.shape)
        factors = _factors(angles.T)
        for output, own in enumerate(coefficients):
            scale = self._scales[output]
            products = scale[:, None] * _products(factors[self._uploads[output]])
            values = outputs[:, output]
            solution = _ridge_inverse(products, values, noise[0][output]) @ products
            own[0] = scale * (solution @ values)
            leverages[:, output] = np.vecdot(solution.T, products.T)
            slots = self.cones.gates[self._gates[output, self._is_gate[output]]]
            if jacobian is not None and len(slots):
                slopes = jacobian[:, output, slots]
                inverse = _ridge_inverse(products, slopes, noise[1][output])
                own[1 : 1 + len(slots)] = scale * (inverse @ (products @ slopes)).T
        return coefficients, leverages

    def outputs(
        self, coefficients: Floats, angles: Floats, moves: Floats
    ) -> tuple[Floats, Callable[[Floats], tuple[Floats, Floats]]]:
        """The (models, rows, outputs), with a pullback to the uploaded angles and the gates' moves.

        ``angles`` is (models, rows, uploads), and ``moves`` is (models, gates). The products are
        never formed: with each half of an output's angles giving a vector of its own products, the
        output is left · C · right. It is computed in the coefficients' precision.
        """
        dtype, (n_models, n_rows, _) = coefficients.dtype, angles.shape
        c0, slopes = coefficients[:, :, 0], coefficients[:, :, 1:]
        factors = _factors(angles.mT.astype(dtype, order="C"))
        left, right = (_products(factors[:, half]) for half in self._halves)
        sines = np.sin(moves).astype(dtype)[:, self._gates]
        matrix = (c0 + vecmat(sines, slopes)).reshape(*left.shape[:-1], -1)
        on_left = matrix @ right

        def pullback(d_outputs: Floats) -> tuple[Floats, Floats]:
            d_rows = d_outputs.mT.astype(dtype, order="C")[:, :, None]
            weighed = left * d_rows
            d_halves = _by_angles(weighed, on_left), _by_angles(right, matrix.mT @ weighed)
            d_angles = np.concatenate(d_halves, axis=2).reshape(n_models, -1, n_rows)
            d_sines = matvec(slopes, (weighed @ right.mT).reshape(c0.shape))
            d_moves = d_sines.reshape(n_models, -1) @ self._to_gates * np.cos(moves)
            return d_angles.mT @ self._to_uploads, d_moves

        return np.einsum("mopr,mopr->mro", left, on_left), pullback


def _ridge_inverse(products: Floats, targets: Floats, noise: float) -> Floats:
    """The matrix that takes products @ targets to the likeliest coefficients, under this noise.

    The more of the targets' mean square is noise, the more the coefficients shrink.
    """
    noise = max(noise, _LEAST_NOISE)
    signal = max(np.square(targets).mean() - noise, noise / len(targets))
    gram = products @ products.T + noise / signal * np.eye(len(products))
    return np.asarray(np.linalg.inv(gram), np.float64)


def _factors(angles: Floats) -> Floats:
    """From (…, rows) angles to their (…, 3, rows) factors: 1, the cosine and the sine."""
    factors = np.empty((*angles.shape[:-1], 3, angles.shape[-1]), angles.dtype)
    factors[..., 0, :], factors[..., 1, :], factors[..., 2, :] = 1, np.cos(angles), np.sin(angles)
    return factors


def _products(factors: Floats) -> Floats:
    """From the (…, k, 3, rows) factors of k angles to all their (…, 3ᵏ, rows) products."""
    *leading, count, _, n_rows = factors.shape
    products = factors[..., 0, :, :] if count else np.ones((*leading, 1, n_rows), factors.dtype)
    for angle in range(1, count):
        longer = products[..., :, None, :] * factors[..., angle, None, :, :]
        products = longer.reshape(*leading, -1, n_rows)
    return products


def _by_angles(products: Floats, d_products: Floats) -> Floats:
    """From derivatives by the (models, outputs, 3ᵏ, rows) products to those by their k angles."""
    turned = _turns(products.shape[2]) @ products[:, :, None]
    by_angles: Floats = np.einsum("mokpr,mopr->mokr", turned, d_products)
    return by_angles


@cache
def _turns(n_products: int) -> NDArray[Any]:
    """For each angle, the matrix that takes the products to their derivatives by it."""
    count, turn = round(np.log(n_products) / np.log(3)), [[0, 0, 0], [0, 0, -1], [0, 1, 0]]
    matrices = [
        reduce(np.kron, [np.eye(3**angle), turn, np.eye(3 ** (count - 1 - angle))])
        for angle in range(count)
    ]
    return np.array(matrices, np.float32).reshape(count, n_products, n_products)


def _listed(mask: Bools) -> Ints:
    """The marked columns of each row, padded to one length with unmarked ones."""
    return np.argsort(~mask, axis=1, kind="stable")[:, : mask.sum(axis=1).max()]


def _summing(index: Ints, size: int) -> NDArray[Any]:
    """The matrix that adds up a flattened array's entries by this index of theirs."""
    return np.eye(size, dtype=np.float32)[index.ravel()]
