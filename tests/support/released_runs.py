"""Runs that a release left unfinished, and the weights that its fits reach.

``python -m tests.support.released_runs tests/data/runs/format-N`` stores those that the folder
lacks. Stored files are never written again: every later release must take them up as they are.
Only the public API is used, so that the same calls serve every release. A call must therefore never
change, though the way of stopping it may. A folder has the runs that were listed when it was made.

A ``NAME.json`` holds the weights of a fit in ``FITS``. A ``NAME.zip`` holds the working folder of a
run in ``RUNS`` just after it was stopped, with the state folder inside it as ``state``, and:

- ``submissions.json``: the jobs that the stand-in service had accepted by then;
- ``released.json``: what the release that wrote it ended with when the call was repeated.

``format-1-then-2`` holds the grids of ``format-1`` after the next release had gone on with them and
was killed in its turn.
"""

import io
import json
import os
import shlex
import sys
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import chdir, contextmanager, redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from zlib import crc32

import numpy as np
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.providers import BackendV2, Options
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator

from qiskit_qnn import QNN, QNNClassifier, QNNRegressor, crossval, load, textbook_classifier
from qiskit_qnn.cli import main
from tests.support.callbacks import FitCallback
from tests.support.ibm_cloud import ServedJob
from tests.support.ibm_server import IbmServer, Request
from tests.support.isolation import isolate
from tests.support.released_fits import FITS, X, Y, fitted_values, starting_weights

FOLDER = Path(__file__).parents[1] / "data" / "runs"


# What stands in for the user, for IBM and for another provider.


class StepCounter(FitCallback):
    """A callback that counts a fit's steps, and presses Ctrl-C after ``interrupt_after``."""

    def __init__(self, interrupt_after=None):
        self.steps, self.interrupt_after = 0, interrupt_after

    def setup(self, estimator, context):
        pass

    teardown = on_fit_task_begin = setup

    def on_fit_task_end(self, estimator, context):
        if context.task_name == "step":
            self.steps += 1
            if self.steps == self.interrupt_after:
                raise KeyboardInterrupt


class _RoundedJob(ServedJob):
    """Its angles seed its shots. They are rounded, so that their last bits change no outcome."""

    @cached_property
    def content(self):
        angles = (item.circuit_arguments.to_numpy() for item in self.program.items)
        return tuple(crc32((values.round(6) + 0.0).tobytes()) for values in angles)


class RecordingServer(IbmServer):
    """The stand-in service, with a state that can be stored and put back."""

    def __init__(self):
        super().__init__()
        self._bodies = {}

    def submit(self, request):
        answer = super().submit(request)
        name = answer["id"]
        self.jobs[name], self._bodies[name] = _RoundedJob(**vars(self.jobs[name])), request.json
        return answer

    def open_session(self, request):
        answer = super().open_session(request)
        self._bodies[answer["id"]] = request.json
        return answer

    def contents(self):
        """A checksum of each job's angles, in the order sent."""
        return [list(job.content) for job in self.jobs.values()]

    def submissions(self):
        return [
            {
                "instance": job.instance,
                "body": self._bodies[name],
                "status": job.status,
                "session": self._bodies.get(job.session),
            }
            for name, job in self.jobs.items()
        ]

    def replay(self, submissions):
        for sent in submissions:
            if sent.get("session") and sent["body"]["session_id"] not in self.sessions:
                self.open_session(
                    Request(sent["instance"], {}, json.dumps(sent["session"]).encode())
                )
            request = Request(sent["instance"], {}, json.dumps(sent["body"]).encode())
            name = self.submit(request)["id"]
            if sent["status"] == "Completed":
                self.job(request, name)


class Vendor(BackendV2):
    """Another company's device. It bills by the shot, in a file that outlives the process."""

    BILL = Path("vendor-bill.txt")
    max_circuits = None

    def __init__(self):
        super().__init__(name="vendor")
        line = [[a, b] for a in range(3) for b in range(3) if abs(a - b) == 1]
        self._target = GenericBackendV2(3, coupling_map=line, seed=0).target

    @property
    def target(self):
        return self._target

    @classmethod
    def _default_options(cls):
        return Options(shots=100)

    @classmethod
    def billed(cls):
        """The shots of each job so far."""
        return [int(line) for line in cls.BILL.read_text().split()] if cls.BILL.exists() else []

    def run(self, circuits, shots, **options):
        with self.BILL.open("a") as bill:
            print(len(circuits) * shots, file=bill)
        seed = 10**6 * len(self.billed())
        return AerSimulator().run(circuits, shots=shots, memory=True, seed_simulator=seed)


