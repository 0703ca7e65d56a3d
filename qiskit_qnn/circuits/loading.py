"""From a row of features to the state that it is encoded as, and the derivatives back to the row.

A simulator is handed the state itself. Any other backend gets the angles of the gates that
prepare it, which ``amplitudes.py`` describes. Rows may be complex, and a derivative by a complex
feature is that by its real part, plus i times that by its imaginary part.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import Parameter, ParameterExpression

from qiskit_qnn.arrays import Floats, as_reals
from qiskit_qnn.circuits.amplitudes import Tree, require_nonzero
from qiskit_qnn.circuits.angles import AngleMap, Trace
from qiskit_qnn.errors import CircuitError

#: Between these, a norm has lost no precision to squares that overflow or underflow.
LEAST_NORM, MOST_NORM = 1e-100, 1e100


class _NarrowMap(AngleMap):
    """Reads only the features that its expressions hold, since a state may have thousands."""

    def __init__(
        self,
        expressions: Sequence[ParameterExpression],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
    ) -> None:
        used = {parameter for expression in expressions for parameter in expression.parameters}
        self.columns = [column for column, feature in enumerate(inputs) if feature in used]
        super().__init__(expressions, [inputs[column] for column in self.columns], weights)
        self._width, self.affine_terms = len(inputs), None

    def of_gates(self, features: Floats, weights: Floats) -> Trace:
        return super().of_gates(features[..., self.columns], weights)

    def feature_gradient_by_row(self, trace: Trace, d_angles: Floats) -> Floats:
        gradient = np.zeros((*d_angles.shape[:-1], self._width))
        gradient[..., self.columns] = super().feature_gradient_by_row(trace, d_angles)
        return gradient


class _Amplitudes:
    """One preparation's amplitudes, before they are normalised, as a function of the features."""

    def __init__(self, amplitudes: Sequence[Any], inputs: Sequence[Parameter]) -> None:
        column_of = {feature: column for column, feature in enumerate(inputs)}
        constants = np.zeros(len(amplitudes), complex)
        plain, computed = dict[int, int](), dict[int, ParameterExpression]()
        for place, amplitude in enumerate(amplitudes):
            if isinstance(amplitude, Parameter) and amplitude in column_of:
                plain[place] = column_of[amplitude]
            elif not getattr(amplitude, "parameters", None):
                constants[place] = complex(amplitude)
            elif amplitude.parameters <= column_of.keys():
                computed[place] = amplitude
            else:
                raise CircuitError(
                    f"The amplitude {amplitude} holds a weight. Amplitudes may depend only "
                    "on features, so list its parameters in input_params."
                )
        self._constants = constants if constants.imag.any() else constants.real
        self._places, self._columns = np.array([[*plain], [*plain.values()]], np.intp)
        self.is_the_row = list(plain.values()) == list(range(len(inputs))) and (
            len(plain) == len(amplitudes)
        )
        self._computed = list(computed)
        self._map = _NarrowMap(list(computed.values()), inputs, [])
        #: The features that the amplitudes depend on.
        self.columns = [*plain.values(), *self._map.columns]
        #: If each amplitude is 0 or a feature as it stands: their places, and those features.
        self.copied = None if computed or constants.any() else (self._places, self._columns)

    def __call__(self, features: NDArray[Any]) -> tuple[NDArray[Any], Trace | None]:
        """Give the vectors, and the trace that ``pullback`` needs, unless they are the rows."""
        dtype = np.result_type(features, self._constants)
        if self.is_the_row:
            return features.astype(dtype, copy=False), None
        trace = self._map(features, np.zeros(0))
        vectors = np.tile(self._constants.astype(dtype), (*features.shape[:-1], 1))
        vectors[..., self._places] = features[..., self._columns]
        vectors[..., self._computed] = trace.angles
        return vectors, trace

    def pullback(self, trace: Trace | None, d_vectors: NDArray[Any]) -> NDArray[Any]:
        """Take each row's derivatives by the vectors to those by the features."""
        if trace is None:
            return d_vectors
        d_computed = d_vectors[..., self._computed].real
        gradient = self._map.feature_gradient_by_row(trace, d_computed).astype(d_vectors.dtype)
        np.add.at(gradient.T, self._columns, d_vectors[..., self._places].T)
        return gradient


