"""The commands on a paid backend: IBM's own client, against the stand-in server."""

import re
import shlex
from pathlib import Path

import pytest

from qiskit_qnn.cli import main
from qiskit_qnn.estimators import QNNClassifier

TRAIN = "train iris --backend ibm --n-qubits 2 --n-layers 1 --batch-size 4 --predict-shots 64"


def cap(seconds):
    Path("backends.toml").write_text(f'[backends.ibm]\nkind = "ibm"\nmax_qpu_seconds = {seconds}')


def spent(run):
    return run("backends --json")["backends"]["ibm"]["spent_qpu_seconds"]


def test_a_refusal_names_the_steps_that_fit_with_the_scoring(run, ibm_server, capsys):
    cap(16)
    assert main(shlex.split(TRAIN)) == 1
    steps = int(re.search(r"max_steps=(\d+) would fit", capsys.readouterr().err)[1])
    assert main(shlex.split(f"{TRAIN} --max-steps {steps + 1}")) == 1
    capsys.readouterr()
    assert spent(run) == 0
    assert run("runs --json")["runs"] == []

    usage = run(f"{TRAIN} --max-steps {steps} --json")["usage"]
    assert usage["jobs"] == steps + 2
    assert spent(run) == pytest.approx(usage["qpu_seconds"], rel=0.05)
    assert "0.0 of 16 QPU seconds spent" in run("backends --reset ibm")


def test_a_crash_in_scoring_keeps_the_model_and_repeats_no_step(
    run, ibm_server, monkeypatch, capsys
):
    def crash(self, X):
        raise KeyboardInterrupt

    line = f"{TRAIN} --max-steps 2 --out m.qnn --json"
    planned = run(line.replace("train", "estimate").replace("--out m.qnn", ""))["usage"]
    with monkeypatch.context() as patch:
        patch.setattr(QNNClassifier, "predict", crash)
        assert main(shlex.split(line)) == 130
    capsys.readouterr()
    assert Path("m.qnn").exists()
    first = run(line)
    assert len(ibm_server.jobs) == planned["jobs"]
    assert run(line)["seed"] != first["seed"]
    assert len(ibm_server.jobs) == 2 * planned["jobs"]
