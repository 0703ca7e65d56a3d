import io
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qiskit_qnn import QNNClassifier, load
from qiskit_qnn.cli import main
from qiskit_qnn.cli.options import KEYWORDS
from qiskit_qnn.planning import keywords
from qiskit_qnn.training.loop import Trainer

QUICK = "--backend exact --max-steps 80 --seed 0"
BIRDS = f"birds.csv --target species {QUICK}"


@pytest.mark.parametrize("backend", ["exact", pytest.param("aer", marks=pytest.mark.slow)])
def test_the_textbook_on_iris(run, backend):
    result = run(f"train iris --preset textbook --backend {backend} --seed 0 --json")
    matrix = np.array(result["confusion_matrix"])
    assert matrix.sum(axis=1).tolist() == [10, 10, 10]
    assert result["accuracy"] == matrix.trace() / 30 >= 0.8
    assert result["usage"]["jobs"] == 20 * (96 // 5) + 2
    assert result["usage"]["shots"] == result["usage"]["circuits"] * (backend == "aer") * 1024


def test_train_says_what_it_read_and_found(run, birds):
    out = run(f"train {BIRDS} --report page.html")
    for words in (
        "90 rows",
        "Left out: id",
        "Accuracy 1.000 on 18",
        "true \\ predicted",
        "circuits",
    ):
        assert words in out
    assert "<img" in Path("page.html").read_text()


def test_progress_goes_to_standard_error_and_is_quiet_in_a_pipe(capsys):
    main(shlex.split(f"train iris {QUICK}"))
    assert capsys.readouterr().err == ""
    main(shlex.split(f"train iris {QUICK} --verbose"))
    assert "80/80" in (bar := capsys.readouterr().err)
    assert "loss" in bar


def test_predict_matches_columns_by_name_and_keeps_text_text(run, birds, caplog):
    run(f"train {BIRDS} --out m.qnn")
    birds.loc[0, "island"] = "east"
    birds[["mass", "island", "wing"]].rename(columns=str.upper).to_csv("new.csv", index=False)
    written = pd.read_csv(io.StringIO(run("predict m.qnn new.csv")))
    assert written["species"].tolist() == birds["species"].replace("=tern", "'=tern").tolist()
    np.testing.assert_allclose(written.iloc[:, 1:], load("m.qnn").predict_proba(birds))
    assert "east" in caplog.text


def test_preparation_is_fitted_on_the_training_rows_alone(run):
    pd.DataFrame({"x": 1.5 ** np.arange(20), "y": [0, 1] * 10}).to_csv("t.csv", index=False)
    fills = set()
    for seed in range(4):
        run(f"train t.csv --backend exact --max-steps 1 --test-size 0.5 --seed {seed} --out m.qnn")
        fills.add(load("m.qnn")["prepare"].transform(pd.DataFrame({"x": [np.nan]})).iloc[0, 0])
    assert len(fills) > 1


def test_regression(run, birds):
    result = run(f"train birds.csv --task regression {QUICK} --out m.qnn --json")
    assert result["r2"] > 0.8
    assert len(run("predict m.qnn birds.csv --json")["predictions"]) == 90


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("header", [True, False])
def test_predict_with_a_model_saved_from_python(run, named, header):
    X = pd.DataFrame({"a": [0.5, 1.5, 8.5, 9.5], "b": [1.5, 0.5, 2.5, 1.5]})
    model = QNNClassifier(backend="exact", max_steps=50, random_state=0)
    model.fit(X if named else X.to_numpy(), [-1, -1, 1, 1]).save("m.qnn")
    X.to_csv("new.csv", index=False, header=header)
    assert [line.split(",")[0] for line in run("predict m.qnn new.csv").splitlines()] == [
        "prediction", "-1", "-1", "1", "1",
    ]  # fmt: skip


def test_crossval_varies_what_is_given_several_values(run, birds):
    rows = run(f"crossval {BIRDS} --n-layers 1,2 --folds 2 --report page.html --json")["results"]
    assert [(row["model"], row["n_layers"]) for row in rows] == [
        ("QNN", 1), ("QNN", 2), ("LogisticRegression", None), ("SVC", None),
        ("Majority class", None), ("MLP", None),
    ]  # fmt: skip
    assert min(row["mean"] for row in rows if row["model"] != "Majority class") > 0.9
    assert "LogisticRegression" in Path("page.html").read_text()


def test_the_presets_grid_less_what_is_fixed(run):
    line = "crossval iris --preset textbook --backend exact --max-steps 1 --folds 2 --no-baselines"
    assert len(run(f"{line} --json")["results"]) == 36
    assert len(run(f"{line} --optimizer sgd --json")["results"]) == 12


def test_estimates_are_what_is_then_spent(run, birds):
    options = "birds.csv --target species --backend fake_fez --max-steps 2 --n-qubits 2 --json"
    options += " --alpha 1 --initial-slopes 0.5"
    assert run(f"estimate {options}")["usage"] == pytest.approx(
        run(f"train {options} --out m.qnn")["usage"]
    )
    predicted = run("predict m.qnn birds.csv --json")["usage"]
    assert run("estimate birds.csv --model m.qnn --json")["usage"] == predicted
    options = options.replace("fake_fez", "sampled") + " --n-layers 1,2 --folds 2"
    spent = sum(row["shots"] for row in run(f"crossval {options}")["results"])
    assert run(f"estimate {options}")["usage"]["shots"] == spent


def test_an_interrupted_command_is_listed_exported_and_resumed(run, birds, monkeypatch, capsys):
    line = "train birds.csv --target species --backend exact --max-steps 80 --json"
    line += " --n-qubits 4 --n-layers 2 --alpha 1 --initial-slopes 0.5"
    advance = Trainer.advance

    def until_fifty(trainer, state, most_steps, every_step):
        if state.step == 50:
            raise KeyboardInterrupt
        return advance(trainer, state, 10, every_step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", until_fifty)
        assert main(shlex.split(f"{line} --checkpoint runs")) == 130
    capsys.readouterr()
    (listed,) = run("runs --checkpoint runs --json")["runs"]
    assert (listed["state"], listed["steps"]) == ("unfinished", "50 of 80")
    run(f"runs --checkpoint runs --export {listed['run']} --out half.qnn")
    assert load("half.qnn").score(birds, birds["species"]) > 0.9

    resumed = run(f"{line} --checkpoint runs --out resumed.qnn")
    assert "No runs" in run("runs --checkpoint runs")
    assert len(run("runs --checkpoint runs --all --json")["runs"]) == 1
    run(f"{line} --seed {resumed['seed']} --out whole.qnn")
    np.testing.assert_array_equal(load("resumed.qnn")[-1].weights_, load("whole.qnn")[-1].weights_)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train missing.csv", "missing.csv"),
        ("train iris --backend exakt", "'exact'"),
        ("train iris --optimizer adamw", "'adagrad'"),
        ("train iris --n-layers 1,2", "crossval takes several"),
        ("train iris --n-layers 0", "positive integer"),
        ("train iris --out nowhere/m.qnn", "'nowhere' is not a folder"),
        ("train iris --task regression --preset textbook", "--preset doesn't go"),
        ("train digits --preset textbook", "Column"),
        ("train breast_cancer --encoding angle --n-layers 20 --backend exact", "30 qubits"),
        ("train birds.csv --target colour", "colour"),
        ("train birds.csv --target species --out birds.csv", "overwritten"),
        ("predict birds.csv iris", "not a saved model"),
        ("runs --cancel nothing", "no run 'nothing'"),
        ("backends --reset exact", "no ledger"),
        ("estimate iris --model m.qnn --folds 3", "give one"),
        (f"train iris --backend sampled --shots {10**20}", "up to 10¹²"),
        ("trian iris", "trian"),
    ],
)
def test_a_mistake_gets_one_line(birds, capsys, monkeypatch, line, cause):
    monkeypatch.setattr("qiskit_qnn.backends.memory.usable_bytes", lambda: 2**32)
    assert main(shlex.split(line)) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


