"""The choices that ``protocol`` makes together: the head, the loss, the start and the shots."""

from dataclasses import dataclass
from typing import Literal

from qiskit_qnn.digests import stored_as
from qiskit_qnn.training.settings import BatchRule


@stored_as(
    "training.recipes.Recipe",
    "name binary_head label_smoothing starting_weights shot_rule batch_rule "
    "always_validates_every_step penalty_factors starts_at_class_shares",
)
@dataclass(frozen=True)
class Recipe:
    """The choices of one ``protocol``. A model stores them, so a later release can't alter them."""

    #: The value of ``protocol`` that selects it.
    name: str
    #: What a binary model's score is. "linear" is a linear map of all outputs, trained on
    #: cross-entropy. "offset" is the one output plus a bias, on the squared error against ±1.
    binary_head: Literal["linear", "offset"]
    #: The part of a target that goes to all classes alike, so that the loss stops rewarding
    #: confidence. ``predict_proba`` takes that part out again.
    label_smoothing: float
    #: "normal" is around the equator of the Bloch sphere, and "uniform" is in [0, 1).
    starting_weights: Literal["normal", "uniform"]
    #: "few" gives shifted circuits a few shots and outputs more. "equal" gives every circuit,
    #: in prediction too, the same number, and shifts one gate at a time.
    shot_rule: Literal["few", "equal"]
    batch_rule: BatchRule
    always_validates_every_step: bool
    #: How much of ``alpha`` falls on the features' slopes, the other gate angles and the head.
    penalty_factors: tuple[float, float, float]
    #: Whether a classifier's biases start at the logarithms of the classes' frequencies, or at 0.
    starts_at_class_shares: bool = False


RECIPES = {
    "default": Recipe(
        name="default",
        binary_head="linear",
        label_smoothing=0.0,
        starting_weights="normal",
        shot_rule="few",
        batch_rule="at most",
        always_validates_every_step=False,
        penalty_factors=(1.0, 0.3, 0.1),
        starts_at_class_shares=True,
    ),
    "textbook": Recipe(
        name="textbook",
        binary_head="offset",
        label_smoothing=0.1,
        starting_weights="uniform",
        shot_rule="equal",
        batch_rule="at least",
        always_validates_every_step=True,
        penalty_factors=(1.0, 0.3, 0.1),
    ),
}
