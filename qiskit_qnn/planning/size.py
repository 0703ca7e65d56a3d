"""Choosing a model's design: its size, scaling, penalty and starting slopes.

A new model is nearly linear, with the settings that suit a linear model of its table, unless a
race shows that a richer candidate predicts better. Each candidate has the user's own settings in
place of ours. Nothing here looks at the backend, the seed or the schedule.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn.circuits.amplitudes import qubits_for
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import CircuitError, ConfigError
from qiskit_qnn.model.architecture import RECIPES, Architecture, Recipe
from qiskit_qnn.model.data import Data, effective_count
from qiskit_qnn.model.scaling import Compression, Scaler, TargetScale, range_scaler
from qiskit_qnn.planning.folds import Sample, thinned
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.linear import LinearFit, Survey
from qiskit_qnn.planning.trials import Design, Race, is_quick_to_try, remembered
from qiskit_qnn.training.fitted import Setup, TrialResult

_NARROW, _WIDE, _WIDEST = 4, 6, 8
# Many classes get this share of a qubit each, up to the first limit. A linear model of them may
# need more, up to the second.
_QUBITS_PER_TARGET, _MOST_FOR_TARGETS, _MOST_QUBITS = 0.75, 12, 64
_FEWEST_ROWS, _MANY_ROWS = 8, 1000
_FLAT_SLOPES, _GENTLE_SLOPES = 0.1, 0.3
# Without some penalty, the random starting slopes would never die away.
_LEAST_ALPHA = 0.02
# How far the nearly linear model's angles spread, in radians. Less would be lost in shot noise.
_SMALL_ANGLE = 0.3
_ON_HEAD = 1e-4, 100.0
_K = 1.0
# Steep slopes find wavy boundaries in few features, but make noise of more than this many.
_MOST_FEATURES_FOR_STEEP_SLOPES = 32
_MOST_LAYERS_OF_GIVEN_WEIGHTS = 16

#: The rivals of the nearly linear model: (layers, whether it is wide, alpha, slopes).
_RICHER = [
    (2, False, 5.0, _GENTLE_SLOPES),
    (2, False, 1.0, _GENTLE_SLOPES),
    (2, True, 5.0, _GENTLE_SLOPES),
    (3, True, 3.0, _GENTLE_SLOPES),
    (4, False, 1.5, _GENTLE_SLOPES),
    (4, False, 0.03, 1.0),
    (6, False, 0.2, 1.0),
    (6, False, 0.05, 2.0),
]
#: The other encodings fix the width, and have no slopes. The first is the plainest.
_ENCODED_ONCE = [(layers, False, alpha, 0.0) for layers, alpha in product((2, 4), (2.0, 0.1))]


class _Candidate(NamedTuple):
    """A model to try: its size, its L2 penalty and the spread of its starting slopes."""

    n_layers: int
    n_qubits: int
    alpha: float
    initial_slopes: float
    #: The share of the penalty that falls on the head, if not the recipe's.
    on_head: float | None = None


class _Scaling(NamedTuple):
    """How a model sees the features and, in regression, the targets."""

    scaler: Scaler
    target_scale: TargetScale | None


def choose_design(keywords: Keywords, data: Data) -> Design:
    """Choose what the keywords leave open in a new model."""
    given, keywords = keywords, _with_implied(keywords, data, is_new=True)
    mild = _mild_candidate(keywords, data)
    sizes = keywords.n_qubits, keywords.n_layers, keywords.alpha, keywords.initial_slopes
    inputs = data.digest, _architecture(keywords, data, mild), keywords.feature_noise, *sizes
    candidate, scaling, trial = remembered(inputs, lambda: _choose(keywords, data))
    candidate = _sized_for_weights(candidate, keywords, data)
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
    noise, rows, targets = keywords.feature_noise, data.weighty, before.target_scale
    return Design(
        architecture,
        before.scaler.including(rows),
        targets and targets.including(rows.y, rows.weights, before.rows_seen.count),
        candidate.alpha,
        before.settings.feature_noise if noise is None else noise,
        candidate.initial_slopes,
        before.trial,
    )


def _choose(keywords: Keywords, data: Data) -> tuple[_Candidate, _Scaling, TrialResult | None]:
    """Choose the scaling, and then the candidate, by a race if one can be run."""
    weighty = data.weighty
    target_scale = TargetScale.of(weighty.y, weighty.weights) if data.classes is None else None
    rows, is_mixed = thinned(weighty), keywords.encoding == "reuploading"
    is_textbook = keywords.protocol == "textbook"
    if is_textbook and not is_mixed:
        scaling = _Scaling(_ranged(keywords, weighty, None), target_scale)
        return _mild_candidate(keywords, data), scaling, None

    inputs = weighty, rows, target_scale, is_mixed
    survey = remembered((data.digest, is_mixed), lambda: Survey.of(*inputs))
    scaling = _Scaling(survey.scaler, target_scale)
    if not is_mixed or keywords.feature_range is None:
        scaling = _Scaling(_ranged(keywords, weighty, survey.scaler.compression), target_scale)
    if is_textbook or len(rows.X) < _FEWEST_ROWS:
        return _mild_candidate(keywords, data), scaling, None

    sample = Sample.of(data, rows, survey.groups)
    listed = _candidates(keywords, data, sample, survey)
    designs = {_design(keywords, data, each, scaling): each for each in listed}
    (winner, *richer), result = designs, None
    if richer and is_quick_to_try(winner, rows.shape):
        entrants = [each for each in richer if is_quick_to_try(each, rows.shape)]
        winner, result = Race(sample, winner).winner(entrants)
    candidate = designs[winner]
    if candidate == listed[0] and candidate.on_head and scaling.scaler.reach:
        scaling = scaling._replace(scaler=scaling.scaler.with_room(rows.X, data.shape.targets))
    return candidate, scaling, result


def _ranged(keywords: Keywords, data: Data, compression: Compression | None) -> Scaler:
    """The scaler that ``feature_range`` asks for."""
    if keywords.feature_range is None:
        return Scaler.identity(data.shape.features)
    return range_scaler(data.X, keywords.feature_range, data.feature_names, compression)


def _design(keywords: Keywords, data: Data, candidate: _Candidate, scaling: _Scaling) -> Design:
    architecture, noise = _architecture(keywords, data, candidate), keywords.feature_noise or 0.0
    return Design(architecture, *scaling, candidate.alpha, noise, candidate.initial_slopes)


def _architecture(
    keywords: Keywords, data: Data, size: _Candidate, recipe: Recipe | None = None
) -> Architecture:
    """The architecture that the keywords describe, at this candidate's size."""
    recipe, shape = recipe or RECIPES[keywords.protocol], data.shape
    if size.on_head is not None:
        recipe = replace(recipe, penalty_factors=(*recipe.penalty_factors[:2], size.on_head))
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


