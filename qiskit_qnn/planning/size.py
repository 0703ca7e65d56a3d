"""Choosing a model's design: its size, scaling, penalty and starting slopes.

A new model's is the winner of a race among a few candidates, each with the user's own settings in
place of ours. Nothing here looks at the backend, the seed or the schedule.
"""

import math
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.circuits.amplitudes import qubits_for
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import CircuitError, ConfigError
from qiskit_qnn.model.architecture import RECIPES, Architecture, Recipe
from qiskit_qnn.model.data import Data
from qiskit_qnn.model.scaling import Compression, Scaler, TargetScale, range_scaler, standardiser
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.trials import Design, Race, remembered
from qiskit_qnn.training.fitted import Setup, TrialResult

_NARROW, _WIDE, _WIDEST, _MOST_QUBITS = 4, 6, 8, 12
_MANY_ROWS = 1000
_GENTLE_SLOPES = 0.3
# Steep slopes find wavy boundaries in few features, but make noise of more than this many.
_MOST_FEATURES_FOR_STEEP_SLOPES = 32
_MOST_LAYERS_OF_GIVEN_WEIGHTS = 16
# The widest circuit in a race, and a little over the work of a row through 8 qubits and 4 layers.
_MOST_RACED_QUBITS, _MOST_RACED_WORK = 9, 45_000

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


class _Candidate(NamedTuple):
    """A model to try: its size, its L2 penalty and the spread of its starting slopes."""

    n_layers: int
    n_qubits: int
    alpha: float
    initial_slopes: float


class _Scaling(NamedTuple):
    """How a model sees the features and, in regression, the targets."""

    scaler: Scaler
    target_scale: TargetScale | None


def choose_design(keywords: Keywords, data: Data, more_to_come: bool) -> Design:
    """Choose what the keywords leave open in a new model.

    ``more_to_come`` is true in ``partial_fit``, where later rows may differ from these.
    """
    given, keywords = keywords, _with_implied(keywords, data, is_new=True)
    mild = _mild_candidate(keywords, data)
    inputs = data.digest, _architecture(keywords, data, mild), keywords.feature_noise, more_to_come
    candidate, scaling, trial = remembered(
        (*inputs, *_candidates(keywords, data)), lambda: _choose(keywords, data, more_to_come)
    )
    candidate = _sized_for_weights(_widened(candidate, keywords, data), keywords, data)
    # The architecture records the keywords as they were given, and a warm start compares them.
    return replace(_design(given, data, candidate, scaling), trial=trial)


def continued_design(keywords: Keywords, data: Data, before: Setup) -> Design:
    """The design of a fitted model that trains on, with its scaling widened to hold these rows.

    The penalty and the noise may be changed. Any change to what the weights mean is refused.
    """
    implied, fitted = _with_implied(keywords, data, is_new=False), before.architecture
    candidate = _Candidate(
        keywords.n_layers or fitted.n_layers,
        _given_width(implied, data) or fitted.n_qubits,
        before.settings.alpha if keywords.alpha is None else keywords.alpha,
        before.initial_slopes,
    )
    # The model's own recipe holds, even if a later release has changed that of its protocol.
    recipe = fitted.recipe if fitted.recipe.name == keywords.protocol else None
    architecture = _architecture(keywords, data, candidate, recipe)
    _require_same_meaning(architecture, fitted)
    noise = keywords.feature_noise
    return Design(
        architecture,
        before.scaler.including(data),
        before.target_scale and before.target_scale.including(data.y),
        candidate.alpha,
        before.settings.feature_noise if noise is None else noise,
        candidate.initial_slopes,
        before.trial,
    )


def _choose(
    keywords: Keywords, data: Data, more_to_come: bool
) -> tuple[_Candidate, _Scaling, TrialResult | None]:
    """Choose the scaling and then the candidate, each by a race if one can be run."""
    scalings, listed = _scalings(keywords, data, more_to_come), _candidates(keywords, data)
    can_race = keywords.protocol != "textbook" and Race.has_enough_rows(data)
    entrants = [each for each in listed if can_race and _is_cheap(each, keywords, data)]
    if not entrants or len(listed) == len(scalings) == 1:
        return _mild_candidate(keywords, data), scalings[0], None

    @cache  # The race knows a design that it has tried by its identity.
    def design(candidate: _Candidate, scaling: int) -> Design:
        return _design(keywords, data, candidate, scalings[scaling])

    race, scaling = Race(data), 0
    if len(scalings) > 1:  # Scalings are compared on the least penalised small candidate.
        probes = [design(min(entrants), number) for number in range(len(scalings))]
        scaling = probes.index(race.leader(probes))
    designs = [design(candidate, scaling) for candidate in entrants]
    winner, result = race.winner(designs)
    return entrants[designs.index(winner)], scalings[scaling], result


