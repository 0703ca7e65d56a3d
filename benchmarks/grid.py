"""The textbook's grid on Iris, 36 settings × 5 folds, here and in PennyLane with JAX.

    python -m benchmarks.speed grid

Both follow one protocol on the same folds, in double precision, and validate after every batch.
Each draws its own starting weights, validation rows and batches, so the accuracies agree only
within the folds' spread. Every timing is of a fresh process.
"""

import json
import os
import subprocess
import sys
import time
from statistics import fmean, median

import numpy as np

from benchmarks.report import figure, heading, line, verdict

_FUNCTION_TARGET, _COMMAND_TARGET = 15, 7
_SEED, _OUR_REPEATS = 0, 3
_COMMAND = f"crossval iris --preset textbook --backend exact --no-baselines --seed {_SEED} --json"


def main() -> None:
    _python("-c", "from benchmarks.grid import check_agreement; check_agreement()")
    call = "from benchmarks.grid import time_function; time_function()"
    calls = [json.loads(_python("-c", call)[0]) for _ in range(_OUR_REPEATS)]
    commands = [_python("-m", "qiskit_qnn", *_COMMAND.split()) for _ in range(_OUR_REPEATS)]
    printed, peer_command_seconds = _python("-m", "benchmarks.grid_peer")
    peer = json.loads(printed)

    def row(name: str, ours: float, theirs: float, target: float, means: list[float]) -> None:
        ratio, scores = theirs / ours, (_accuracies(means), _accuracies(peer["means"]))
        times = figure(ours), figure(theirs)
        line(name, *times, f"**{figure(ratio)}**", verdict(ratio, target), *scores)

    columns = "Ours, s", "PennyLane + JAX, s", "× ours", "Target", "Our mean and best accuracy"
    heading("The textbook's grid", "As", *columns, "Theirs")
    seconds = median(each["seconds"] for each in calls)
    row("A function", seconds, peer["seconds"], _FUNCTION_TARGET, calls[0]["means"])
    seconds = median(seconds for _, seconds in commands)
    means = [result["mean"] for result in json.loads(commands[0][0])["results"]]
    row("A whole command", seconds, peer_command_seconds, _COMMAND_TARGET, means)


def _accuracies(means: list[float]) -> str:
    return f"{fmean(means):.3f}, {max(means):.3f}"


def _python(*arguments: str) -> tuple[str, float]:
    """What a Python process prints, and the seconds from its start to its end."""
    # As in an installed package, modules are read from their bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return printed, time.perf_counter() - started


def time_function() -> None:
    from sklearn.datasets import load_iris

    from qiskit_qnn import crossval, textbook_classifier

    X, y = load_iris(return_X_y=True)
    # Loading Numba and the cached kernels counts for the command alone.
    textbook_classifier(backend="exact", n_layers=4, max_steps=1).fit(X, y)
    started, model = time.perf_counter(), textbook_classifier(backend="exact")
    table = crossval(model, X, y, "textbook", random_state=_SEED, baselines=False)
    print(json.dumps({"seconds": time.perf_counter() - started, "means": table["mean"].tolist()}))


def check_agreement() -> None:
    """The peer's grid and circuit must be ours, the circuit in its outputs and its gradients."""
    import jax

    from benchmarks import grid_peer
    from benchmarks.cases import Case
    from benchmarks.contenders import qiskit_model
    from qiskit_qnn import QNN, textbook_classifier
    from qiskit_qnn.experiments import TEXTBOOK_GRID

    assert grid_peer.GRID == TEXTBOOK_GRID
    assert textbook_classifier().epochs == grid_peer.EPOCHS
    case = Case(grid_peer.QUBITS, 5)
    x, w, _ = case.data()
    ours, pullback = QNN(**qiskit_model(case), backend="exact").vjp(x, w)
    theirs, their_pullback = jax.vjp(
        lambda w: grid_peer.circuit(x, w.reshape(case.weight_shape)), w
    )
    np.testing.assert_allclose(ours[:, 0], theirs, atol=1e-9)
    gradient = their_pullback(np.ones(len(x)))[0]
    np.testing.assert_allclose(pullback(np.ones_like(ours)), gradient, atol=1e-9)


if __name__ == "__main__":
    main()
