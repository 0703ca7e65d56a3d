"""Seeded work is planned as it was recorded, and reaches the recorded weights.

Another processor rounds differently, and two things magnify that: Gauss-Newton's inner solver, and
a prediction's shots, which are seeded by the bits of its angles. So their results are compared only
with ``SAME_ARITHMETIC=1``, which is for checking a change on the machine that made the records.
"""

import json

import numpy as np
import pytest
from pytest import approx

from tests.support.released_fits import SAME_ARITHMETIC
from tests.support.released_plans import CASES, FOLDER


def holds_on_any_processor(quantity, name, plan):
    if quantity == "first_loss":
        return True
    if plan.get("optimizer") == "gauss_newton":
        return False
    return quantity == "weights" or name.startswith("exact")


@pytest.mark.parametrize("name", CASES)
def test_seeded_work_has_the_recorded_plan_and_weights(name):
    recorded, outcome = json.loads((FOLDER / f"{name}.json").read_text()), CASES[name]()
    for part, expected in recorded["plan"].items():
        is_numeric = isinstance(expected, float | dict)
        assert outcome["plan"][part] == (approx(expected, abs=1e-9) if is_numeric else expected), (
            part
        )
    for quantity, expected in recorded["numbers"].items():
        if SAME_ARITHMETIC or holds_on_any_processor(quantity, name, recorded["plan"]):
            found = outcome["numbers"][quantity]
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9, err_msg=quantity)
