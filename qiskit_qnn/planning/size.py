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

from qiskit_qnn.arrays import as_reals
from qiskit_qnn.circuits.amplitudes import qubits_for
from qiskit_qnn.circuits.dynamic import as_unitary, measured_qubits
from qiskit_qnn.circuits.outputs import as_operators
from qiskit_qnn.errors import CircuitError, ConfigError
from qiskit_qnn.model.architecture import RECIPES, Architecture, Recipe
from qiskit_qnn.model.data import Data, effective_count
from qiskit_qnn.model.scaling import Scaler, TargetScale, range_scaler
from qiskit_qnn.planning.folds import Sample, groups_of_copies, thinned
from qiskit_qnn.planning.keywords import Keywords
from qiskit_qnn.planning.linear import LinearFit, Survey, scaled_targets
from qiskit_qnn.planning.trials import Design, Race, is_quick_to_try, remembered
from qiskit_qnn.training.fitted import Setup, TrialResult

_NARROW, _WIDE, _WIDEST = 4, 8, 16
# The widest circuit grows by up to this factor for a table that is larger than the race's sample.
_MOST_GROWTH = 1.5
_NEARLY_PERFECT, _MANY_ROWS = 0.985, 2500
# Many classes get this share of a qubit each, up to the first limit. A linear model of them may
# need more, up to the second.
_QUBITS_PER_TARGET, _MOST_FOR_TARGETS, _MOST_QUBITS = 0.75, 12, 64
_FEWEST_ROWS, _MOST_ROWS_OF_A_TRUTH_TABLE = 5, 64
_FLAT_SLOPES, _GENTLE_SLOPES = 0.1, 0.3
# Without some penalty, the random starting slopes would never die away.
_LEAST_ALPHA = 0.02
# In regression it is at least this multiple of the noise's variance. The head's share falls to make
# up for that, but only by the square of this factor, since the angles shrink with it.
_ALPHA_PER_NOISE, _MOST_SHIFT_FROM_HEAD = 30.0, 4.0
# How far the nearly linear model's angles spread, in radians. Less would be lost in shot noise.
_SMALL_ANGLE = 0.2
# The limits of its head's share of the penalty, and the factor that keeps products of features out.
_ON_HEAD, _ON_LATER_SLOPES = (1e-4, 100.0), 100.0
# Steep slopes find wavy boundaries in few features, but make noise of more than this many.
_MOST_FEATURES_FOR_STEEP_SLOPES = 32
_MOST_LAYERS_OF_GIVEN_WEIGHTS = 16
# A scale that grows by more than this factor leaves the weights far from where they should be.
_OUTGROWN = 1.2


class _Candidate(NamedTuple):
    """A model to try: its size, its L2 penalty and the spread of its starting slopes."""

    n_layers: int
    n_qubits: int
    alpha: float
    initial_slopes: float
    #: The share of the penalty that falls on the head. Only the nearly linear model has its own.
    on_head: float | None = None


#: The rivals of the nearly linear model, from gentle curves to very wavy ones.
_RICHER = [
    _Candidate(2, _NARROW, 1.0, _GENTLE_SLOPES),
    _Candidate(2, _WIDE, 4.0, _GENTLE_SLOPES),
    _Candidate(2, _WIDE, 0.1, 1.5),
    _Candidate(4, _NARROW, 1.5, _GENTLE_SLOPES),
    _Candidate(4, _NARROW, 0.03, 1.0),
    _Candidate(6, _NARROW, 0.2, 1.0),
    _Candidate(6, _NARROW, 0.05, 2.0),
]
#: Those that join in once the data has proved not to be linear, or has rows to spare.
_WIDER = [
    _Candidate(2, _WIDEST, 2.0, _GENTLE_SLOPES),
    _Candidate(2, _WIDEST, 0.3, 1.0),
]
#: The other encodings fix the width, and have no slopes. The first is the plainest.
_ENCODED_ONCE = [
    _Candidate(layers, _NARROW, alpha, 0.0) for layers in (2, 4) for alpha in (2.0, 0.1)
]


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

    Layers may be added, and the penalty and the noise changed. Any change to what the weights mean
    is refused.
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


def has_outgrown(design: Design, before: Setup) -> bool:
    """Whether a fitted model must learn anew: it has new layers, or a far wider scaling."""
    if design.architecture.n_layers > before.architecture.n_layers:
        return True
    scales = [(design.scaler.unit, before.scaler.unit)]
    if design.target_scale and before.target_scale:
        scales.append((design.target_scale.deviation, before.target_scale.deviation))
    return any(((now < then) | (now > _OUTGROWN * then)).any() for now, then in scales)