def _candidates(keywords: Keywords, data: Data, sample: Sample, survey: Survey) -> list[_Candidate]:
    """List the distinct candidates, plainest first, with the user's settings in place of ours."""
    is_mixed, shape = keywords.encoding == "reuploading", data.shape
    narrow = _NARROW
    if data.classes is None or keywords.multiclass == "softmax":
        for_targets = min(_MOST_FOR_TARGETS, math.ceil(_QUBITS_PER_TARGET * shape.targets))
        narrow = max(narrow, for_targets, min(survey.linear.rank, _MOST_QUBITS) * is_mixed)
    wide = max(narrow, _WIDEST if shape.rows >= _MANY_ROWS else _WIDE)
    # Copies of a row, or a few heavy rows, can be learnt by heart as a small table can.
    caution = sample.redundancy * sample.rows_per_row
    has_many_features = shape.features > _MOST_FEATURES_FOR_STEEP_SLOPES
    listed = [
        _Candidate(layers, wide if is_wide else narrow, _rounded(alpha * caution), slopes)
        for layers, is_wide, alpha, slopes in (_RICHER if is_mixed else _ENCODED_ONCE)
        if slopes <= _GENTLE_SLOPES or not has_many_features
    ]
    if is_mixed:
        listed.insert(0, _nearly_linear(keywords, data, narrow, sample, survey.linear))
    return list(dict.fromkeys(_with_given_settings(keywords, data, each) for each in listed))


def _nearly_linear(
    keywords: Keywords, data: Data, n_qubits: int, sample: Sample, linear: LinearFit
) -> _Candidate:
    """The candidate whose angles stay small, and whose penalty acts as the linear model's does.

    Its scores' slopes are gain·W·A/√d, and the penalty is on |W|² + on_head·|A|². For given slopes
    that is least where the two are equal. So ``on_head`` sets how large the angles are, and with
    ``alpha`` how much the slopes shrink.
    """
    gain = _architecture(keywords, data, _mild_candidate(keywords, data)).head.gain
    root = math.sqrt(data.shape.features)
    on_head = float(np.clip((_SMALL_ANGLE**2 * gain * root * linear.steepness) ** 2, *_ON_HEAD))
    n_rows = sample.rows_per_row * len(sample.rows.X)
    alpha = max(_LEAST_ALPHA, _K * n_rows * linear.pressure * gain / root / math.sqrt(on_head))
    return _Candidate(2, n_qubits, _rounded(alpha), _FLAT_SLOPES, _rounded(on_head))


def _rounded(alpha: float) -> float:
    return float(f"{alpha:.3g}")


def _mild_candidate(keywords: Keywords, data: Data) -> _Candidate:
    """The fallback for when no trial can be made, with a penalty that lets it fit the rows."""
    slopes = min(1.0, max(_GENTLE_SLOPES, 6 / data.shape.features))
    # The penalty is divided by the rows, and a few rows must still be able to outweigh it.
    alpha = min(1.0, data.shape.rows / 2000)
    alpha *= round(data.shape.rows / effective_count(data.weights), 6)
    return _with_given_settings(keywords, data, _Candidate(3, _NARROW, alpha, slopes))


def _with_given_settings(keywords: Keywords, data: Data, listed: _Candidate) -> _Candidate:
    """Put the user's settings into a candidate."""
    is_reuploading = keywords.encoding == "reuploading"
    is_whole = isinstance(keywords.ansatz, QuantumCircuit) or keywords.ansatz == "qcnn"
    is_taken_as_written = is_whole and not is_reuploading
    slopes = listed.initial_slopes if keywords.initial_slopes is None else keywords.initial_slopes
    return _Candidate(
        keywords.n_layers or (1 if is_taken_as_written else listed.n_layers),
        _given_width(keywords, data) or max(listed.n_qubits, _fewest_qubits(keywords, data)),
        listed.alpha if keywords.alpha is None else keywords.alpha,
        slopes if is_reuploading else 0.0,
        listed.on_head if keywords.alpha is None else None,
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