def test_labels_are_printed_in_any_locale(run, birds, monkeypatch):
    birds.replace({"gull": "Möwe 鸥"}).to_csv("birds.csv", index=False)
    run("train birds.csv --target species --backend exact --max-steps 1 --out m.qnn")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["predict", "m.qnn", "birds.csv"]) == 0
    assert "probability_Möwe 鸥" in sys.stdout.buffer.getvalue().decode()


def test_crossval_names_a_class_with_fewer_rows_than_folds(run, birds, caplog, recwarn):
    birds.loc[0, "species"] = "auk"
    birds.to_csv("birds.csv", index=False)
    out = run("crossval birds.csv --target species --backend exact --max-steps 1 --seed 7")
    assert "On 5 folds, with seed 7." in out
    assert "Some folds test no row of auk" in caplog.text
    assert not recwarn


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from qiskit_qnn.cli import main; main(['train', '--help']);"
        "print(sorted({'qiskit', 'numpy', 'pandas', 'sklearn'} & set(sys.modules)))"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--max-steps" in out
    assert out.endswith("[]\n")


def test_the_options_choices_are_the_keywords():
    for name, (kind, _) in KEYWORDS.items():
        for choice in getattr(kind, "choices", []):
            assert repr(choice) in keywords.KEYWORDS[name].words
    # The others take objects, or have an option of another form.
    assert keywords.KEYWORDS.keys() - KEYWORDS.keys() == {
        *("input_params", "observables", "initial_weights", "protocol", "warm_start"),
        *("feature_range", "random_state", "checkpoint", "verbose"),
    }


