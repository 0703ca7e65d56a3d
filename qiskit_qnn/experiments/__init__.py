"""Cross-validated grids of settings, beside classical baselines."""

from qiskit_qnn.estimators.classifier import TEXTBOOK_GRID
from qiskit_qnn.experiments.crossvalidation import crossval, estimate_grid
from qiskit_qnn.experiments.table import format_table

__all__ = ["TEXTBOOK_GRID", "crossval", "estimate_grid", "format_table"]
