"""Telling a fault of one setting, which fails its row, from one that ends the whole grid."""

import re

from qiskit_qnn.errors import BudgetError, JobError, RunBusyError, StorageError
from qiskit_qnn.runs.journal import CancelledError

# The service objected to one job's content, or that job failed each time that it ran.
_ABOUT_ONE_JOB = re.compile(r"refused the request with (400|413|422)\b|failures in a row")


def ends_the_grid(error: Exception, is_paid: bool) -> bool:
    """Whether the error would strike the next setting too, or asks for a stop.

    A paid service's fault counts as lasting unless it is known to be about one job. Bad
    credentials, a spent quota, a retired device and a long outage all stop the grid.
    """
    if isinstance(error, BudgetError | CancelledError | RunBusyError | StorageError):
        return True
    return is_paid and isinstance(error, JobError) and not _ABOUT_ONE_JOB.search(str(error))
