"""``QNNClassifier``, its one-hot labels, and the textbook's settings for it."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from qiskit_qnn.arrays import Floats
from qiskit_qnn.digests import stored_as
from qiskit_qnn.errors import ConfigError, DataError
from qiskit_qnn.estimators.base import SHARED_ATTRIBUTES, BaseQNN
from qiskit_qnn.model.data import LabelForm
from qiskit_qnn.model.multiclass import decision, probabilities
from qiskit_qnn.planning.keywords import (
    STORED_KEYWORDS,
    ClassifierKeywords,
    Keywords,
    parameters_help,
)
from qiskit_qnn.planning.plan import TEXTBOOK_SCHEDULE
from qiskit_qnn.training.fitted import Setup


@stored_as("estimators.classifier.QNNClassifier", STORED_KEYWORDS)
@dataclass(kw_only=True, eq=False, repr=False, match_args=False)
class QNNClassifier(ClassifierMixin, BaseQNN, ClassifierKeywords):
    __doc__ = f"""A quantum neural network classifier.

    Features enter a small parameterized circuit, and a linear head turns its expectation values
    into class scores.

    A setting that you leave out is chosen at ``fit``, and can be read afterwards with a trailing
    underscore, as ``n_qubits_``. The size, ``alpha`` and ``initial_slopes`` are chosen by short
    simulated trials inside the training rows, which cost no jobs.

    Parameters
    ----------
    {parameters_help(ClassifierKeywords)}

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, sorted. For one-hot labels, the numbers of the columns.
    {SHARED_ATTRIBUTES}
    label_smoothing_ : float
        The smoothing that was used.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from qiskit_qnn import QNNClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> QNNClassifier(backend="exact", random_state=0).fit(X, y).predict(X[[0, 100, 170]])
    array([0, 1, 2])
    """

    _public_name = "qiskit_qnn:QNNClassifier"

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train for one more epoch on these rows. The first call fixes the scaling and classes.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            A batch of training rows.
        y : array-like
            Their labels, plain or one-hot.
        classes : array-like, optional
            All the classes. Give them in the first call, if its rows lack some.
        sample_weight : array-like of shape (rows,), optional
            How much each row counts in the loss. By default, all count alike.

        Returns
        -------
        self
            The estimator, trained further.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> model = QNNClassifier(backend="exact")
        >>> model.partial_fit([[0.0], [1.0]], [0, 1], classes=[0, 1, 2]).classes_
        array([0, 1, 2])
        """
        if isinstance(self.class_weight, str):
            raise ConfigError("partial_fit sees too few rows to balance: give class_weight a dict.")
        fit = self._plan_fit(X, y, sample_weight, partial=True, classes=classes)
        return self._run_fit(fit, X, y, sample_weight)

    def decision_function(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Compute each row's class scores, of which the highest wins.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The rows, with the columns that ``fit`` was given.
        return_std : bool, default=False
            Also give the standard errors from shots, which take no more shots.

        Returns
        -------
        scores : ndarray of shape (rows, classes), or (rows,) for two classes
            The scores, in the order of ``classes_``. With two classes, the one score is positive
            where the second class wins.
        std : ndarray of the same shape
            Only with ``return_std``. It is 0 on an exact backend.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
        >>> model.classes_[1], model.decision_function([[0.0], [1.0]]) > 0
        (np.str_('low'), array([ True, False]))
        """
        return self._predict(
            X, lambda scores: decision(self._fitted.setup.architecture, scores), return_std
        )

    def predict_proba(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Compute each row's class probabilities.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The rows, with the columns that ``fit`` was given.
        return_std : bool, default=False
            Also give the standard errors from shots, which take no more shots.

        Returns
        -------
        probabilities : ndarray of shape (rows, classes)
            The probabilities, in the order of ``classes_``. A row's sum to 1, and are highest for
            the class that ``predict`` gives.
        std : ndarray of the same shape
            Only with ``return_std``. It is 0 on an exact backend.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
        >>> model.predict_proba([[0.0]]).round(1)  # "high", then "low"
        array([[0., 1.]])
        """
        return self._predict(
            X, lambda scores: probabilities(self._fitted.setup.architecture, scores), return_std
        )

    def predict(self, X: ArrayLike) -> Any:
        """Predict each row's class.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The rows, with the columns that ``fit`` was given.

        Returns
        -------
        ndarray or sparse array
            The labels, in the form that ``fit`` was given: plain, or one-hot.

        Examples
        --------
        >>> from qiskit_qnn import QNNClassifier
        >>> X, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
        >>> model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
        >>> model.predict([[0.05], [0.95]]).tolist()
        ['low', 'high']
        """

        def winners(scores: Floats) -> NDArray[Any]:
            decided = decision(self._fitted.setup.architecture, scores)
            index = 1 * (decided > 0) if decided.ndim == 1 else decided.argmax(axis=1)
            labels: NDArray[Any] = self.classes_[index]
            return labels

        labels = self._predict(X, winners)
        return _in_form(labels, len(self.classes_), self._fitted.setup.label_form)

    def _plain_targets(self, y: Any, classes: Any) -> tuple[Any, Any, LabelForm]:
        labels = plain_labels(y)
        if labels is y or labels.ndim > 1:
            return labels, classes, "plain"
        return labels, np.arange(np.shape(y)[1]), _label_form(y)

    def _read_targets(
        self,
        y: NDArray[Any],
        weights: Floats,
        keywords: Keywords,
        previous: Setup | None,
        classes: Any,
    ) -> tuple[NDArray[Any], Floats, NDArray[Any]]:
        check_classification_targets(y)
        found = np.unique(y if classes is None else classes)
        if previous is not None and previous.classes is not None:
            if classes is not None and not np.array_equal(found, previous.classes):
                raise DataError(f"classes={found} differs from the fitted {previous.classes}.")
            found = previous.classes
        if unknown := set(np.unique(y).tolist()) - set(found.tolist()):
            raise DataError(f"y holds the class {unknown.pop()!r}, which isn't among {found}.")
        labels = np.searchsorted(found, y)
        if keywords.class_weight is not None:
            weights = weights * _class_weights(keywords.class_weight, found, y, weights)[labels]
        is_whole = previous is None and classes is None
        if len(found) < 2 or (is_whole and len(np.unique(labels[weights > 0])) == 1):
            raise DataError(
                "y holds one class only, and a classifier needs at least two. If more come in "
                "later batches, list them all in partial_fit's classes."
            )
        return labels, weights, found


# The classifier of Piotr Gawron's talk "Quantum neural networks: a practical approach".
_TEXTBOOK: dict[str, Any] = {
    "protocol": "textbook",
    "encoding": "angle",
    "feature_range": (0.0, 2 * math.pi),
    "ansatz": "strongly_entangling",
    "n_layers": 3,
    "multiclass": "ovr",
    "optimizer": "nesterov",
    **TEXTBOOK_SCHEDULE,
    "alpha": 0.0,
}
#: The 36 settings that the talk compares.
TEXTBOOK_GRID: dict[str, list[Any]] = {
    "n_layers": [1, 2, 3],
    "batch_size": [5, 20],
    "optimizer": ["nesterov", "adam", "adagrad"],
    "multiclass": ["ovr", "ovo"],
}


def textbook_classifier(**keywords: Any) -> QNNClassifier:
    """Make a ``QNNClassifier`` with the settings of Piotr Gawron's textbook model.

    Each feature is scaled to [0, 2π] and turns a qubit of its own, and 3 strongly entangling
    layers follow. There is a binary model for each class, whose output is ⟨Z₀⟩ + b. It is trained
    on the squared error against ±1, by Nesterov's method, for 20 epochs in batches of 5. A fifth
    of the rows are held out, and are scored after every batch. With ``optimizer`` set to
    "gauss_newton" or "surrogate", that schedule gives way to theirs, of a few steps on all rows.

    Parameters
    ----------
    **keywords
        Any of ``QNNClassifier``'s keywords. They take the place of the textbook's settings.

    Returns
    -------
    QNNClassifier
        The estimator, not yet fitted.

    Examples
    --------
    >>> from qiskit_qnn import textbook_classifier
    >>> model = textbook_classifier(multiclass="ovo", optimizer="adam")
    >>> model.n_layers, model.optimizer
    (3, 'adam')
    """
    return QNNClassifier(**{**_TEXTBOOK, **keywords})


def _label_form(y: Any) -> LabelForm:
    """Tell whether labels are plain or one-hot. Labels with several columns count as one-hot."""
    if sparse.issparse(y):
        return "sparse matrix" if sparse.isspmatrix(y) else "sparse array"
    shape = np.asarray(y).shape
    return "dense" if len(shape) == 2 and shape[1] > 1 else "plain"


def plain_labels(y: Any) -> Any:
    """Turn one-hot labels into the numbers of their columns, and return any others as they are."""
    if _label_form(y) == "plain":
        return y
    table = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if table.ndim != 2 or table.shape[1] == 1:
        return table
    ones = table == 1
    if len(wrong := np.flatnonzero((ones.sum(axis=1) != 1) | ~(ones | (table == 0)).all(axis=1))):
        raise DataError(
            f"y has {table.shape[1]} columns, so it must be one-hot, with a single 1 among zeros "
            f"in each row. Row {wrong[0]} isn't. A row can't have several labels, or none."
        )
    return ones.argmax(axis=1)


def _in_form(labels: NDArray[Any], n_classes: int, form: LabelForm) -> Any:
    """Put plain labels into the given form, which undoes ``plain_labels``."""
    if form == "plain":
        return labels
    table = 1 * (labels[:, None] == np.arange(n_classes))
    if form == "dense":
        return table
    return sparse.csr_matrix(table) if form == "sparse matrix" else sparse.csr_array(table)


def _class_weights(setting: Any, classes: NDArray[Any], y: NDArray[Any], weights: Floats) -> Floats:
    """Return each class's weight, for "balanced" or for a dict by class."""
    if setting != "balanced":
        # Not compute_class_weight, which takes the label "1" for the number.
        names = classes.tolist()
        strays = [name for name in setting if name not in names]
        if strays and any(name not in setting for name in names):
            raise ConfigError(f"class_weight names {strays[0]!r}, which isn't among {names}.")
        return np.array([setting.get(name, 1.0) for name in names])
    totals = np.bincount(np.searchsorted(classes, y), weights, len(classes))
    balanced: Floats = weights.sum() / len(classes) / np.where(totals > 0, totals, np.inf)
    return balanced
