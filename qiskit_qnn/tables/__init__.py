"""Users' own tables: reading them, preparing them for a model, and writing predictions."""

from qiskit_qnn.tables.dataset import Dataset, preprocessor, read_dataset
from qiskit_qnn.tables.prediction import (
    check_destination,
    read_for_bare_model,
    read_for_prediction,
    write_predictions,
)
from qiskit_qnn.tables.preprocessing import TablePreprocessor, dump_preprocessor, load_preprocessor

__all__ = [
    "Dataset",
    "TablePreprocessor",
    "check_destination",
    "dump_preprocessor",
    "load_preprocessor",
    "preprocessor",
    "read_dataset",
    "read_for_bare_model",
    "read_for_prediction",
    "write_predictions",
]
