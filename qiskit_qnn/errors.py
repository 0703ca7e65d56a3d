"""The errors that a user can act on. The command prints each as one line."""


class QNNError(Exception):
    """The base of every error that this package raises on purpose."""


class CircuitError(QNNError, ValueError):
    """A circuit or an observable can't be run exactly as it stands."""


class ConfigError(QNNError, ValueError):
    """A backend entry or a setting is wrong."""


class DataError(QNNError, ValueError):
    """A table can't be read, or can be read in more than one way."""


class TooWideError(QNNError, ValueError):
    """A circuit needs more memory or more qubits than there are."""


class StorageError(QNNError, ValueError):
    """A model, checkpoint, journal or ledger can't be read or written."""


class DivergedError(QNNError, ValueError):
    """The loss or the weights stopped being finite."""


class BudgetError(QNNError, RuntimeError):
    """Work would take an entry past its cap.

    ``affordable`` is the share of the refused work, from 0 to 1, that the budget still covers.
    """

    def __init__(self, message: str, affordable: float = 0.0) -> None:
        super().__init__(message)
        self.affordable = affordable


class JobError(QNNError, RuntimeError):
    """A service or one of its jobs failed in a way that retrying won't mend."""


class OneJobError(JobError):
    """The service objected to one job's content, or that job failed each time that it ran."""


class RunBusyError(QNNError, RuntimeError):
    """Another process is driving this run."""
