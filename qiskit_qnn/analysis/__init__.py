"""Figures that describe a circuit, computed exactly on our simulator.

Each takes a circuit, a ``QNN``, a fitted estimator or a ``Pipeline`` that ends in one. None of
them submits a job, whatever the model's backend.
"""

from qiskit_qnn.analysis.geometry import fubini_study_metric
from qiskit_qnn.analysis.gradients import gradient_variance
from qiskit_qnn.analysis.states import entangling_capability, expressibility

__all__ = ["entangling_capability", "expressibility", "fubini_study_metric", "gradient_variance"]
