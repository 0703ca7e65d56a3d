"""Telling a fault of one setting, which fails its row, from one that ends the whole grid."""

from qiskit_qnn.errors import BudgetError, JobError, OneJobError, RunBusyError, StorageError
from qiskit_qnn.runs.journal import CancelledError


def ends_the_grid(error: Exception, is_paid: bool) -> bool:
    """Whether the error would strike the next setting too, or asks for a stop.

    A paid service's fault counts as lasting unless it is known to be about one job. Bad
    credentials, a spent quota, a retired device and a long outage all stop the grid.
    """
    if isinstance(error, BudgetError | CancelledError | RunBusyError | StorageError):
        return True
    return is_paid and isinstance(error, JobError) and not isinstance(error, OneJobError)