@contextmanager
def service():
    """A server that ``backend="ibm"`` reaches, in the state that the working folder records."""
    with RecordingServer() as server, patch.dict(os.environ, server.environment):
        if (path := Path("submissions.json")).exists():
            server.replay(json.loads(path.read_text()))
        yield server


def command(line):
    """The JSON that a command prints."""
    with redirect_stdout(io.StringIO()) as printed:
        status = main([*shlex.split(line), "--json"])
    assert status == 0
    return json.loads(printed.getvalue())


# The calls that are stopped and repeated. Each gives what it ended with, as plain data.


def _fit(make_model, X, y, interrupt_after=None):
    model, counter = make_model(), StepCounter(interrupt_after)
    model.set_callbacks(counter).fit(X, y)
    return _fitted(model) | {"steps_taken_now": counter.steps}


def _fitted(model):
    # Of a long history, every 20th step is enough to show that it was carried over.
    history = model.history_ if model.n_iter_ < 50 else model.history_[::20]
    size = {"optimizer": model.optimizer_, "size": [model.n_qubits_, model.n_layers_]}
    return fitted_values(model) | size | {"history": history, "jobs": model.usage_.jobs}


def _stored_model(backend, **keywords):
    """The release trains it on the first call, and the fixture keeps it."""
    if not Path("start.qnn").exists():
        model = QNNClassifier(backend="exact", max_steps=20, random_state=0, **keywords)
        model.fit(X, Y).save("start.qnn")
    return load("start.qnn", backend=backend)


def _warm_model():
    return _stored_model("exact").set_params(warm_start=True, max_steps=30, checkpoint="kept")


def _warm_model_on_ibm():
    return _stored_model("ibm").set_params(warm_start=True, max_steps=3)


def _model_with_own_circuits():
    return QNNClassifier(
        encoding=zz_feature_map(2),
        ansatz=efficient_su2(2, reps=1),
        observables=["XZ", SparsePauliOp(["YI", "IZ"], [0.5, 2])],
        max_steps=30,
        **_KEPT,
    )


def _model_on_vendor():
    return QNNClassifier(backend=_vendor_entry(), batch_size=4, **_TINY)


def _vendor_entry():
    return {"kind": "provider", "device": Vendor(), "max_shots": 100_000}


def _predict():
    return {"probabilities": _stored_model("ibm").predict_proba(X[::25]).tolist()}


def _predict_twice(make_backend):
    model = _stored_model(make_backend(), n_qubits=2)
    return {"probabilities": [model.predict_proba(X[start::75]).tolist() for start in (0, 50)]}


def _model_in_mode(mode):
    backend = {"kind": "ibm", "mode": mode, "instance": "my-paid", "max_qpu_seconds": 200}
    return QNNClassifier(backend=backend, optimizer="adam", batch_size=4, random_state=0, **_TINY)


def network_gradient(backend="ibm"):
    circuit = efficient_su2(3, entanglement="linear", reps=1)
    inputs, weights = circuit.parameters[:4], circuit.parameters[4:]
    qnn = QNN(
        circuit=circuit,
        input_params=inputs,
        weight_params=weights,
        observables=["IIZ", "ZII", "IXI"],
        backend=backend,
        shots=16,
    )
    outputs, pullback = qnn.vjp(X[:2], starting_weights(len(weights)))
    return {"outputs": outputs.tolist(), "gradient": pullback(np.ones((2, 3))).tolist()}


def _train_command(options="--backend ibm --n-qubits 2 --max-steps 3"):
    printed = command(f"train iris {options} --out model.qnn")
    kept = {name: printed[name] for name in ("seed", "accuracy", "confusion_matrix")}
    return _fitted(load("model.qnn")[-1]) | kept