def _choose(keywords: Keywords, data: Data) -> tuple[_Candidate, _Scaling, TrialResult | None]:
    """Choose the scaling, and then the candidate, by a race if one can be run."""
    weighty, is_mixed = data.weighty, keywords.encoding == "reuploading"
    is_textbook, is_scaled = keywords.protocol == "textbook", keywords.feature_range is not None
    target_scale = TargetScale.of(weighty.y, weighty.weights) if data.classes is None else None
    rows, survey = thinned(weighty), None
    if is_mixed or (is_scaled and not is_textbook):
        inputs = weighty, rows, target_scale, is_mixed
        survey = remembered((data.digest, is_mixed), lambda: Survey.of(*inputs))
    scaling = _Scaling(_scaler(keywords, weighty, survey), target_scale)
    if is_textbook or len(rows.X) < _FEWEST_ROWS or _is_truth_table(rows):
        return _mild_candidate(keywords, data), scaling, None

    targets = scaled_targets(rows, target_scale)
    groups = survey.groups if survey else groups_of_copies(rows, as_reals(rows.X), targets)
    sample = Sample.of(data, rows, groups)
    candidate, scaler, result = _race(keywords, data, sample, survey if is_mixed else None, scaling)
    if candidate.on_head and scaler.reach:
        scaler = scaler.with_room(rows.X, data.shape.targets)
    return candidate, scaling._replace(scaler=scaler), result


def _race(
    keywords: Keywords, data: Data, sample: Sample, survey: Survey | None, scaling: _Scaling
) -> tuple[_Candidate, Scaler, TrialResult | None]:
    """Race the candidates. Wider ones are tried if a richer one wins, or on a large table."""
    candidates: dict[Design, _Candidate] = {}
    linear = survey.linear if survey else None

    def entered(listed: list[_Candidate]) -> list[Design]:
        for each in (_with_given_settings(keywords, data, each) for each in listed):
            if each not in candidates.values():
                candidates[_design(keywords, data, each, scaling)] = each
        return [each for each in candidates if is_quick_to_try(each, sample.rows.shape)]

    rank = min(linear.rank, _MOST_QUBITS) if linear else 0
    # Curved outputs tell classes apart with fewer qubits than straight ones need.
    curved = rank if data.classes is None else math.ceil(_QUBITS_PER_TARGET * rank)
    narrow = _least_width(keywords, data, curved)
    listed = _listed(_RICHER if linear else _ENCODED_ONCE, data, narrow, sample)
    if linear:
        n_qubits = _least_width(keywords, data, rank)
        listed.insert(0, _nearly_linear(keywords, data, n_qubits, sample, linear))
    entrants, plainest = entered(listed), next(iter(candidates))
    if len(candidates) == 1 or plainest not in entrants:
        return candidates[plainest], scaling.scaler, None
    race = Race(sample, plainest)
    winner, result = race.winner(entrants)
    candidate = candidates[winner]
    if linear and (winner is not plainest or sample.is_small) and _may_need_width(data, result):
        winner, result = race.winner(entered(_listed(_WIDER, data, narrow, sample)))
        candidate = _widened(candidates[winner], keywords, data, sample)
    # A linear model chose how to treat heavy tails, and this table has proved not to be linear.
    if winner is not plainest and survey and survey.other_scaler and winner.scaler is survey.scaler:
        winner, result = race.winner([winner, replace(winner, scaler=survey.other_scaler)])
    return candidate, winner.scaler, result


def _is_truth_table(rows: Data) -> bool:
    """Whether the rows are each pattern of a few bits, once. Then there is nothing to predict."""
    n_rows, n_features = rows.X.shape
    if rows.classes is None or n_rows != 2**n_features or n_rows > _MOST_ROWS_OF_A_TRUTH_TABLE:
        return False
    is_binary = all(len(np.unique(column)) == 2 for column in rows.X.T)
    return is_binary and len(np.unique(rows.X, axis=0)) == n_rows


def _scaler(keywords: Keywords, data: Data, survey: Survey | None) -> Scaler:
    """The scaler that the encoding and ``feature_range`` ask for."""
    if keywords.feature_range is None:
        return Scaler.identity(data.shape.features)
    if survey and keywords.encoding == "reuploading":
        return survey.scaler
    compression = survey.scaler.compression if survey else None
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
        factors = (*recipe.penalty_factors[:2], size.on_head)
        recipe = replace(recipe, penalty_factors=factors, on_later_slopes=_ON_LATER_SLOPES)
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
    return as_unitary(part).copy()


