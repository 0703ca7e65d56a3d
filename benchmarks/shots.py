"""How far the default fit with shots is behind the default fit on ``exact``.

    python -m benchmarks.shots [development|held-out] [--table NAME]...

Each table of that half of the suite is fitted on its first split, with seed 0.
"""

import click
import numpy as np

from benchmarks.report import heading, line
from benchmarks.suite import HALVES
from qiskit_qnn import QNNClassifier, QNNRegressor


@click.command(help=__doc__)
@click.argument("half", default="held-out", type=click.Choice(list(HALVES)))
@click.option("--table", "names", multiple=True, help="Only the tables whose names begin so.")
def main(half, names):
    columns = "Qubits × layers", "Steps", "Shots", "On `exact`", "On `sampled`", "Points behind"
    heading(f"Accuracy or R² on the {half} half", "Table", *columns)
    scores = []
    for table in HALVES[half]:
        if not table.name.startswith(names or ""):
            continue
        X, y, X_test, y_test = table.splits()[0]
        kind = QNNRegressor if table.is_regression else QNNClassifier
        models = [kind(backend=name, random_state=0).fit(X, y) for name in ("exact", "sampled")]
        exact, sampled = (model.score(X_test, y_test) for model in models)
        scores.append((exact, sampled))
        model = models[1]
        plan = f"{model.n_qubits_} × {model.n_layers_}", model.n_iter_, model.shots_
        line(table.name, *plan, f"{exact:.3f}", f"{sampled:.3f}", f"{100 * (exact - sampled):.1f}")
    exact, sampled = np.mean(scores, axis=0)
    line("Mean", "", "", "", f"{exact:.3f}", f"{sampled:.3f}", f"{100 * (exact - sampled):.1f}")


if __name__ == "__main__":
    main()