def _grid(model, X, y, **keywords):
    table = crossval(model, X, y, {"n_layers": [1, 2]}, n_jobs=1, **keywords)
    table = table[~table["model"].isin(["Majority class", "Mean", "MLP"])]  # Not in release 0.1.
    columns = {name: table[name].tolist() for name in ("model", "shots", "seconds")}
    return columns | {"scores": [list(row) for row in table["scores"]], "seed": table.attrs["seed"]}


# How each call is stopped.


def _interrupt_after(steps, call, server):
    try:
        call(interrupt_after=steps)
    except KeyboardInterrupt:
        return
    raise AssertionError("The fit ended before Ctrl-C.")


def _finish(call, server):
    call()


def _kill_before_write(pattern, number, call, server):
    from tests.support.fits import Child  # It imports IBM's client, so it must follow isolate().

    assert Child(call, die_at=(pattern, number)).outcome().error == "SIGKILL"


def _kill_waiting_for_job(number, call, server):
    from tests.support.fits import Child

    with server.lock:
        child = Child(call)
        kill_at_next_poll = partial(server.inject, "job", "drop", then=child.kill)
        server.inject("submit", skip=number - 1, then=kill_at_next_poll)
    assert (outcome := child.outcome()).error == "SIGKILL", outcome
    assert [job.status for job in server.jobs.values()] == [*["Completed"] * (number - 1), "Queued"]


class Run(NamedTuple):
    call: Callable
    #: Given the call and the server, it makes the call and cuts it short.
    stop: Callable


def _checkpointed(make_model, X, y, steps):
    return Run(partial(_fit, make_model, X, y), partial(_interrupt_after, steps))


_KEPT = {"backend": "exact", "random_state": 0, "checkpoint": "kept"}
_UNSEEDED = _KEPT | {"random_state": None}
_HALF = X[::2], Y[::2]
_FEW = X[::10], Y[::10]
_TINY = {"n_qubits": 2, "n_layers": 1, "max_steps": 3}