class StateMap(_NarrowMap):
    """Writes each row's normalised state after its angles, for a program that loads it."""

    def __init__(
        self,
        expressions: Sequence[ParameterExpression],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        amplitudes: Sequence[Any],
    ) -> None:
        super().__init__(expressions, inputs, weights)
        self._amplitudes, self.n_angles = _Amplitudes(amplitudes, inputs), len(expressions)
        self.n_slots += 2 * len(amplitudes)
        #: As in ``_Amplitudes``, if no gate holds a feature.
        self.copied = None if self.columns else self._amplitudes.copied
        #: The gates' ``terms``, if they are affine in weights alone and each row is its own state.
        is_plain = self._amplitudes.is_the_row and not (self.columns or self._nonlinear)
        self.weight_terms = self.terms if is_plain else None

    def __call__(self, features: NDArray[Any], weights: Floats) -> Trace:
        trace, (vectors, inner) = self.of_gates(features, weights), self._amplitudes(features)
        rows = np.empty((*trace.angles.shape[:-1], self.n_slots))
        rows[..., : self.n_angles] = trace.angles
        norms = _normalise(vectors, out=rows[..., self.n_angles :].view(complex))
        rows.flags.writeable = False  # So the simulator needn't copy them.
        return trace._replace(angles=rows, loaded=(np.iscomplexobj(features), norms, inner))

    def weight_gradient(self, trace: Trace, d_angles: Floats) -> Floats:
        return super().weight_gradient(trace, d_angles[..., : self.n_angles])

    def weight_gradient_by_row(self, trace: Trace, d_angles: Floats) -> Floats:
        return super().weight_gradient_by_row(trace, d_angles[..., : self.n_angles])

    def feature_gradient_by_row(self, trace: Trace, d_angles: Floats) -> NDArray[Any]:
        is_complex, norms, inner = trace.loaded
        states = trace.angles[..., self.n_angles :]
        d_states = d_angles[..., self.n_angles :]
        # Lengthening a vector doesn't change its state.
        across = d_states - states * np.vecdot(states, d_states)[..., None]
        d_vectors = np.ascontiguousarray(across / norms).view(complex)
        gradient = self._amplitudes.pullback(inner, d_vectors if is_complex else d_vectors.real)
        through_gates = super().feature_gradient_by_row(trace, d_angles[..., : self.n_angles])
        return np.asarray(gradient + through_gates)


class TreeMap(_NarrowMap):
    """Computes the angles of each preparation's gates, and passes them on as more features."""

    def __init__(
        self,
        expressions: Sequence[ParameterExpression],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        trees: Sequence[Tree],
    ) -> None:
        angles = [angle for tree in trees for angle in tree.angles]
        probes = [probe for tree in trees for probe in tree.probes]
        super().__init__(expressions, [*inputs, *angles, *probes], weights)
        self._trees = [(tree, _Amplitudes(tree.amplitudes, inputs)) for tree in trees]
        self._n_probes = len(probes)
        # The probes measure the derivatives by the amplitudes, so the trees need no shifts.
        in_trees = set(angles)
        self.feature_slots -= {s for s, e in enumerate(expressions) if e.parameters <= in_trees}

    def of_gates(self, features: NDArray[Any], weights: Floats) -> Trace:
        angles = [tree.angles_of(amplitudes(features)[0]) for tree, amplitudes in self._trees]
        probes = np.zeros((*features.shape[:-1], self._n_probes))
        trace = super().of_gates(np.concatenate([features, *angles, probes], axis=-1), weights)
        return trace._replace(loaded=features.copy())

    def feature_gradient_by_row(self, trace: Trace, d_angles: Floats) -> NDArray[Any]:
        """Return each row's derivatives by the features: NaN for loaded ones, without probes."""
        d_columns, features = super().feature_gradient_by_row(trace, d_angles), trace.loaded
        gradient, start = d_columns[..., : features.shape[-1]], self._width - self._n_probes
        for tree, amplitudes in self._trees:
            if not tree.probes:
                gradient[..., amplitudes.columns] = np.nan
                continue
            (vectors, inner), stop = amplitudes(features), start + len(tree.probes)
            d_vectors = tree.gradient(vectors, d_columns[..., start:stop])
            gradient, start = gradient + amplitudes.pullback(inner, d_vectors), stop
        return gradient if np.iscomplexobj(features) else gradient.real


def _normalise(vectors: NDArray[Any], out: NDArray[Any]) -> Floats:
    """Write the vectors into ``out`` at unit length, and give their lengths."""
    with np.errstate(all="ignore"):
        norms: Floats = np.sqrt(np.vecdot(vectors, vectors).real)[..., None]
    if not ((norms > LEAST_NORM) & (norms < MOST_NORM)).all():
        require_nonzero(vectors)
        largest: Floats = np.abs(vectors).max(axis=-1, keepdims=True)
        return largest * _normalise(vectors / largest, out)
    if np.iscomplexobj(vectors):  # As pairs of reals, which NumPy multiplies far faster.
        vectors, out = as_reals(vectors), out.view(float)
    np.multiply(vectors, 1 / norms, out=out)
    return norms
