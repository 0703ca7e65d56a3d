"""A user's code identifies its run: the same code always, and changed code never."""

import importlib
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.interpolate import interp1d

from qiskit_qnn.planning.keywords import as_rate
from qiskit_qnn.runs.identity import describe, is_unidentified

SOURCE = '''
import enum, functools, logging
from dataclasses import dataclass, field
import numpy as np
from numpy import clip, exp
from scipy.special import expit
from qiskit_qnn.losses import Huber, Loss

SCALE = 2.0
TABLE = {"weights": np.arange(50.0), "shape": lambda x: x + 3}
log = logging.getLogger("mine")

class Mode(enum.Enum):
    SOFT, HARD = "soft", "hard"

@functools.cache
def helper(n, offset=4):
    return helper(n - 1) if n else offset

def scaled_by(factor):
    return lambda x: factor * x

class Base(Loss):
    power = 5

    @property
    def gain(self):
        return 6

    @staticmethod
    def squash(x):
        return clip(exp(expit(x)), 0, 7)

@dataclass(slots=True)
class Own(Base):
    """Some words."""

    margin: float
    inner: Loss = Huber(0.25)
    mode: Mode = Mode.SOFT
    parts: list = field(default_factory=lambda: [scaled_by(8), functools.partial(max, 9)])

    def with_gradient(self, scores, targets):
        # A comment.
        import companion
        log.debug("step")
        rows = [SCALE * each for each in TABLE["shape"](scores)]
        return np.sum(rows, axis=-1) + helper(companion.DEPTH), self.squash(scores)

made = Own(margin=0.5)
'''


@pytest.fixture(autouse=True)
def companion(monkeypatch):
    Path("companion.py").write_text("DEPTH, UNUSED = 2, open(__file__)\nUNUSED.close()")
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("companion")
    del sys.modules["companion"]


def identity(source, name="__main__"):
    namespace = {"__name__": name} if name else {}
    exec(source, namespace)
    return describe(namespace["made"])


@pytest.mark.parametrize("name", ["__main__", None])
def test_the_same_code_has_the_same_identity_however_it_is_laid_out(name):
    reworded = "\n\n" + SOURCE.replace("Some words", "Others").replace("# A comment.", "\n")
    assert identity(SOURCE, name) == identity(reworded, name)
    assert identity(SOURCE, name) != identity(SOURCE.replace("return 6", "return 1"), name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("margin=0.5", "margin=0.6"),
        ("Huber(0.25)", "Huber(0.3)"),
        ("= Mode.SOFT", "= Mode.HARD"),
        ("SCALE = 2.0", "SCALE = 3.0"),
        ("np.arange(50.0)", "-np.arange(50.0)"),
        ("x + 3", "x - 3"),
        ("offset=4", "offset=1"),
        ("n - 1", "n - 2"),
        ("power = 5", "power = 1"),
        ("0, 7", "0, 1"),
        ("scaled_by(8)", "scaled_by(1)"),
        ("max, 9", "min, 9"),
        ("import clip, exp", "import clip, exp2 as exp"),
        ("np.sum", "np.mean"),
        ("axis=-1", "initial=-1"),
    ],
)
def test_any_change_that_the_code_can_reach_changes_its_identity(old, new):
    assert old in SOURCE
    changed = identity(SOURCE.replace(old, new))
    assert changed != identity(SOURCE)
    assert not is_unidentified(changed)


def test_what_the_code_uses_of_the_users_other_modules_counts(companion):
    before = identity(SOURCE)
    companion.DEPTH = 3
    assert identity(SOURCE) != before


def test_an_installed_packages_code_counts_too(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/installed.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    installed = importlib.import_module("installed")
    before, installed.SCALE = describe(installed.made), 3.0
    assert describe(installed.made) != before
    del sys.modules["installed"]


def test_code_that_holds_something_unknowable_matches_no_run():
    assert is_unidentified(identity(SOURCE.replace("SCALE = 2.0", "SCALE = (n for n in [2])")))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda rate: lambda step: rate,
        lambda rate: partial(pow, rate),
        lambda rate: np.poly1d([rate]),
        lambda rate: interp1d([0, 9], [rate, 0]),
    ],
)
def test_a_rates_function_counts_with_its_settings(schedule):
    first, again, other = (describe(as_rate(schedule(rate))) for rate in (0.1, 0.1, 0.2))
    assert first == again != other
