"""On ``exact`` there are no shots and no jobs, so neither the command nor a report names them."""

import re
from pathlib import Path

import pytest

from qiskit_qnn.cli import main

SMALL = "iris --backend exact --n-qubits 2 --n-layers 1 --alpha 1 --initial-slopes 1 --max-steps 2"


@pytest.mark.parametrize(
    "command",
    [
        f"train {SMALL} --report page.html",
        f"crossval {SMALL} --folds 2 --n-jobs 1 --no-baselines --report page.html",
        f"estimate {SMALL}",
    ],
    ids=["train", "crossval", "estimate"],
)
def test_no_shots_or_jobs_are_named(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 0
    texts = ["".join(capsys.readouterr())]
    texts += [re.sub(r'base64,[^"]*', "", page.read_text()) for page in Path().glob("*.html")]
    assert len(texts) == 1 + ("--report" in command)
    for text in texts:
        assert not re.findall(r"(?i)\b(?:shot|job)s?\b", text)
        assert "are classical" in text or not command.startswith("train")
