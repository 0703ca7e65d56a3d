import pytest

from qiskit_qnn.experiments import running


class Attempts:
    """Counts this process's fits, and presses Ctrl-C in place of number ``stop_at``."""

    count, stop_at = 0, None


@pytest.fixture
def attempts(monkeypatch):
    seen, attempt = Attempts(), running.attempt

    def counted(*arguments):
        if seen.count == seen.stop_at:
            seen.stop_at = None
            raise KeyboardInterrupt
        seen.count += 1
        return attempt(*arguments)

    monkeypatch.setattr(running, "attempt", counted)
    monkeypatch.setattr(running, "WORKER_START_SECONDS", float("inf"))
    return seen
