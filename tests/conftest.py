import logging
import signal
from importlib.util import find_spec

import pytest

from tests.support.isolation import isolate

_HOME = isolate()
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reads or writes the user's own ledgers, runs or backends.toml."""
    monkeypatch.setenv("QISKIT_QNN_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("QISKIT_QNN_BACKENDS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def same_notices_with_any_cache():
    """Which test compiles a kernel is an accident, so none of them sees the notice of it."""
    from qiskit_qnn.notices import COMPILING

    logging.getLogger("qiskit_qnn").addFilter(lambda record: record.msg != COMPILING)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that sets callbacks where scikit-learn is too old to have any."""
    try:
        return (yield)
    except ValueError as error:
        if "need scikit-learn 1.9" in str(error) and not find_spec("sklearn.callback"):
            pytest.skip(str(error))
        raise


@pytest.fixture
def ibm_server(monkeypatch):
    """A stand-in for IBM's service, which ``backend="ibm"`` reaches through the environment.

    It has a free and a paid instance, and the 7-qubit device ``ibm_small``. Within this process,
    the pauses between retries are cut to milliseconds.
    """
    from qiskit_qnn.backends.ibm import pace
    from tests.support.ibm_server import QUICK_PACE, IbmServer

    for name, value in QUICK_PACE.items():
        monkeypatch.setattr(pace, name, value)
    with IbmServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
    (_HOME / ".qiskit" / "qiskit-ibm.json").unlink(missing_ok=True)
