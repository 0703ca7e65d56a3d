"""The commands on a paid backend: IBM's own client, against the stand-in server."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from qiskit_qnn import load
from qiskit_qnn.backends.protocol import CompiledProgram
from qiskit_qnn.cli import main
from qiskit_qnn.estimators import QNNClassifier
from qiskit_qnn.runs.repeats import ended_cleanly
from qiskit_qnn.training.loop import Trainer
from tests.support.fits import Child, X, classifier, y
from tests.support.paid import assert_paid_once, ibm, predict

TRAIN = (
    "train iris --backend ibm --n-qubits 2 --n-layers 1 --alpha 1 --initial-slopes 0.5 "
    "--batch-size 4 --predict-shots 64"
)


def cap(seconds):
    Path("backends.toml").write_text(f'[backends.ibm]\nkind = "ibm"\nmax_qpu_seconds = {seconds}')


def spent(run):
    return run("backends --json")["backends"]["ibm"]["spent_qpu_seconds"]


@pytest.mark.slow
def test_a_refusal_names_the_steps_that_fit_with_the_scoring(run, ibm_server, capsys):
    cap(16)
    assert main(shlex.split(TRAIN)) == 1
    steps = int(re.search(r"max_steps=(\d+) would fit", capsys.readouterr().err)[1])
    assert main(shlex.split(f"{TRAIN} --max-steps {steps + 1}")) == 1
    capsys.readouterr()
    assert spent(run) == 0
    assert run("runs --json")["runs"] == []

    usage = run(f"{TRAIN} --max-steps {steps} --json")["usage"]
    assert usage["jobs"] == steps + 1
    assert spent(run) == pytest.approx(usage["qpu_seconds"], rel=0.05)
    assert "0.0 of 16 QPU seconds spent" in run("backends --reset ibm")


@pytest.mark.slow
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


def interrupt(*_, **__):
    raise KeyboardInterrupt


def interrupted_at(name, line, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(name, interrupt)
        assert main(shlex.split(line)) == 130
    capsys.readouterr()


@pytest.mark.parametrize(
    "moment", ["qiskit_qnn.cli.training._Predictions.write", "qiskit_qnn.cli.output.Output.finish"]
)
def test_a_crash_after_scoring_pays_for_nothing_again(run, ibm_server, monkeypatch, capsys, moment):
    line = f"{TRAIN} --max-steps 1 --json"
    interrupted_at(moment, line, monkeypatch, capsys)
    cap(ibm_server.billed)
    assert_paid_once(ibm_server, run(line)["usage"]["jobs"])
    assert run("runs --json")["runs"] == []


@pytest.mark.slow
def test_a_kill_just_before_the_score_is_kept_pays_for_nothing_again(run, ibm_server):
    line = f"{TRAIN} --max-steps 1 --json"
    child = Child(main, die_at=("held-out-*.json", 1), arguments=shlex.split(line))
    assert child.outcome().error == "SIGKILL"
    cap(ibm_server.billed)
    assert_paid_once(ibm_server, run(line)["usage"]["jobs"])


@pytest.mark.parametrize("task", ["", "--task regression --target 1"])
def test_a_finished_seeded_command_repeats_for_free(run, ibm_server, task):
    line = f"{TRAIN} {task} --max-steps 1 --seed 0 --json"
    first = run(line)
    cap(0)
    assert run(line) == first
    assert_paid_once(ibm_server, first["usage"]["jobs"])


def test_predictions_that_were_not_written_are_fetched_again(run, ibm_server, monkeypatch, capsys):
    run("train iris --backend exact --n-qubits 2 --n-layers 1 --max-steps 1 --out m.qnn")
    line = "predict m.qnn iris --backend ibm --predict-shots 8"
    interrupted_at("qiskit_qnn.tables.write_predictions", line, monkeypatch, capsys)
    assert len(run(line).splitlines()) == 151
    assert_paid_once(ibm_server, 1)
    assert run("runs --json")["runs"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment",
    ["qiskit_qnn.experiments.fold_fits.Results.write", "qiskit_qnn.cli.output.Output.finish"],
)
def test_a_grid_cut_short_after_a_score_pays_once(run, ibm_server, monkeypatch, capsys, moment):
    line = f"{TRAIN.replace('train', 'crossval')} --max-steps 1 --folds 2 --json"
    planned = run(line.replace("crossval", "estimate"))["usage"]
    interrupted_at(moment, line, monkeypatch, capsys)
    run(line)
    assert_paid_once(ibm_server, planned["jobs"])
    assert run("runs --json")["runs"] == []


@pytest.mark.parametrize("backend", ["exact", "ibm"])
def test_ctrl_c_saves_the_model_so_far(ibm_server, monkeypatch, backend):
    advance = Trainer.advance

    def until_two(trainer, state, *_):
        return (interrupt if state.step == 2 else advance)(trainer, state, 1)

    monkeypatch.setattr(Trainer, "advance", until_two)
    assert main(shlex.split(f"{TRAIN.replace('ibm', backend)} --out m.qnn")) == 130
    assert load("m.qnn")["model"].n_iter_ == 2


def test_the_results_of_a_program_that_ended_well_are_listed_and_exported(run, ibm_server):
    model = classifier(random_state=None, max_steps=1).fit(X, y)
    values = predict(ibm()).values
    ended_cleanly()
    fit, call = (row["run"] for row in run("runs --json")["results"])
    assert len(run("runs --all --json")["runs"]) == 2
    run(f"runs --export {fit} --out m.qnn")
    run(f"runs --export {call} --out values.csv")
    assert np.array_equal(load("m.qnn").weights_, model.weights_)
    assert np.array_equal(np.loadtxt("values.csv", delimiter=","), values)


def test_ctrl_c_while_the_evaluator_closes_saves_the_model(monkeypatch):
    monkeypatch.setattr(CompiledProgram, "close", interrupt)
    assert main(shlex.split(f"{TRAIN.replace('ibm', 'exact')} --max-steps 2 --out m.qnn")) == 130
    assert load("m.qnn")["model"].n_iter_ == 2
