import json
import shlex

import numpy as np
import pandas as pd
import pytest

from qiskit_qnn.cli import main


@pytest.fixture
def run(capsys):
    """Runs a command line that must succeed, and gives its output, parsed if it is JSON."""

    def run(line):
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out) if "--json" in line else out

    return run


@pytest.fixture
def birds():
    """birds.csv: an identifier, a label that looks like a formula, text, numbers and gaps."""
    rng, kinds = np.random.default_rng(0), np.arange(90) % 3
    frame = pd.DataFrame(
        {
            "id": [f"B{row:03}" for row in range(90)],
            "species": np.array(["=tern", "gull", "skua"])[kinds],
            "island": rng.choice(["north", "south"], 90),
            "wing": (kinds * 10 + rng.normal(30, 1, 90)).round(1),
            "mass": (kinds * 100 + rng.normal(500, 20, 90)).round(1),
        }
    )
    frame.loc[4, "wing"] = frame.loc[9, "island"] = None
    frame.to_csv("birds.csv", index=False)
    return frame
