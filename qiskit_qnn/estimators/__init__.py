"""The scikit-learn surface."""

from qiskit_qnn.estimators.classifier import QNNClassifier, textbook_classifier
from qiskit_qnn.estimators.regressor import QNNRegressor

__all__ = ["QNNClassifier", "QNNRegressor", "textbook_classifier"]
