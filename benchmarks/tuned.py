"""The classical models that the suite sets the default model beside."""

from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR


def _standardised(model, is_regression):
    if is_regression:
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
    return make_pipeline(StandardScaler(), model)


def support_vectors(is_regression, n_features):
    """An SVC or SVR whose C and gamma are tuned by three inner folds."""
    grid = {
        "C": [0.1, 1, 10, 100],
        "gamma": [factor / n_features for factor in (0.01, 0.1, 1, 10)],
    }
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(SVR() if is_regression else SVC(), grid, cv=folds)
    return _standardised(search, is_regression)


def perceptron(is_regression, n_features):
    kind = MLPRegressor if is_regression else MLPClassifier
    model = kind(hidden_layer_sizes=(32, 32), learning_rate_init=0.01, max_iter=300, random_state=0)
    return _standardised(model, is_regression)


def boosting(is_regression, n_features):
    kind = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    return kind(random_state=0)
