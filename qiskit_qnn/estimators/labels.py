"""One-hot labels: telling them from plain ones, and going from either form to the other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from qiskit_qnn.errors import DataError
from qiskit_qnn.training.data import LabelForm


def label_form(y: Any) -> LabelForm:
    """Tell whether labels are plain or one-hot. Labels with several columns count as one-hot."""
    if sparse.issparse(y):
        return "sparse matrix" if sparse.isspmatrix(y) else "sparse array"
    shape = np.asarray(y).shape
    return "dense" if len(shape) == 2 and shape[1] > 1 else "plain"


def plain_labels(y: Any) -> Any:
    """Turn one-hot labels into the numbers of their columns, and return any others as they are."""
    if label_form(y) == "plain":
        return y
    table = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if table.ndim != 2 or table.shape[1] == 1:
        return table
    ones = table == 1
    if len(wrong := np.flatnonzero((ones.sum(axis=1) != 1) | ~(ones | (table == 0)).all(axis=1))):
        raise DataError(
            f"y has {table.shape[1]} columns, so it must be one-hot, with a single 1 among zeros "
            f"in each row. Row {wrong[0]} isn't. A row can't have several labels, or none."
        )
    return ones.argmax(axis=1)


def in_form(labels: NDArray[Any], n_classes: int, form: LabelForm) -> Any:
    """Put plain labels into the given form, which undoes ``plain_labels``."""
    if form == "plain":
        return labels
    table = 1 * (labels[:, None] == np.arange(n_classes))
    if form == "dense":
        return table
    return sparse.csr_matrix(table) if form == "sparse matrix" else sparse.csr_array(table)