#: The default batch size doesn't divide these rows, and they are few enough to be jittered.
CHECKPOINTS = {
    "defaults": _checkpointed(partial(QNNClassifier, **_KEPT), *_HALF, 561),
    "defaults-unseeded": _checkpointed(partial(QNNClassifier, **_UNSEEDED), *_HALF, 561),
    "sampled": _checkpointed(partial(QNNClassifier, **_KEPT | {"backend": "sampled"}), *_HALF, 3),
    "sampled-adam": _checkpointed(
        partial(QNNClassifier, optimizer="adam", **_KEPT | {"backend": "sampled"}), *_HALF, 11
    ),
    "rehearsal": _checkpointed(partial(QNNClassifier, **_KEPT | {"backend": "fake_fez"}), *_FEW, 3),
    "lbfgs": _checkpointed(
        partial(QNNClassifier, optimizer="lbfgs", max_steps=9, **_KEPT), *_FEW, 5
    ),
    "spsa": _checkpointed(partial(QNNClassifier, optimizer="spsa", max_steps=9, **_KEPT), *_FEW, 5),
    "textbook-ovo": _checkpointed(
        partial(textbook_classifier, multiclass="ovo", epochs=3, **_KEPT), X[20::2], Y[20::2], 9
    ),
    "regressor": _checkpointed(partial(QNNRegressor, **_KEPT), X[::2, :3], X[::2, 3], 561),
    "own-circuits": _checkpointed(_model_with_own_circuits, X[::2, 2:], Y[::2], 11),
    "warm-start": _checkpointed(_warm_model, X, Y, 11),
    "finished": Run(partial(_fit, partial(QNNClassifier, **_UNSEEDED), *_HALF), _finish),
}
#: Both are unseeded. One has stored two steps, and the other all of its fit but not its scoring.
FREE_COMMANDS = {
    "command": Run(
        partial(_train_command, "--backend fake_fez --n-qubits 2 --max-steps 4 --checkpoint kept"),
        partial(_kill_before_write, "checkpoint.qnn", 4),
    ),
    "command-scoring": Run(
        partial(_train_command, "--backend exact --max-steps 20 --checkpoint kept"),
        partial(_kill_before_write, "held-out-*.json", 1),
    ),
}
#: Each is killed in the third fold of its second setting.
FREE_GRIDS = {
    "grid": Run(
        partial(_grid, QNNClassifier(backend="exact"), X[:, :2], Y, checkpoint="kept"),
        partial(_kill_before_write, "scores/*.json", 8),
    ),
    "grid-regressor": Run(
        partial(_grid, QNNRegressor(backend="sampled"), X[::2, :3], X[::2, 3], checkpoint="kept"),
        partial(_kill_before_write, "scores/*.json", 8),
    ),
}
#: Most are unseeded. All use the built-in entry, whose device is ``least_busy``.
IBM_RUNS = {
    "ibm-fit": Run(
        partial(_fit, partial(QNNClassifier, backend="ibm", max_steps=3), X[::4], Y[::4]),
        partial(_kill_waiting_for_job, 2),
    ),
    "ibm-adam": Run(
        partial(_fit, partial(QNNClassifier, backend="ibm", optimizer="adam", **_TINY), *_FEW),
        partial(_kill_waiting_for_job, 2),
    ),
    "ibm-budget": Run(
        partial(_fit, partial(QNNClassifier, backend="ibm", n_qubits=2, budget_seconds=9), *_FEW),
        partial(_kill_waiting_for_job, 2),
    ),
    **{
        f"ibm-{mode}": Run(
            partial(_fit, partial(_model_in_mode, mode), *_FEW), partial(_kill_waiting_for_job, 2)
        )
        for mode in ("batch", "session")
    },
    "ibm-warm-start": Run(
        partial(_fit, _warm_model_on_ibm, *_FEW), partial(_kill_waiting_for_job, 2)
    ),
    "ibm-prediction": Run(_predict, partial(_kill_waiting_for_job, 1)),
    "ibm-second-prediction": Run(
        partial(_predict_twice, partial(str, "ibm")), partial(_kill_waiting_for_job, 2)
    ),
    "ibm-gradient": Run(network_gradient, partial(_kill_waiting_for_job, 1)),
    "ibm-command": Run(_train_command, partial(_kill_waiting_for_job, 2)),
    "ibm-command-scoring": Run(_train_command, partial(_kill_waiting_for_job, 4)),
    "ibm-command-finished": Run(
        partial(_train_command, "--backend ibm --n-qubits 2 --max-steps 2 --batch-size 8 --seed 0"),
        _finish,
    ),
    # One fit is scored, one has taken a step, and two have not begun.
    "ibm-grid": Run(
        partial(
            _grid, QNNClassifier(backend="ibm", n_qubits=2, max_steps=2), X[::5], Y[::5], folds=2
        ),
        partial(_kill_waiting_for_job, 5),
    ),
}
#: The second job's outcomes have arrived, and what follows from them is not yet written.
PROVIDER_RUNS = {
    "provider-fit": Run(
        partial(_fit, _model_on_vendor, X[::4], Y[::4]),
        partial(_kill_before_write, "checkpoint.qnn", 3),
    ),
    "provider-prediction": Run(
        partial(_predict_twice, _vendor_entry),
        partial(_kill_before_write, "result.json", 2),
    ),
}
RUNS = CHECKPOINTS | FREE_COMMANDS | FREE_GRIDS | IBM_RUNS | PROVIDER_RUNS


def unpack(path):
    """Put a stopped run in the working folder. Returns what its release ended with."""
    with zipfile.ZipFile(path) as archive:
        archive.extractall()
    return json.loads(Path("released.json").read_text())


def _store_run(run, path):
    with tempfile.TemporaryDirectory() as folder, chdir(folder), service() as server:
        os.environ["QISKIT_QNN_HOME"] = str(Path("state").absolute())
        run.stop(run.call, server)
        kept = [p for p in sorted(Path().rglob("*")) if p.is_file() and p.suffix != ".lock"]
        files = {p.as_posix(): p.read_bytes() for p in kept}
        files["submissions.json"] = json.dumps(server.submissions())
        outcome = run.call()
        released = {"outcome": outcome, "jobs": server.contents(), "shots": Vendor.billed()}
        files["released.json"] = json.dumps(released)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)


def store_missing(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, fit in FITS.items():
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(fitted_values(fit())) + "\n")
    for name, run in RUNS.items():
        if not (path := folder / f"{name}.zip").exists():
            _store_run(run, path)


if __name__ == "__main__":
    isolate()
    # Under its own name, as the tests import it, because a run records the class of its device.
    from tests.support import released_runs

    released_runs.store_missing(Path(sys.argv[1]).absolute())
