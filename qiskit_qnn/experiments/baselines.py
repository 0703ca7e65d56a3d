"""The classical models that a quantum one has to beat."""

from collections.abc import Mapping

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from qiskit_qnn.arrays import as_reals
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.experiments.folds import Fold, GridData, seeded
from qiskit_qnn.experiments.table import QUANTUM

#: The usual baseline that is sized to the best quantum model, and so has to wait for it.
NETWORK = "MLP"
# A support vector machine's time grows with the square of the rows, or faster.
_MOST_ROWS_FOR_SVM = 10_000
# Beyond that, rows are compared with this many of them: fewer, if that would take over a gigabyte.
_MOST_LANDMARKS, _FEWEST_LANDMARKS, _MOST_KERNEL_VALUES = 500, 100, 2**27


def usual_baselines(rows: GridData, need_probabilities: bool) -> dict[str, BaseEstimator]:
    """Make a linear model and a kernel machine on standardised features, and a constant guess."""
    if rows.stratified:
        linear = {"LogisticRegression": LogisticRegression(max_iter=1000)}
        constant = {"Majority class": DummyClassifier()}
    else:
        linear, constant = {"Ridge": Ridge()}, {"Mean": DummyRegressor()}
    models = linear | _kernel_machine(rows, need_probabilities)
    return {name: _standardised(model) for name, model in models.items()} | constant


def _kernel_machine(rows: GridData, need_probabilities: bool) -> dict[str, BaseEstimator]:
    """Make a support vector machine or, for many rows, a linear model on its kernel's features."""
    if len(rows.y) > _MOST_ROWS_FOR_SVM:
        landmarks = np.clip(_MOST_KERNEL_VALUES // len(rows.y), _FEWEST_LANDMARKS, _MOST_LANDMARKS)
        # These features are small, so the usual penalty is too strong, and L-BFGS stops early.
        last = (
            LogisticRegression(C=10, solver="newton-cg") if rows.stratified else Ridge(alpha=0.03)
        )
        features = Nystroem(n_components=int(landmarks), random_state=0)
        return {"Nystroem kernel": make_pipeline(features, last)}
    if rows.stratified:
        calibrated = CalibratedClassifierCV(SVC(), ensemble=False)
        return {"SVC": calibrated if need_probabilities else SVC()}
    svr = MultiOutputRegressor(SVR()) if rows.y.size > len(rows.y) else SVR()
    return {"SVR": _on_standard_targets(svr)}


def matching_network(rows: GridData, fold: Fold, n_weights: int, seed: int) -> BaseEstimator:
    """A classical network with one hidden layer, and as nearly ``n_weights`` weights as can be."""
    n_features = as_reals(fold.X_train).shape[1]
    n_outputs = fold.y_train.size // len(fold.y_train)
    if rows.stratified and (n_classes := len(set(fold.y_train.tolist()))) > 2:
        n_outputs = n_classes
    hidden = max(1, round((n_weights - n_outputs) / (n_features + 1 + n_outputs)))
    settings = {
        "hidden_layer_sizes": (hidden,),
        "activation": "tanh",  # Of a few ReLU units, some would die and leave the network smaller.
        "solver": "lbfgs",  # A network this small gets further with it than with Adam, and sooner.
        "alpha": 0.1,
        "random_state": seed % 2**32,
    }
    if rows.stratified:
        return _standardised(MLPClassifier(**settings))
    return _standardised(_on_standard_targets(MLPRegressor(**settings)))


def read_baselines(given: object) -> tuple[bool, Mapping[str, BaseEstimator]]:
    """Check ``baselines``, and return whether it asks for the usual ones, and the user's own."""
    if isinstance(given, bool | np.bool_ | None):
        return bool(given), {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"baselines must be True, False or a dict by name, not {given!r}.")
    for name, model in given.items():
        if not isinstance(name, str) or name == QUANTUM:
            raise ConfigError(
                f"A baseline's name must be text other than {QUANTUM!r}, not {name!r}."
            )
        if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "get_params")):
            raise ConfigError(f"The baseline {name!r} must be an estimator, not {model!r}.")
        if any(map(_is_paid, [model, *model.get_params().values()])):
            raise ConfigError(
                f"The baseline {name!r} runs on a paid backend, but baselines aren't priced or "
                "run one at a time. Compare it as a setting of the grid instead."
            )
    return False, given


def seeded_copies(models: Mapping[str, BaseEstimator], seed: int) -> dict[str, BaseEstimator]:
    """Copy the user's models. Those without a seed get the grid's, so that the grid repeats."""
    return {name: seeded(clone(model), seed) for name, model in models.items()}


def _is_paid(part: object) -> bool:
    return isinstance(part, BaseQNN) and resolve_backend(part.backend).is_paid


def _standardised(model: BaseEstimator) -> BaseEstimator:
    return make_pipeline(StandardScaler(), model)


def _on_standard_targets(model: BaseEstimator) -> BaseEstimator:
    """Standardise the targets of a regressor whose margin or step size is in their units."""
    return TransformedTargetRegressor(model, transformer=StandardScaler())
