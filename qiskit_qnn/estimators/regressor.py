"""``QNNRegressor``."""

from typing import Any, Self

from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from qiskit_qnn.arrays import Floats
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.training.fitted import Setup
from qiskit_qnn.training.keywords import Keywords


class QNNRegressor(RegressorMixin, BaseQNN):
    """A quantum neural network for one or several numeric targets, of any scale.

    It takes ``QNNClassifier``'s keywords, except ``head``, ``multiclass``, ``protocol``,
    ``class_weight`` and ``label_smoothing``. The loss is the squared error of the standardised
    targets, whose heavy tails are drawn in first if trials show that to predict better.
    ``budget_seconds`` and ``budget_shots`` plan this fit to spend at most so much; the entry's
    cap still holds above it. ``target_scaler_.inverse`` takes the head's scores to predictions.

    >>> import numpy as np
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> y = 1000 * np.sin(X[:, 0])
    >>> QNNRegressor(backend="exact", random_state=0).fit(X, y).score(X, y) > 0.99
    True
    """

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """One more epoch, on these rows. The first call fixes the scaling of X and y."""
        return self.run_fit(self.plan_fit(X, y, sample_weight, partial=True), X, y, sample_weight)

    def predict(self, X: ArrayLike) -> Floats:
        def rescaled(scores: Floats) -> Floats:
            scale = self._fitted.setup.target_scale
            assert scale is not None
            return scale.inverse(scores[0])

        return self._predict(X, rescaled)

    def _read_targets(
        self,
        y: NDArray[Any],
        weights: Floats,
        keywords: Keywords,
        previous: Setup | None,
        classes: Any,
    ) -> tuple[Floats, Floats, None]:
        return check_array(y, ensure_2d=False, dtype=float, input_name="y"), weights, None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
