"""A QNN estimator, alone or at the end of a ``Pipeline``."""

from sklearn.pipeline import Pipeline

from qiskit_qnn.errors import ConfigError
from qiskit_qnn.estimators.base import BaseQNN


def split_pipeline(model: BaseQNN | Pipeline) -> tuple[Pipeline | None, BaseQNN]:
    """Return the steps before the estimator, if any, and the estimator. Nothing is copied."""
    *before, (_, last) = model.steps if isinstance(model, Pipeline) else [("", model)]
    if not isinstance(last, BaseQNN):
        raise ConfigError(
            "The model must be a QNNClassifier, a QNNRegressor or a Pipeline that ends in one, "
            f"not {type(last).__name__}."
        )
    working = [(name, step) for name, step in before if step not in (None, "passthrough")]
    return Pipeline(working) if working else None, last
