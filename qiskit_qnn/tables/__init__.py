"""Users' own tables: reading them, preparing them for a model, and writing predictions."""

from qiskit_qnn.tables.dataset import Dataset, preprocessor, read_dataset
from qiskit_qnn.tables.prediction import read_for_bare_model, read_for_prediction
from qiskit_qnn.tables.preprocessing import TablePreprocessor, dump_preprocessor, load_preprocessor
from qiskit_qnn.tables.writing import check_destination, write_predictions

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
