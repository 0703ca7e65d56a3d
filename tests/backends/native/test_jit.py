import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qiskit_qnn
from qiskit_qnn.notices import COMPILING

SCRIPT = """
import sys
import numpy as np
from qiskit_qnn.backends.config import NativeEntry
from qiskit_qnn.backends.native import NativeBackend, shots
from qiskit_qnn.backends.native.cpu.passes import simulate
from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.runs.run import Run
from qiskit_qnn.circuits.program import Program, Rotation

n = int(sys.argv[1])
program = Program(n, tuple(Rotation("x", q, q) for q in range(n)), ("Z" * n,), (0,))
evaluator = NativeBackend("ours", NativeEntry(sampling=n in (2, 3))).compile(program, Run())
result = evaluator.evaluate(np.zeros((1, n)), Request(1, 1, 8, 8), np.random.default_rng(0))
result.pullback(np.ones((1, 1)))
assert abs(result.values[0, 0] - 1) < 1e-12
assert shots.__file__.startswith(sys.argv[2])
loaded = [point.compiled for point in (simulate, shots._tally) if "compiled" in vars(point)]
print(sum(kernel.stats.cache_misses.total() for kernel in loaded))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds the user's cache by XDG's rules"),
]


@pytest.fixture
def native(tmp_path):
    """The folder of a copy that can't hold a cache. A file in the way stops even root."""
    source, copy = Path(qiskit_qnn.__file__).parent, tmp_path / "qiskit_qnn"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source.parent / "backends.toml", copy)  # An installed package holds it.
    for folder in ("native", "native/cpu"):
        (copy / "backends" / folder / "__pycache__").touch()
    return copy / "backends" / "native"


def compiles(folder, n_qubits):
    environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(folder)}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-c", SCRIPT, str(n_qubits), str(folder)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    count = int(ended.stdout)
    assert ended.stderr.splitlines() == ([COMPILING] if count else [])
    return count


def test_a_read_only_install_compiles_once_for_all_circuits_until_it_changes(native, tmp_path):
    assert compiles(tmp_path, n_qubits=1) == 1
    assert compiles(tmp_path, n_qubits=2) == 1  # It takes shots, and compiles just their part.
    assert compiles(tmp_path, n_qubits=3) == compiles(tmp_path, n_qubits=14) == 0
    with (native / "cpu" / "sweeps.py").open("a") as file:
        file.write("# An upgrade.\n")
    assert compiles(tmp_path, n_qubits=1) == 1


def test_it_runs_with_nowhere_to_keep_a_cache(native, tmp_path):
    (tmp_path / "cache").touch()
    assert compiles(tmp_path, n_qubits=1) == 1


FIT = """
import sys
import joblib
import numpy as np
from qiskit_qnn import textbook_classifier
from qiskit_qnn.backends.native.cpu.passes import simulate

joblib.cpu_count, sys.executable = lambda: 2, sys.argv[1]
model = textbook_classifier(backend="exact", optimizer="adam", epochs=2, random_state=0)
model.fit(np.random.default_rng(0).random((12, 2)), [0, 1] * 6)
print(simulate.compiled.stats.cache_misses.total(), model.history_[-1]["loss"])
"""


def test_the_first_fit_has_the_kernel_compiled_apart_or_else_does_that_itself(tmp_path):
    def fit(executable, cache):
        settings = {"NUMBA_CACHE_DIR": str(tmp_path / cache), "NUMBA_NUM_THREADS": "2"}
        command = [sys.executable, "-c", FIT, executable]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split()

    helped, alone = fit(sys.executable, "first"), fit(str(tmp_path / "no python"), "second")
    assert (helped[0], alone[0]) == ("0", "1")
    assert helped[1] == alone[1]
