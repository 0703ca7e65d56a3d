"""Getting a job to the service exactly once."""

from qiskit_ibm_runtime.executor_sampler import Sampler
from qiskit_ibm_runtime.utils.default_session import get_cm_session

from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.ibm.faults import PassingError, RefusedError
from qiskit_qnn.backends.ibm.flight import Flight
from qiskit_qnn.backends.ibm.modes import JobMode
from qiskit_qnn.backends.pubs import pubs_of
from qiskit_qnn.errors import ConfigError, QNNError


def send(flight: Flight, job: Job, mode: JobMode) -> None:
    """Journal, reserve, send. A try that may have reached the service is looked for first."""
    service = flight.service
    is_in_doubt = False

    def post() -> None:
        nonlocal is_in_doubt
        if is_in_doubt and flight.find():
            return
        is_in_doubt = False
        service.check_quota()
        mode.drop_if_expired()
        flight.note(session=mode.session_tag())
        options = {
            **job.options,
            "max_execution_time": mode.reserve(flight.record),
            "environment": {"job_tags": ["qiskit-qnn", flight.record.tag]},
        }
        sampler = Sampler(mode.destination(), options)
        flight.note(sends=flight.record.sends + 1)
        is_in_doubt = True
        try:
            sent = service.caller.once(lambda: sampler.run(pubs_of(job), shots=job.shots))
        except RefusedError as error:
            is_in_doubt = False
            service.check_offered(flight.record.device)
            if mode.drop_if_expired():
                raise PassingError(str(error)) from None
            raise
        flight.attach(sent)

    if get_cm_session() is not None:
        raise ConfigError(
            "A Session or Batch of your own is open, and the ledger can't see what it costs. "
            'Leave its `with` block, and set mode = "session" or "batch" in the entry.'
        )
    try:
        service.caller.patiently(f"send a job to {flight.record.device}", post)
    except QNNError:
        # After an earlier try in doubt the record stays open, in case that job shows up late.
        if not is_in_doubt and flight.record.sends <= 1:
            flight.forget()
        raise
