"""Pictures of models and grids. Each draws on ``ax``, or a new figure, and returns the axes.

None of them submits a job. ``model`` is a fitted estimator, or a ``Pipeline`` that ends in one.
"""

from qiskit_qnn.plots.analysis import (
    plot_entangling_capability,
    plot_expressibility,
    plot_gradient_variance,
)
from qiskit_qnn.plots.boundary import plot_decision_boundary
from qiskit_qnn.plots.circuit import plot_circuit
from qiskit_qnn.plots.device import plot_device
from qiskit_qnn.plots.grid import plot_grid_scores
from qiskit_qnn.plots.learning import plot_learning_curve
from qiskit_qnn.plots.predictions import plot_confusion_matrix, plot_predictions

__all__ = [
    "plot_circuit",
    "plot_confusion_matrix",
    "plot_decision_boundary",
    "plot_device",
    "plot_entangling_capability",
    "plot_expressibility",
    "plot_gradient_variance",
    "plot_grid_scores",
    "plot_learning_curve",
    "plot_predictions",
]
