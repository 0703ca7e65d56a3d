"""The command's options for losses, optimizers, frozen weights and groups."""

import numpy as np
import pandas as pd

from qiskit_qnn import load
from qiskit_qnn.cli import main

SMALL = "--n-qubits 2 --n-layers 1 --alpha 0.1 --initial-slopes 1 --max-steps 3 --seed 0"


def test_train_takes_a_loss_the_natural_gradient_and_a_frozen_part(run):
    options = "--loss hinge --optimizer natural_gradient --frozen head --backend exact"
    run(f"train iris {SMALL} {options} --out model.qnn")
    model = load("model.qnn")["model"]
    assert (model.loss, model.optimizer_, model.frozen) == ("hinge", "natural_gradient", ["head"])


def test_crossval_keeps_a_groups_rows_together(run, capsys):
    # The feature tells the patient apart, and so the label, but says nothing about a new patient.
    patients = np.arange(12).repeat(12)
    table = pd.DataFrame({"patient": patients, "x": patients + 0.5, "label": patients % 2})
    table.to_csv("visits.csv", index=False)
    line = f"crossval visits.csv {SMALL} --backend exact --folds 3 --baseline KNeighborsClassifier"
    leaky = run(f"{line} --drop patient --json")["results"][1]["mean"]
    grouped = run(f"{line} --groups patient --json")
    assert grouped["results"][1]["mean"] < 0.5 < 0.8 < leaky
    assert "Left out: patient (it names the groups)" in grouped["data"]
    assert "on 5 folds" in run(f"estimate visits.csv {SMALL} --backend exact --groups patient")
    table.assign(patient=table["patient"].where(table.index != 7)).to_csv("visits.csv", index=False)
    assert main([*line.split(), "--groups", "patient"])
    assert "every row needs a group" in capsys.readouterr().err


def test_the_surrogate_is_an_option_and_says_when_it_cannot_serve(run, capsys):
    line = "train iris --optimizer surrogate --backend sampled --n-qubits 4 --max-steps 2"
    run(f"{line} --n-layers 2 --out m.qnn")
    assert load("m.qnn")["model"].optimizer_ == "surrogate"
    assert main(f"{line} --n-layers 3".split()) != 0
    assert "one of these sees 8" in capsys.readouterr().err