def _with_implied(keywords: Keywords, data: Data, is_new: bool) -> Keywords:
    """Fill in the keywords that the encoding and ansatz imply, so that no trial chooses them."""
    implied: dict[str, Any] = {}
    if keywords.loads_amplitudes:
        implied["feature_range"] = None
    # An ansatz that measures can't be repeated.
    measures = isinstance(keywords.ansatz, QuantumCircuit) and measured_qubits(keywords.ansatz)
    if (keywords.ansatz is None or measures) and is_new:
        implied["n_layers"] = keywords.n_layers or 1
    if keywords.encoding == "amplitude" and not isinstance(keywords.ansatz, QuantumCircuit):
        implied["n_qubits"] = n_qubits = keywords.n_qubits or qubits_for(data.shape.features)
        if keywords.ansatz is None:
            implied["ansatz"] = QuantumCircuit(n_qubits)
    return replace(keywords, **implied)


def _least_width(keywords: Keywords, data: Data, n_outputs: int) -> int:
    """The least width with that many outputs, and enough for the head to tell all classes apart."""
    if data.classes is not None and keywords.multiclass != "softmax":
        return _NARROW
    for_targets = min(_MOST_FOR_TARGETS, math.ceil(_QUBITS_PER_TARGET * data.shape.targets))
    return max(_NARROW, for_targets, n_outputs)


def _may_need_width(data: Data, result: TrialResult) -> bool:
    """Whether errors remain, there are directions for more qubits to see, and rows to find them."""
    rows, features = data.shape.rows, data.shape.features
    has_rows = features <= _MOST_FEATURES_FOR_STEEP_SLOPES or rows >= _MANY_ROWS
    return result.score < _NEARLY_PERFECT and features > _NARROW and has_rows


def _listed(table: list[_Candidate], data: Data, narrow: int, sample: Sample) -> list[_Candidate]:
    """The candidates of a table that suit these rows, at least ``narrow`` qubits wide."""
    # Copies of a row, or a few heavy rows, can be learnt by heart as a small table can.
    caution = sample.redundancy * sample.rows_per_row
    has_many_features = data.shape.features > _MOST_FEATURES_FOR_STEEP_SLOPES
    return [
        each._replace(n_qubits=max(narrow, each.n_qubits), alpha=_rounded(caution * each.alpha))
        for each in table
        if not (has_many_features and each.initial_slopes > _GENTLE_SLOPES)
        if not ((has_many_features or narrow > _WIDE) and each.n_layers > 2 and each.initial_slopes)
    ]


def _widened(candidate: _Candidate, keywords: Keywords, data: Data, sample: Sample) -> _Candidate:
    """The winner for the whole table. If width won on a sample, more rows can pin down more."""
    if candidate.n_qubits < _WIDEST or candidate.on_head or _given_width(keywords, data):
        return candidate
    growth = min(_MOST_GROWTH, math.sqrt(data.shape.rows / len(sample.rows.X)))
    return candidate._replace(n_qubits=max(candidate.n_qubits, round(growth * _WIDEST)))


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
    alpha = max(_LEAST_ALPHA, n_rows * linear.pressure * gain / root / math.sqrt(on_head))
    if data.classes is None:
        # Under a weak penalty the angles would grow, to learn the noise that a line leaves over.
        noise = min(linear.loss, 1.0) / data.shape.targets * sample.redundancy * sample.rows_per_row
        stiffer = max(1.0, _ALPHA_PER_NOISE * noise / alpha)
        alpha, on_head = stiffer * alpha, on_head / min(stiffer, _MOST_SHIFT_FROM_HEAD) ** 2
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
    """Resize the candidate, if need be, to match ``initial_weights`` or a ``frozen`` mask."""
    by_weight = keywords.frozen if keywords.initial_weights is None else keywords.initial_weights
    if not isinstance(by_weight, np.ndarray):
        return candidate
    given = _given_width(keywords, data)
    widths = [given] if given else [_NARROW, 6, _WIDE, *range(1, _MOST_QUBITS + 1)]
    depths = (
        [keywords.n_layers] if keywords.n_layers else range(1, _MOST_LAYERS_OF_GIVEN_WEIGHTS + 1)
    )
    for n_qubits, n_layers in [(candidate.n_qubits, candidate.n_layers), *product(widths, depths)]:
        resized = candidate._replace(n_qubits=n_qubits, n_layers=n_layers)
        sized = _architecture(keywords, data, resized)
        counts = product((1, sized.n_models), (sized.n_weights, sized.n_circuit_weights))
        if by_weight.size in map(math.prod, counts):
            return resized
    return candidate


def _require_same_meaning(now: Architecture, before: Architecture) -> None:
    """Refuse to train on if the keywords no longer describe the fitted model."""
    if now.recipe.name == before.recipe.name:  # Only label_smoothing can differ, and it may.
        now = replace(now, recipe=before.recipe)
    now = replace(now, n_layers=min(now.n_layers, before.n_layers))
    if changed := now.differences(before):
        named = " and ".join(changed).replace("recipe", "protocol").replace("head_kind", "head")
        raise ConfigError(
            f"Training can't go on from the fitted model, because {named} changed. "
            "Change it back, or start anew with warm_start=False and fit."
        )