def _design(keywords: Keywords, data: Data, candidate: _Candidate, scaling: _Scaling) -> Design:
    architecture, noise = _architecture(keywords, data, candidate), keywords.feature_noise or 0.0
    return Design(architecture, *scaling, candidate.alpha, noise, candidate.initial_slopes)


def _architecture(
    keywords: Keywords, data: Data, size: _Candidate, recipe: Recipe | None = None
) -> Architecture:
    """The architecture that the keywords describe, at this candidate's size."""
    recipe, shape = recipe or RECIPES[keywords.protocol], data.shape
    if keywords.label_smoothing is not None:
        recipe = replace(recipe, label_smoothing=keywords.label_smoothing)
    observables = None if keywords.observables is None else as_operators(keywords.observables)
    return Architecture(
        encoding=_own_copy("encoding", keywords.encoding, observables),
        ansatz=_own_copy("ansatz", keywords.ansatz, observables),
        feature_range=keywords.feature_range,
        n_features=shape.features,
        n_qubits=size.n_qubits,
        n_layers=size.n_layers,
        observables=observables,
        multiclass=None if shape.is_regression else keywords.multiclass,
        recipe=recipe,
        n_targets=shape.targets,
        input_params=keywords.input_params,
        tied_weights=keywords.tied_weights,
        head_kind=keywords.head,
    )


def _own_copy(role: str, part: Any, observables: list[SparsePauliOp] | None) -> Any:
    """Copy a circuit of the user's, so that their later edits don't change the model.

    One whose qubits a transpiler has moved is refused, unless the observables follow them.
    """
    if not isinstance(part, QuantumCircuit):
        return part
    if layout := part.layout:
        first, last = layout.initial_index_layout(filter_ancillas=True), layout.final_index_layout()
        is_in_place = first == last == list(range(part.num_qubits))
        if not (is_in_place or (observables and observables[0].num_qubits == part.num_qubits)):
            raise CircuitError(
                f"The {role} was transpiled for a device of {part.num_qubits} qubits. Pass the "
                f"circuit on {len(last)} qubits as it was before transpiling, and name the device "
                "in backend: the whole model is then laid out for it."
            )
    return part.copy()


def _with_implied(keywords: Keywords, data: Data, is_new: bool) -> Keywords:
    """Fill in the keywords that the encoding and ansatz imply, so that no trial chooses them."""
    implied: dict[str, Any] = {}
    if keywords.loads_amplitudes:
        implied["feature_range"] = None
    if keywords.ansatz is None and is_new:
        implied["n_layers"] = keywords.n_layers or 1
    if keywords.encoding == "amplitude" and not isinstance(keywords.ansatz, QuantumCircuit):
        implied["n_qubits"] = n_qubits = keywords.n_qubits or qubits_for(data.shape.features)
        if keywords.ansatz is None:
            implied["ansatz"] = QuantumCircuit(n_qubits)
    return replace(keywords, **implied)


def _candidates(keywords: Keywords, data: Data) -> list[_Candidate]:
    """List the distinct candidates for this table, with the user's settings in place of ours."""
    rows = _REUPLOADING if keywords.encoding == "reuploading" else _ENCODED_ONCE
    if data.shape.features > _MOST_FEATURES_FOR_STEEP_SLOPES:
        rows = [row for row in rows if row[-1] <= _GENTLE_SLOPES]
    wide = _WIDE
    if data.shape.rows >= _MANY_ROWS:  # They can pin down more weights, and pay for more trials.
        wide, rows = _WIDEST, [_LARGEST if row[:2] == (3, True) else row for row in rows]
    listed = [
        _with_given_settings(
            keywords, data, _Candidate(layers, wide if is_wide else _NARROW, alpha, slopes)
        )
        for layers, is_wide, alpha, slopes in rows
    ]
    return list(dict.fromkeys(listed))


def _mild_candidate(keywords: Keywords, data: Data) -> _Candidate:
    """The fallback for when no trial can be made, with a penalty that lets it fit the rows."""
    slopes = min(1.0, max(_GENTLE_SLOPES, 6 / data.shape.features))
    # The penalty is divided by the rows, and a few rows must still be able to outweigh it.
    alpha = min(1.0, data.shape.rows / 2000)
    return _with_given_settings(keywords, data, _Candidate(3, _NARROW, alpha, slopes))


def _with_given_settings(keywords: Keywords, data: Data, listed: _Candidate) -> _Candidate:
    """Put the user's settings into a candidate, and raise its penalty for unequal row weights."""
    is_reuploading = keywords.encoding == "reuploading"
    is_whole = isinstance(keywords.ansatz, QuantumCircuit) or keywords.ansatz == "qcnn"
    is_taken_as_written = is_whole and not is_reuploading
    slopes = listed.initial_slopes if keywords.initial_slopes is None else keywords.initial_slopes
    # Where a few rows carry most of the weight, they can be learnt by heart as a small table can.
    alpha = listed.alpha * round(data.shape.rows / data.effective_rows, 6)
    return _Candidate(
        keywords.n_layers or (1 if is_taken_as_written else listed.n_layers),
        _given_width(keywords, data) or max(listed.n_qubits, _fewest_qubits(keywords, data)),
        alpha if keywords.alpha is None else keywords.alpha,
        slopes if is_reuploading else 0.0,
    )


