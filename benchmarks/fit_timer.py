"""Times and scores default fits for ``benchmarks.defaults``, with the release that is on the path.

Each fit is on other rows, so none finds its choice of model cached.
"""

import json
import pickle
import sys
import time

import numpy as np

from qiskit_qnn import QNNClassifier


def seconds_and_score(X, y, *test):
    start = time.process_time()
    model = QNNClassifier(backend="exact", random_state=0).fit(X, y)
    return time.process_time() - start, model.score(*test)


if __name__ == "__main__":
    work = pickle.load(sys.stdin.buffer)
    rows = np.random.default_rng(0).normal(size=(1000, 5))
    seconds_and_score(*(rows, np.vecdot(rows, rows) > 4) * 2)  # Compiling is not timed.
    results = [[seconds_and_score(*split) for split in splits] for splits in work]
    print(json.dumps([np.mean(each, axis=0).tolist() for each in results]))
