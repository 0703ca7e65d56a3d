"""What a user may put into a fit: a loss, an optimizer, a learning rate's function, frozen weights.

A model file holds no code, so these come from the keywords in every call, even one that resumes.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.losses import (
    CrossEntropy,
    Hinge,
    Huber,
    Logistic,
    Loss,
    OnProbabilities,
    ProbabilityCrossEntropy,
    SquaredError,
)
from qiskit_qnn.model.architecture import Architecture
from qiskit_qnn.model.data import Data
from qiskit_qnn.notices import notify
from qiskit_qnn.planning.keywords import CODE_KEYWORDS, Keywords, is_left_out
from qiskit_qnn.training.optimizers.protocol import Optimizer, RateFunction
from qiskit_qnn.training.problem import Controls

# A loss's derivatives are checked on this many made-up rows, by central differences.
_CHECKED_ROWS, _DIFFERENCE = 16, 1e-6


def require_code(keywords: Keywords) -> None:
    """Refuse to train a loaded model whose own loss, optimizer or rate hasn't been given again."""
    for name in CODE_KEYWORDS:
        if is_left_out(value := getattr(keywords, name)):
            raise ConfigError(
                f"This model's {name} is {value}: a model file holds no code. To train it, give "
                f"that again with set_params({name}=…), or {name}=None for the default."
            )


def controls_of(
    keywords: Keywords, architecture: Architecture, validation: Data | None
) -> Controls:
    """Work out the keywords' controls for this architecture.

    The user's objects are copied, so that one which changes itself still identifies its run.
    """
    optimizer, rate = keywords.optimizer, keywords.learning_rate
    return Controls(
        optimizer=copy(optimizer) if isinstance(optimizer, Optimizer) else None,
        loss=_loss(keywords.loss, architecture),
        rate_at=rate if isinstance(rate, RateFunction) else None,
        frozen=None if keywords.frozen is None else _mask(keywords.frozen, architecture),
        validation=validation,
    )


@dataclass(frozen=True)
class _Guarded(Loss):
    """Calls a user's loss on copies, which it may change, and keeps its result finite."""

    loss: Loss
    is_of_probabilities: bool

    def with_gradient(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        if not self.is_of_probabilities:
            return self.loss.with_gradient(scores.copy(), targets.copy())
        # A padding row's probabilities are 0, and measured ones can be less. Where the loss isn't
        # finite, extend it along its tangent at the floor, and penalise what is negative.
        with np.errstate(divide="ignore", invalid="ignore"):
            losses, slopes = self.loss.with_gradient(scores.copy(), targets.copy())
            is_finite = np.isfinite(losses + slopes.sum(axis=-1))[..., None]
        if is_finite.all():
            return losses, slopes
        floor = ProbabilityCrossEntropy.FLOOR
        held = np.where(is_finite, scores, scores.clip(floor, 1 - floor))
        losses, slopes = self.loss.with_gradient(held.copy(), targets.copy())
        negative = np.minimum(scores, 0) * ~is_finite
        beyond = np.vecdot(slopes, scores - held) + np.vecdot(negative, negative) / floor
        return losses + beyond, slopes + 2 * negative / floor


def _loss(given: str | Loss | None, architecture: Architecture) -> Loss | None:
    if given is None:
        return None
    is_regression, is_signed = architecture.multiclass is None, architecture.reads_one_output
    if isinstance(given, Loss):
        needs_classes = isinstance(given, CrossEntropy | ProbabilityCrossEntropy | OnProbabilities)
        if (
            (needs_classes and (is_regression or is_signed))
            or (isinstance(given, Hinge) and is_regression)
            or (isinstance(given, Logistic) and not is_signed)
        ):
            raise ConfigError(
                f"loss={given!r} is for another kind of scores than this model's. A loss that you "
                "give by its name, such as 'log_loss' or 'squared_error', takes the right form."
            )
        return _Guarded(copy(given), architecture.head_kind == "bitstrings")
    if given in ("squared_error", "huber"):
        loss = Huber() if given == "huber" else SquaredError()
        has_logits = architecture.head_kind == "linear" and not is_signed
        return OnProbabilities(loss) if has_logits and not is_regression else loss
    if is_regression:
        raise ConfigError(
            f"loss={given!r} is for classes. A regressor takes 'squared_error', 'huber' or a Loss."
        )
    if given == "hinge":
        return Hinge()
    return Logistic() if is_signed else architecture.loss


def check_loss(loss: Loss, targets: Any) -> None:
    """Try a loss on made-up scores for some of these (models, rows, scores) targets.

    Results of the wrong shape are refused, before they could broadcast or a job is paid for. Wrong
    derivatives get a notice only, because some methods use them on purpose.
    """
    assert isinstance(loss, _Guarded)
    loss = loss.loss
    name, targets = type(loss).__name__, targets[:, :_CHECKED_ROWS]
    scores = np.random.default_rng(0).uniform(0.05, 0.95, targets.shape)
    result = loss.with_gradient(scores.copy(), targets.copy())
    shapes = [np.shape(each) for each in result] if isinstance(result, tuple) else "one array"
    if shapes != [scores.shape[:-1], scores.shape]:
        raise ConfigError(
            f"{name}.with_gradient must return each row's loss and its derivatives. For scores of "
            f"the shape {scores.shape}, they have the shapes {scores.shape[:-1]} and "
            f"{scores.shape}, but it returned {shapes}."
        )
    direction = np.random.default_rng(1).normal(size=scores.shape)
    above, below = (
        loss.with_gradient(scores + shift * direction, targets.copy())[0]
        for shift in (_DIFFERENCE, -_DIFFERENCE)
    )
    slopes = (above - below) / (2 * _DIFFERENCE)
    if not np.allclose(np.vecdot(result[1], direction), slopes, rtol=1e-3, atol=1e-3):
        notify(f"The derivatives from {name}.with_gradient aren't those of the losses from it.")


def _mask(frozen: Bools | Iterable[str], architecture: Architecture) -> Bools:
    """Turn ``frozen`` into a mask over one model's weights."""
    n_all, n_circuit = architecture.n_weights, architecture.n_circuit_weights
    mask = np.zeros(n_all, bool)
    if not isinstance(frozen, np.ndarray):
        places = _places_by_name(architecture)
        for name in frozen:
            if name not in places:
                raise ConfigError(
                    f"frozen names {name!r}, which isn't a weight of this model. It takes the "
                    "parameters of your circuits or of circuit_, 'circuit', 'head', or a mask."
                )
            mask[places[name]] = True
    elif len(frozen) in (n_all, n_circuit):
        mask[: len(frozen)] = frozen
    else:
        raise ConfigError(
            f"frozen must have {n_all} entries, one for each in a row of weights_, or {n_circuit} "
            f"for the circuit's weights alone. It has {len(frozen)}."
        )
    if mask.all():
        raise ConfigError("All the weights are frozen, so there is nothing to train.")
    return mask


def _places_by_name(architecture: Architecture) -> dict[str, Any]:
    """Give the places in a row of ``weights_`` that each name in ``frozen`` stands for."""
    n_circuit = architecture.n_circuit_weights
    parts = {"circuit": slice(n_circuit), "head": slice(n_circuit, None)}
    own = architecture.assembly.places_of_parameters()
    # A user's vector that is called w hides that of ``circuit_``.
    has_w = any(name.startswith("w[") for name in own)
    return parts | ({} if has_w else {f"w[{k}]": k for k in range(n_circuit)}) | own
