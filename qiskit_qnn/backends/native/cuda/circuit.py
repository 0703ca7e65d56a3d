"""A circuit's whole function on a GPU: from features and weights to outputs, and back.

Nothing is copied to the host but one flag, which says whether the angles are finite. If they
aren't, or if amplitudes are computed from the features, the host makes the angles or the error.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from qiskit_qnn.arrays import Ints
from qiskit_qnn.backends.native.cuda.card import Card, CardArray
from qiskit_qnn.backends.native.cuda.sums import Sums
from qiskit_qnn.backends.native.exact import AdjointEvaluator, AlikeCones, ConeEvaluator
from qiskit_qnn.backends.protocol import Evaluator
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.loading import LEAST_NORM, MOST_NORM, StateMap
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.outputs import PauliSums, Probabilities

#: From derivatives by a result to those by the features and by the weights, where they are wanted.
Pullback = Callable[[CardArray], tuple[CardArray, CardArray]]


class Simulator(Protocol):
    """``Kernel``'s two methods, for arrays on a card."""

    def forward_on(self, card: Card, angles: CardArray, keeps: bool) -> tuple[CardArray, Any]: ...

    def backward_on(
        self, card: Card, angles: CardArray, cotangents: CardArray, kept: Any
    ) -> CardArray: ...


class CardCircuit:
    """Joins the angle map, a simulator and any observables, which sum the terms into outputs."""

    def __init__(
        self,
        simulator: Simulator,
        angle_map: AngleMap,
        observables: PauliSums | Probabilities | None = None,
    ) -> None:
        self._simulator, self._map = simulator, angle_map
        self._angles: _Angles | _States | None = None
        if type(angle_map) is AngleMap:
            self._angles = _Angles(angle_map)
        elif isinstance(angle_map, StateMap) and angle_map.copied:
            self._angles = _States(angle_map, *angle_map.copied)
        self._to_outputs = self._to_values = None
        if isinstance(observables, PauliSums):
            # The offsets come first, as the coefficients of a term that is absent.
            matrix = np.vstack([observables.offsets, observables.coefficients])
            terms, outputs = matrix.nonzero()
            factors, is_term = matrix[terms, outputs], terms > 0
            self._to_outputs = Sums(matrix.shape[1], outputs, terms - 1, coefficients=factors)
            terms, outputs, factors = terms[is_term] - 1, outputs[is_term], factors[is_term]
            self._to_values = Sums(len(matrix) - 1, terms, outputs, coefficients=factors)

    def vjp(
        self, card: Card, X: CardArray, w: CardArray, *, inputs: bool, weights: bool
    ) -> tuple[CardArray, Pullback]:
        """Give the outputs of (rows, features), and a pullback to the inputs, the weights or both.

        ``w`` is one vector, or a row for each. Both arrays are kept, so they must not change.
        """
        made = self._angles(card, X, w, inputs, weights) if self._angles else None
        angles, chain_rule = made or _angles_on_host(self._map, card, X, w, inputs, weights)
        values, kept = self._simulator.forward_on(card, angles, inputs or weights)
        outputs = self._to_outputs(card, values) if self._to_outputs else values

        def pullback(d_outputs: CardArray) -> tuple[CardArray, CardArray]:
            d_values = self._to_values(card, d_outputs) if self._to_values else d_outputs
            return chain_rule(self._simulator.backward_on(card, angles, d_values, kept))

        return outputs, pullback


def card_circuit(evaluator: Evaluator, lowered: Lowered) -> CardCircuit:
    """Give the outputs' function for a circuit that a CUDA backend has compiled."""
    assert isinstance(evaluator, AdjointEvaluator | ConeEvaluator)
    if isinstance(evaluator, ConeEvaluator):
        simulator: Any = _Cones(evaluator.cones, lowered.angles.n_slots)
    else:
        simulator = evaluator.kernel
    return CardCircuit(simulator, lowered.angles, lowered.observables)


class _Angles:
    """An ``AngleMap`` as sums of products. Its nonlinear columns take CuPy's arrays as they are."""

    def __init__(self, angle_map: AngleMap) -> None:
        self._map, (places, factors) = angle_map, angle_map.terms
        slot, column, weight = places.T
        self._to_angles = Sums(angle_map.n_slots, slot, column, weight, factors)
        has = column >= 0
        self._to_columns = Sums(
            angle_map.n_factors, column[has], slot[has], weight[has], factors[has]
        )
        has = weight >= 0
        self._to_weights = Sums(
            angle_map.n_weights, weight[has], slot[has], column[has], factors[has]
        )

    def __call__(
        self, card: Card, X: CardArray, w: CardArray, inputs: bool, weights: bool
    ) -> tuple[CardArray, Pullback] | None:
        """Give the angles and their chain rule, or None if they aren't all real and finite."""
        if X.dtype.kind == "c":
            return None
        angle_map, n_features, columns = self._map, self._map.n_features, X
        tape_values = {}
        if angle_map.n_factors > n_features:
            columns = card.xp.empty((len(X), angle_map.n_factors))
            columns[:, :n_features] = X
            tape_values = angle_map.fill_nonlinear(columns, w if w.ndim > 1 else w[None])

        def chain_rule(d_angles: CardArray) -> tuple[CardArray, CardArray]:
            d_features = d_weights = None
            if inputs or tape_values:
                d_columns = self._to_columns(card, d_angles, w)
            if inputs:
                d_features = d_columns[:, :n_features].copy()
                angle_map.add_nonlinear_gradient(d_features, "feature", tape_values, d_columns)
            if weights:
                d_weights = self._to_weights(card, d_angles, columns)
                if tape_values:
                    angle_map.add_nonlinear_gradient(d_weights, "weight", tape_values, d_columns)
                d_weights = d_weights if w.ndim > 1 else d_weights.sum(axis=0)
            return d_features, d_weights

        angles = self._to_angles(card, columns, w)
        return (angles, chain_rule) if np.isfinite(angles).all() else None


