"""Reading the result of a job that has ended, or the reason that it has none."""

from typing import Any

from qiskit.providers import JobError as QiskitJobError
from qiskit_ibm_runtime import RuntimeJobV2
from qiskit_ibm_runtime.exceptions import RuntimeJobMaxTimeoutError

from qiskit_qnn.backends.ibm.faults import TransientError
from qiskit_qnn.backends.ibm.statuses import ran_too_long


def result_of(job: RuntimeJobV2) -> Any:
    """Fetch a finished job's result. An unreadable one counts as a transient fault."""
    try:
        result = job.result()
    except (ValueError, TypeError):
        result = None
    if result is None:
        raise TransientError("the result came back empty or garbled.")
    return result


def failure_of(job: RuntimeJobV2) -> tuple[str, bool]:
    """Find out why a job failed, and whether it was cut off at its time limit."""
    status = job.status()
    if status != "ERROR":
        # The client would wait for ever for the result of a job with this status.
        is_cut_off = ran_too_long(status)
        return (
            "it ran past its time limit" if is_cut_off else f"its status is {status!r}"
        ), is_cut_off
    try:
        job.result()
    except RuntimeJobMaxTimeoutError:
        return "it ran past its time limit", True
    except QiskitJobError as error:
        return error.message.removeprefix("Unable to retrieve job result. "), False
    raise AssertionError("A failed job gave a result.")
