"""Times default fits for ``benchmarks.defaults``, with whichever release is on the path.

Each fit is on other rows, so none finds its choice of model cached.
"""

import json
import pickle
import sys
import time

import numpy as np

from qiskit_qnn import QNNClassifier, QNNRegressor


def seconds(is_regression, X, y):
    model = (QNNRegressor if is_regression else QNNClassifier)(backend="exact", random_state=0)
    start = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - start


if __name__ == "__main__":
    work = pickle.load(sys.stdin.buffer)
    rows = np.random.default_rng(0).normal(size=(1000, 1))
    for is_regression in (False, True):  # Compiling is not timed.
        seconds(is_regression, rows, 1.0 * (rows[:, 0] > 0))
    print(json.dumps([np.mean([seconds(kind, *fit) for fit in fits]) for kind, fits in work]))