TINY = "--backend exact --n-qubits 2 --n-layers 1 --alpha 1 --max-steps 40 --seed 0"


def test_crossval_takes_scorers_repeats_and_baselines(run):
    options = "--scoring f1_macro,neg_log_loss --repeats 2 --baseline GaussianNB"
    result = run(f"crossval iris {TINY} --folds 2 {options} --json")
    assert result["metric"] == "f1_macro"
    assert [row["model"] for row in result["results"]] == ["QNN", "GaussianNB"]
    assert all(len(row["scores_neg_log_loss"]) == 4 for row in result["results"])


def test_train_reports_balanced_accuracy_and_for_two_classes_the_auc(run):
    result = run(f"train breast_cancer {TINY} --json")
    matrix = np.array(result["confusion_matrix"])
    assert result["balanced_accuracy"] == pytest.approx((matrix.diagonal() / matrix.sum(1)).mean())
    assert 0.9 < result["auc"] <= 1
    words = run(f"train iris {TINY}")
    assert "balanced accuracy" in words
    assert "Of its 25 weights, 19 (76%) are classical." in words
    assert not any(word in words for word in ("AUC", "shots", "jobs"))


def test_labels_in_a_file_of_their_own_train_a_model_that_keeps_its_number_format(run, birds):
    prices = (birds.mass * 1000).map("{:,.0f}".format).str.replace(",", ".")
    birds[["wing"]].assign(price=prices).to_csv("X.tsv", sep="\t", decimal=",", index=False)
    birds.species.to_csv("y.csv", index=False)
    train = "train X.tsv --labels y.csv --backend exact --max-steps 2 --n-layers 1 --out"
    assert "Label: species, with 3 classes" in run(f"{train} m.qnn")
    assert main(shlex.split(f"{train} y.csv")) == 2
    answers = []
    for price in ("600.000", "600000"):
        Path("new.tsv").write_text(f"wing\tprice\n40\t{price}\n")
        answers.append(run("predict m.qnn new.tsv"))
    assert answers[0] == answers[1]
