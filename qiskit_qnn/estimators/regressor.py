"""``QNNRegressor``."""

from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from qiskit_qnn.arrays import Floats
from qiskit_qnn.digests import stored_as
from qiskit_qnn.estimators.base import SHARED_ATTRIBUTES, BaseQNN
from qiskit_qnn.planning.keywords import STORED_KEYWORDS, Keywords, SharedKeywords, parameters_help
from qiskit_qnn.training.fitted import Setup


@stored_as("estimators.regressor.QNNRegressor", STORED_KEYWORDS)
@dataclass(kw_only=True, eq=False, repr=False, match_args=False)
class QNNRegressor(RegressorMixin, BaseQNN):
    __doc__ = f"""A quantum neural network regressor, for one or several targets of any scale.

    Features enter a small parameterized circuit, and a linear head turns its expectation values
    into predictions. The loss is the squared error of the standardised targets. So it predicts
    their mean, however skewed they are.

    A setting that you leave out is chosen at ``fit``, and can be read afterwards with a trailing
    underscore, as ``n_qubits_``. The size, ``alpha`` and ``initial_slopes`` are chosen by short
    simulated trials inside the training rows, which cost no jobs.

    Parameters
    ----------
    {parameters_help(SharedKeywords)}

    Attributes
    ----------
    {SHARED_ATTRIBUTES}
    target_scaler_ : TargetScale
        The scaling of the targets: ``target_scaler_.inverse(scores)`` gives the predictions.

    Examples
    --------
    >>> import numpy as np
    >>> from qiskit_qnn import QNNRegressor
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> y = 1000 * np.sin(X[:, 0])
    >>> QNNRegressor(backend="exact", random_state=0).fit(X, y).score(X, y) > 0.99
    True
    """

    _public_name = "qiskit_qnn:QNNRegressor"

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train for one more epoch on these rows. The first call fixes the scaling of X and y.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            A batch of training rows.
        y : array-like of shape (rows,) or (rows, targets)
            Their targets.
        sample_weight : array-like of shape (rows,), optional
            How much each row counts in the loss. By default, all count alike.

        Returns
        -------
        self
            The estimator, trained further.

        Examples
        --------
        >>> from qiskit_qnn import QNNRegressor
        >>> model, X, y = QNNRegressor(backend="exact"), [[0.0], [1.0]], [10.0, 20.0]
        >>> model.partial_fit(X, y).partial_fit(X, y).n_iter_
        2
        """
        return self._run_fit(self._plan_fit(X, y, sample_weight, partial=True), X, y, sample_weight)

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict each row's targets.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The rows, with the columns that ``fit`` was given.
        return_std : bool, default=False
            Also give the standard errors from shots, which take no more shots.

        Returns
        -------
        predictions : ndarray of shape (rows,) or (rows, targets)
            The predictions, in the units and the shape of the ``y`` that ``fit`` was given.
        std : ndarray of the same shape
            Only with ``return_std``. It is 0 on an exact backend.

        Examples
        --------
        >>> from qiskit_qnn import QNNRegressor
        >>> X, y = [[0.0], [0.5], [1.0]], [10.0, 15.0, 20.0]
        >>> QNNRegressor(backend="exact", random_state=0).fit(X, y).predict(X).round()
        array([10., 15., 20.])
        """

        def rescaled(scores: Floats) -> Floats:
            scale = self._fitted.setup.target_scale
            assert scale is not None
            return scale.inverse(scores[0])

        return self._predict(X, rescaled, return_std)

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
