"""The default model beside tuned linear ones, on the tables of ``awkward.py``.

python -m benchmarks.linear_rivals [BACKEND...] [--results FILE]

Seeds below 1,600 are for development. The report is on the 200 from there on.
"""

import json
import warnings
from pathlib import Path

import click
import numpy as np
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import awkward
from benchmarks.report import heading, line
from qiskit_qnn import QNNClassifier, QNNRegressor

SEEDS = range(1600, 1800)
#: How far behind the default may be on exact: in R², in accuracy, and as a share of the log loss.
R_SQUARED, ACCURACY, LOG_LOSS = 0.05, 0.03, 0.1
SLACK = {"exact": 1, "sampled": 2}
LEAST_SHARE, MOST_SHORTFALL = 0.95, 3
_SIZES = {"Under 100 rows": (0, 100), "100 rows or more": (100, np.inf), "**All**": (0, np.inf)}


def ours(table, backend):
    model = (QNNRegressor if table.is_regression else QNNClassifier)(
        backend=backend, random_state=0
    )
    return _scores(model.fit(table.X, table.y, table.weights), table)


def theirs(table):
    """The rival's scores. It has standardised features, and is tuned for the loss that counts."""
    rival = RidgeCV(np.logspace(-3, 4, 15))
    if not table.is_regression:
        folds = min(5, np.unique(table.y, return_counts=True)[1].min())
        rival = LogisticRegressionCV(cv=folds, scoring="neg_log_loss")
    model = Pipeline([("scale", StandardScaler()), ("rival", rival)])
    with warnings.catch_warnings(action="ignore"):
        return _scores(model.fit(table.X, table.y, rival__sample_weight=table.weights), table)


def _scores(model, table):
    """R², or the accuracy and the log loss, on the fresh rows."""
    X, y = table.fresh
    if table.is_regression:
        return [model.score(X, y)]
    shares = model.predict_proba(X)
    accuracy = np.mean(model.classes_[shares.argmax(axis=1)] == y)
    return [float(accuracy), log_loss(y, shares, labels=model.classes_)]


def shortfall(own, rival):
    """How far behind the rival these scores are, as a multiple of what is allowed on exact."""
    if len(own) == 1:
        return (rival[0] - own[0]) / R_SQUARED
    return max((rival[0] - own[0]) / ACCURACY, (own[1] / rival[1] - 1) / LOG_LOSS)


@click.command(help=__doc__)
@click.argument("backends", nargs=-1, type=click.Choice(list(SLACK)))
@click.option("--results", type=click.Path(path_type=Path), help="Resume from, and write to, it.")
def main(backends, results):
    known = json.loads(results.read_text()) if results and results.exists() else {}
    backends = backends or list(SLACK)
    for seed in SEEDS:
        table = awkward.table(seed)
        row = known.setdefault(str(seed), {"rows": len(table.X), "traits": table.traits})
        for name in {"rival", *backends} - row.keys():
            row[name] = theirs(table) if name == "rival" else ours(table, name)
        if results:
            results.write_text(json.dumps(known))
    for backend in backends:
        _report(known, backend)


def _report(known, backend):
    rows = np.array([row["rows"] for row in known.values()])
    behind = np.array([shortfall(row[backend], row["rival"]) for row in known.values()])
    behind /= SLACK[backend]
    within, far = f"Within the slack, at least {LEAST_SHARE:.0%}", "Three times as far, none"
    heading(f"On `{backend}`", "", "Tables", within, far, "Ahead of the rival", "Worst, in slacks")
    for title, (low, high) in _SIZES.items():
        own = behind[(rows >= low) & (rows < high)]
        share, n_far = np.mean(own <= 1), np.count_nonzero(own >= MOST_SHORTFALL)
        verdict = "met" if share >= LEAST_SHARE else f"SHORT by {100 * (LEAST_SHARE - share):.1f}"
        cells = f"{share:.1%}: {verdict}", f"{n_far}: {'SHORT' if n_far else 'met'}"
        line(title, len(own), *cells, f"{np.mean(own < 0):.0%}", f"{own.max():.1f}")


if __name__ == "__main__":
    main()
