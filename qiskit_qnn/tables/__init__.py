"""Users' own tables: reading them, preparing them for a model, and writing predictions."""

from qiskit_qnn.tables.preprocessing import TablePreprocessor, dump_preprocessor, load_preprocessor

__all__ = ["TablePreprocessor", "dump_preprocessor", "load_preprocessor"]