def _given_width(keywords: Keywords, data: Data) -> int | None:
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


def _widened(candidate: _Candidate, keywords: Keywords, data: Data) -> _Candidate:
    """The candidate with enough outputs for the head to tell many classes or targets apart.

    This comes after the trials, since they would take many times as long at that width.
    """
    if _given_width(keywords, data) or (
        data.classes is not None and keywords.multiclass != "softmax"
    ):
        return candidate
    needed = min(_MOST_QUBITS, math.ceil(0.75 * data.shape.targets))
    return candidate._replace(n_qubits=max(candidate.n_qubits, needed))


def _sized_for_weights(candidate: _Candidate, keywords: Keywords, data: Data) -> _Candidate:
    """Resize the candidate, if need be, so that it has as many weights as ``initial_weights``."""
    if keywords.initial_weights is None:
        return candidate
    given = _given_width(keywords, data)
    widths = [given] if given else [_NARROW, _WIDE, _WIDEST, *range(1, _MOST_QUBITS + 1)]
    depths = (
        [keywords.n_layers] if keywords.n_layers else range(1, _MOST_LAYERS_OF_GIVEN_WEIGHTS + 1)
    )
    for n_qubits, n_layers in [(candidate.n_qubits, candidate.n_layers), *product(widths, depths)]:
        resized = candidate._replace(n_qubits=n_qubits, n_layers=n_layers)
        sized = _architecture(keywords, data, resized)
        counts = product((1, sized.n_models), (sized.n_weights, sized.n_circuit_weights))
        if keywords.initial_weights.size in map(math.prod, counts):
            return resized
    return candidate


def _is_cheap(candidate: _Candidate, keywords: Keywords, data: Data) -> bool:
    """Whether the candidate's trials take no more than a few seconds."""
    if candidate.n_qubits > _MOST_RACED_QUBITS:
        return False
    architecture = _architecture(keywords, data, candidate)
    # Every weight takes a multiplication, and every gate one for each amplitude.
    on_weights = architecture.n_models * architecture.n_weights / 4
    if on_weights > _MOST_RACED_WORK:  # Even lowering it would be slow.
        return False
    n_gates = architecture.n_models * len(architecture.model.lowered.program.gates)
    return bool(on_weights + n_gates * 2**candidate.n_qubits <= _MOST_RACED_WORK)


def _scalings(keywords: Keywords, data: Data, more_to_come: bool) -> list[_Scaling]:
    """List the scalings to try: with and without compression of heavy tails.

    The first is the one to use if no trial can be made.
    """
    # Nothing is learnt about a constant column, so it is ignored unless later rows may vary it.
    constant_unit = 1.0 if more_to_come else np.inf
    of_features: list[Compression | None] = [None]
    of_targets: list[Compression | None] = [None]
    if keywords.protocol != "textbook" and (found := Compression.of(data.X)):
        # A class seldom depends on how far out a value lies, but a target may be linear in it.
        is_safer = data.classes is not None and keywords.encoding == "reuploading"
        of_features.insert(0 if is_safer else 1, found)
    if data.classes is None and (found := Compression.of(data.y.reshape(len(data.y), -1))):
        of_targets.append(found)

    scalings = []
    for features, targets in product(of_features, of_targets):
        target_scale = None
        if data.classes is None:
            target_scale = TargetScale.of(data.y, data.weights, targets)
            wanted = target_scale(data.y).reshape(len(data.y), -1)
        else:
            wanted = np.eye(len(data.classes))[data.y]
        if keywords.feature_range is None:
            scaler = Scaler.identity(data.shape.features)
        elif keywords.encoding == "reuploading":
            scaler = standardiser(data, wanted, constant_unit, features)
        else:
            names = data.feature_names
            scaler = range_scaler(data.X, keywords.feature_range, names, constant_unit, features)
        scalings.append(_Scaling(scaler, target_scale))
    return scalings


def _require_same_meaning(now: Architecture, before: Architecture) -> None:
    """Refuse to train on if the keywords no longer describe the fitted model."""
    if now.recipe.name == before.recipe.name:  # Only label_smoothing can differ, and it may.
        now = replace(now, recipe=before.recipe)
    if changed := now.differences(before):
        named = " and ".join(changed).replace("recipe", "protocol").replace("head_kind", "head")
        raise ConfigError(
            f"Training can't go on from the fitted model, because {named} changed. "
            "Change it back, or start anew with warm_start=False and fit."
        )
