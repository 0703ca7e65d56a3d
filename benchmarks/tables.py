"""Reading a 90 MB file as the command does, against ``pandas.read_csv``.

Run ``python -m benchmarks.tables``. Each time is the best of two runs.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.report import figure, heading, line, megabytes
from qiskit_qnn.tables import preprocessor, read_dataset, read_for_prediction

ROWS = 20_000  # made once, and repeated until the file is large enough


def measurements(rng):
    frame = pd.DataFrame(rng.normal(size=(ROWS, 20)).round(6)).add_prefix("x")
    return frame.assign(label=rng.integers(3, size=ROWS))


def records(rng):
    """Quoted names, categories, whole numbers and gaps, as in a typical published table."""
    return pd.DataFrame(
        {
            "name": [f"Müller, no. {n}" for n in rng.integers(10**9, size=ROWS)],
            "port": rng.choice(["Cherbourg", "Queenstown", "Southampton", ""], ROWS),
            "age": np.where(rng.random(ROWS) < 0.2, np.nan, rng.integers(90, size=ROWS)),
            "relatives": rng.integers(9, size=ROWS),
            **{f"x{n}": rng.lognormal(size=ROWS).round(4) for n in range(6)},
            "label": rng.choice(["yes", "no"], ROWS),
        }
    )


CASES = {
    "Measurements": (measurements, {}),
    "Names, categories and gaps": (records, {}),
    "Semicolons and decimal commas": (measurements, {"sep": ";", "decimal": ","}),
    "Spaces": (measurements, {"sep": " "}),
}


def best_time(read, clock):
    times = []
    for _ in range(2):
        start = clock()
        read()
        times.append(clock() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=90)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    columns = "pandas (s)", "For `train` (s)", "Ratio", "For `predict` (s)", "Ratio"
    heading("Reading a large file", "File", "MB", *columns)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, (make, style) in CASES.items():
            text = make(np.random.default_rng(0)).to_csv(index=False, **style).encode()
            path.write_bytes(text)
            sample = read_dataset(path)
            fitted = preprocessor(sample).fit(sample.X)
            rows = text.partition(b"\n")[2]
            path.write_bytes(text + rows * (round(options.megabytes * 1e6 / len(rows)) - 1))
            theirs = best_time(partial(pd.read_csv, path, **style), clock)
            reads = partial(read_dataset, path), partial(read_for_prediction, path, fitted)
            ours = [best_time(read, clock) for read in reads]
            cells = [figure(value) for seconds in ours for value in (seconds, seconds / theirs)]
            line(name, megabytes(path.stat().st_size), figure(theirs), *cells)


if __name__ == "__main__":
    main()
