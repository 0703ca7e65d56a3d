"""The angle map of a circuit that loads features into amplitudes."""

from collections.abc import Mapping, Sequence

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.angles import AngleMap, Trace
from qiskit_qnn.circuits.expressions import Terms
from qiskit_qnn.circuits.preparations import Loading, require_nonzero
from qiskit_qnn.circuits.rotation_tree import tree_angles, vector_gradient
from qiskit_qnn.errors import CircuitError


class AmplitudeAngleMap(AngleMap):
    """Computes each loading's angles from a row, and passes them on as more features.

    The columns are the features, then every loading's angles, then every loading's probes.
    """

    def __init__(
        self,
        expressions: Sequence[ParameterExpression],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        shorthands: Mapping[Parameter, Terms] | None,
        loadings: Sequence[Loading],
    ) -> None:
        angles = [angle for loading in loadings for angle in loading.angles]
        probes = [probe for loading in loadings for probe in loading.probes]
        super().__init__(expressions, [*inputs, *angles, *probes], weights, shorthands)
        self._amplitudes = [Amplitudes(loading.amplitudes, inputs) for loading in loadings]
        self._n_inputs, self._n_probes = len(inputs), len(probes)
        self.affine_terms = None
        # The probes measure the derivatives by the amplitudes, so the trees need no shifts.
        in_trees = set(angles)
        self.feature_slots -= {s for s, e in enumerate(expressions) if e.parameters <= in_trees}

    def __call__(self, features: Floats, weights: Floats) -> Trace:
        angles = [tree_angles(amplitudes(features)) for amplitudes in self._amplitudes]
        probes = np.zeros((*features.shape[:-1], self._n_probes))
        return super().__call__(np.concatenate([features, *angles, probes], axis=-1), weights)

    def feature_gradient_by_row(self, trace: Trace, d_angles: Floats) -> Floats:
        """Return each row's derivatives by the features: NaN for loaded ones, without probes."""
        d_columns = super().feature_gradient_by_row(trace, d_angles)
        features = trace.columns[..., 1 : 1 + self._n_inputs]
        gradient, start = d_columns[..., : self._n_inputs], self.n_features - self._n_probes
        for amplitudes in self._amplitudes:
            if not self._n_probes:
                gradient[..., amplitudes.columns] = np.nan
                continue
            stop = start + amplitudes.count - 1
            d_amplitudes = vector_gradient(amplitudes(features), d_columns[..., start:stop])
            gradient, start = gradient + amplitudes.pullback(features, d_amplitudes), stop
        return gradient


class Amplitudes:
    """The amplitudes of one loading, before they are normalised, as a function of the features."""

    def __init__(self, amplitudes: Sequence[object], inputs: Sequence[Parameter]) -> None:
        self.count, known = len(amplitudes), set(inputs)
        self._constants, varying = np.zeros(self.count), dict[int, ParameterExpression]()
        for place, amplitude in enumerate(amplitudes):
            if isinstance(amplitude, ParameterExpression) and amplitude.parameters:
                if not amplitude.parameters <= known:
                    raise CircuitError(
                        f"The amplitude {amplitude} holds a weight. Amplitudes may depend only "
                        "on features, so list its parameters in input_params."
                    )
                varying[place] = amplitude
            elif (number := complex(amplitude)).imag:  # type: ignore[call-overload]
                raise CircuitError(f"Amplitudes that hold features must be real, not {number}.")
            else:
                self._constants[place] = number.real
        used = {parameter for amplitude in varying.values() for parameter in amplitude.parameters}
        #: Those of the features that the amplitudes depend on.
        self.columns = [column for column, feature in enumerate(inputs) if feature in used]
        self._places, self._map = list(varying), AngleMap(list(varying.values()), inputs, [])

    def __call__(self, features: Floats) -> Floats:
        vectors = np.tile(self._constants, (*features.shape[:-1], 1))
        vectors[..., self._places] = self._map(features, np.zeros(0)).angles
        require_nonzero(vectors)
        return vectors

    def pullback(self, features: Floats, d_amplitudes: Floats) -> Floats:
        """From each row's derivatives by the amplitudes to those by the features."""
        trace = self._map(features, np.zeros(0))
        return self._map.feature_gradient_by_row(trace, d_amplitudes[..., self._places])
