"""Getting a job to the service exactly once."""

from collections.abc import Mapping
from typing import Any

from qiskit_ibm_runtime.executor_sampler import Sampler
from qiskit_ibm_runtime.utils.default_session import get_cm_session

from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.ibm.faults import RefusedError, TransientError
from qiskit_qnn.backends.ibm.modes import JobMode
from qiskit_qnn.backends.ibm.pubs import pubs_of
from qiskit_qnn.backends.ibm.tracking import TrackedJob
from qiskit_qnn.errors import BudgetError, ConfigError, QNNError


def send(tracked: TrackedJob, job: Job, mode: JobMode, sampler_options: Mapping[str, Any]) -> None:
    """Journal a job, reserve its cost and send it.

    An attempt that may have reached the service is looked for before another is sent.
    """
    service = tracked.service
    # Whether the latest try may have reached the service, and whether any before it may have.
    is_in_doubt, was_in_doubt = False, tracked.record.sends > 0

    def post() -> None:
        nonlocal is_in_doubt, was_in_doubt
        if is_in_doubt:
            if tracked.find():
                return
            tracked.mark_unseen()
            is_in_doubt, was_in_doubt = False, True
        service.check_quota()
        mode.drop_if_expired()
        tracked.note(session=mode.session_tag())
        # Reserving waits while an unseen try is in the way, and that try may turn up meanwhile.
        try:
            limit = mode.reserve(tracked.record)
        except BudgetError:
            if tracked.look():
                return
            raise
        if tracked.look():
            return
        options = {
            **sampler_options,
            "max_execution_time": limit,
            "environment": {"job_tags": ["qiskit-qnn", tracked.record.tag]},
        }
        sampler = Sampler(mode.destination(), options)
        tracked.note(sends=tracked.record.sends + 1)
        is_in_doubt = True
        try:
            sent = service.caller.once(lambda: sampler.run(pubs_of(job), shots=job.shots))
        except RefusedError as error:
            is_in_doubt = False
            service.check_offered(tracked.record.device)
            if mode.drop_if_expired():
                raise TransientError(str(error)) from None
            raise
        tracked.attach(sent)

    if get_cm_session() is not None:
        raise ConfigError(
            "A Session or Batch of your own is open, and the ledger can't see what it costs. "
            'Leave its `with` block, and set mode = "session" or "batch" in the entry.'
        )
    try:
        service.caller.with_retries(f"send a job to {tracked.record.device}", post)
    except QNNError:
        # After a try in doubt the record stays open, in case that job shows up late.
        if not (is_in_doubt or was_in_doubt):
            tracked.forget()
        raise
