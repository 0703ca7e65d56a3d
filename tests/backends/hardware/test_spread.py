"""The spread that a device states for its corrected values, against that of repeated calls."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from qiskit_qnn.backends.hardware import readout
from qiskit_qnn.backends.protocol import Group
from qiskit_qnn.circuits.outputs import Bins
from tests.backends.hardware.support import layered, line, packed, random_angles

CASES = {
    "terms": (layered(2, terms=("ZI", "IZ", "ZZ")), {}),
    "zne": (layered(2), {"zne": [1, 3]}),
    "parities": (replace(layered(2), bins=Bins(3)), {}),
    "flips": (replace(layered(2), bins=Bins(3)), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_spread_holds_the_calibrations_noise_which_rows_share(case, monkeypatch):
    if case == "flips":
        monkeypatch.setattr(readout, "_MOST_PARITIES", 0)
    program, entry = CASES[case]
    sampler = packed(program, line(5), misread=(0.1, 0.2), **entry)
    angles, rng, calls = random_angles(program, 4).repeat(3, axis=0), np.random.default_rng(0), []
    for _ in range(150):
        sampler.recall({})
        calls.append(sampler.sample(angles, [Group(12, 1000, keeps_shots=True)], rng))
    means, spreads = np.array([call.means for call in calls]), [call.spread for call in calls]
    stated = np.mean([spread.std**2 for spread in spreads])
    assert np.sqrt(stated / means.var(axis=0, ddof=1).mean()) == approx(1, abs=0.1)
    # Averaging equal rows shrinks their own noise, but not the calibration's.
    own = np.mean([np.einsum("rii->ri", spread.own) for spread in spreads]) / 3
    shared = np.mean(
        [(s.shared.reshape(4, 3, s.shared[0].size).mean(axis=1) ** 2).sum() for s in spreads]
    )
    seen = means.reshape(150, 4, 3, -1).mean(axis=2).var(axis=0, ddof=1)
    assert np.sqrt((own + shared / seen.size) / seen.mean()) == approx(1, abs=0.1)
