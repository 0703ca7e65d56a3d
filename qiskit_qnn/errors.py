"""The errors that a user can act on. The command prints each as one line."""


class QNNError(Exception):
    """The base class of every error that this package raises on purpose.

    Its message says what is wrong and, where it can, what to do. Each subclass is also a
    ``ValueError`` or a ``RuntimeError``.

    Examples
    --------
    >>> from qiskit_qnn import QNNClassifier
    >>> from qiskit_qnn.errors import QNNError
    >>> try:
    ...     QNNClassifier(head="softmax").fit([[0.0], [1.0]], [0, 1])
    ... except QNNError as error:
    ...     print(error)
    head must be 'linear' or 'bitstrings', not 'softmax'.
    """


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
    """Work would take a backend entry past its spending cap, so it wasn't submitted.

    Parameters
    ----------
    message : str
        What was refused, and what would fit.
    affordable : float, default=0.0
        The fraction of the refused work, from 0 to 1, that the budget still covers.

    Attributes
    ----------
    affordable : float
        That fraction.
    """

    def __init__(self, message: str, affordable: float = 0.0) -> None:
        super().__init__(message)
        self.affordable = affordable


class JobError(QNNError, RuntimeError):
    """A service or one of its jobs failed in a way that retrying won't mend."""


class OneJobError(JobError):
    """The service objected to one job's content, or that job failed each time that it ran."""


class RunBusyError(QNNError, RuntimeError):
    """Another process is working on this run."""
