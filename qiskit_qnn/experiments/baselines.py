"""The classical models that a quantum one has to beat, on standardised features."""

from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from qiskit_qnn.experiments.folds import Rows


def make_baselines(rows: Rows) -> dict[str, BaseEstimator]:
    if rows.stratified:
        models = {"LogisticRegression": LogisticRegression(max_iter=1000), "SVC": SVC()}
    else:
        # SVR's margin is in the target's units, so the target is standardised too.
        svr = MultiOutputRegressor(SVR()) if rows.y.size > len(rows.y) else SVR()
        scaled = TransformedTargetRegressor(svr, transformer=StandardScaler())
        models = {"Ridge": Ridge(), "SVR": scaled}
    return {name: make_pipeline(StandardScaler(), model) for name, model in models.items()}