class _States:
    """A ``StateMap`` that only copies features: ``columns[k]`` to the amplitude ``places[k]``."""

    def __init__(self, state_map: StateMap, places: Ints, columns: Ints) -> None:
        self._gates, self._first = _Angles(state_map), state_map.n_angles
        self._places, self._columns = places, columns
        self._size = state_map.n_slots - self._first
        each = np.arange(self._size)
        self._dot = Sums(1, 0 * each, each, each)
        self._copies: dict[tuple[int, int], tuple[Sums, Sums]] = {}

    def __call__(
        self, card: Card, X: CardArray, w: CardArray, inputs: bool, weights: bool
    ) -> tuple[CardArray, Pullback] | None:
        """As for ``_Angles``. It also gives None if a row's squares would over- or underflow."""
        numbers = X.view(np.float64)
        to_vectors, to_numbers = self._copying(X.shape[1], numbers.shape[1] // X.shape[1])
        vectors = to_vectors(card, numbers)
        norms = np.sqrt(self._dot(card, vectors))
        made = self._gates(card, card.xp.empty((len(X), 0)), w, False, weights)
        if not (made and ((norms > LEAST_NORM) & (norms < MOST_NORM)).all()):
            return None
        (angles, to_weights), states = made, vectors / norms
        angles[:, self._first :] = states

        def chain_rule(d_angles: CardArray) -> tuple[CardArray, CardArray]:
            d_features = None
            if inputs:  # Lengthening a vector doesn't change its state.
                d_states = d_angles[:, self._first :].copy()
                across = d_states - states * self._dot(card, states, d_states)
                d_features = to_numbers(card, across / norms).view(X.dtype)
            return d_features, to_weights(d_angles)[1]

        return angles, chain_rule

    def _copying(self, n_features: int, parts: int) -> tuple[Sums, Sums]:
        """The maps to the vectors and back, for features of one real number each, or of two."""
        if (n_features, parts) not in self._copies:
            places = (2 * self._places[:, None] + np.arange(parts)).ravel()
            columns = (parts * self._columns[:, None] + np.arange(parts)).ravel()
            there, back = (self._size, places, columns), (parts * n_features, columns, places)
            self._copies[n_features, parts] = Sums(*there), Sums(*back)
        return self._copies[n_features, parts]


def _angles_on_host(
    angle_map: AngleMap, card: Card, X: CardArray, w: CardArray, inputs: bool, weights: bool
) -> tuple[CardArray, Pullback]:
    trace = angle_map(card.download(X), card.download(w))

    def chain_rule(d_angles: CardArray) -> tuple[CardArray, CardArray]:
        on_host = card.download(d_angles)
        return (
            card.upload(angle_map.feature_gradient_by_row(trace, on_host)) if inputs else None,
            card.upload(angle_map.weight_gradient(trace, on_host)) if weights else None,
        )

    return card.upload(trace.angles), chain_rule


class _Cones:
    """Simulates the light cones of a ``ConeEvaluator`` on a card. Their states are never kept."""

    def __init__(self, cones: Sequence[AlikeCones], n_slots: int) -> None:
        self._cones = [_Alike(c.kernel, c.count, _taking(c.slots), _taking(c.terms)) for c in cones]
        slots = np.concatenate([alike.slots for alike in cones])
        terms = np.concatenate([alike.terms for alike in cones])
        self._to_values = Sums(len(terms), terms, np.arange(len(terms)))
        self._to_slots = Sums(n_slots, slots, np.arange(len(slots)))

    def forward_on(self, card: Card, angles: CardArray, keeps: bool) -> tuple[CardArray, None]:
        values = []
        for kernel, count, own_angles, _ in self._cones:
            own, _ = kernel.forward_on(card, _cut(own_angles(card, angles), count), False)
            values.append(own.reshape(len(angles), count * own.shape[1]))
        return self._to_values(card, card.xp.concatenate(values, axis=1)), None

    def backward_on(
        self, card: Card, angles: CardArray, cotangents: CardArray, kept: None
    ) -> CardArray:
        by_cone = []
        for kernel, count, own_angles, own_terms in self._cones:
            given = _cut(own_angles(card, angles), count), _cut(own_terms(card, cotangents), count)
            own = kernel.backward_on(card, *given, None)
            by_cone.append(own.reshape(len(angles), count * own.shape[1]))
        return self._to_slots(card, card.xp.concatenate(by_cone, axis=1))


class _Alike(NamedTuple):
    """Cones that have the same kernel, and what picks their slots and their terms from a row."""

    kernel: Any
    n_cones: int
    slots: Sums
    terms: Sums


def _taking(columns: Ints) -> Sums:
    return Sums(len(columns), np.arange(len(columns)), columns)


def _cut(array: CardArray, count: int) -> CardArray:
    """Cut each row into ``count`` rows."""
    return array.reshape(len(array) * count, array.shape[1] // count)
