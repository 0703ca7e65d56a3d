"""How a fit trains, with nothing left to choose."""

import math
from dataclasses import dataclass
from typing import Literal

from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.digests import stored_as

#: Whether an epoch's near-equal batches hold at most ``batch_size`` rows, or at least that many.
BatchRule = Literal["at most", "at least"]


@stored_as(
    "training.settings.Settings",
    "optimizer learning_rate final_rate_fraction momentum batch_size batch_rule epochs "
    "max_steps shots output_shots validation_fraction validates_every_step patience alpha "
    "feature_noise groups_shifts budget_seconds budget_shots batch_fraction",
)
@dataclass(frozen=True)
class Settings:
    """A fit's resolved training settings. They are stored, so a resumed fit keeps its own."""

    optimizer: str
    learning_rate: float
    #: The fraction of the rate that is left at the last step. At 1, the rate is constant.
    final_rate_fraction: float
    momentum: float
    batch_size: int
    batch_rule: BatchRule
    #: Training ends at whichever of these two is set and comes first.
    epochs: int | None
    max_steps: int | None
    #: Shots for a shifted circuit, and for a row's outputs. Both are 0 on an exact backend.
    shots: int
    output_shots: int
    validation_fraction: float
    #: If not, validation is spaced out so that it takes no more rows than training does.
    validates_every_step: bool
    #: The epochs without progress after which a model stops.
    patience: int | None
    alpha: float
    #: The standard deviation of the noise that a batch's scaled features get.
    feature_noise: float
    #: Whether several gates may be shifted in one circuit. A run's jobs depend on it.
    groups_shifts: bool = True
    #: The most that the fit may spend.
    budget_seconds: float | None = None
    budget_shots: int | None = None
    #: The fraction of all rows seen that a batch holds. Gauss-Newton takes shorter steps below 1.
    batch_fraction: float = 1.0

    def is_past_budget(self, usage: Usage) -> bool:
        """Whether ``usage`` is more than the fit may spend."""
        seconds, shots = self.budget_seconds or math.inf, self.budget_shots or math.inf
        return usage.qpu_seconds > seconds or usage.shots > shots
