"""Bringing the ledger into line with what IBM reports."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from qiskit_ibm_runtime import RuntimeJobV2

from qiskit_qnn.backends.ibm.faults import NotFoundError
from qiskit_qnn.backends.ibm.service import Service
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.ledger import Charge, Ledger, Unit

SECONDS: Unit = "QPU seconds"
# Bills arrive oldest first, so after a few that are still pending the rest will be too.
_PENDING_BEFORE_GIVING_UP = 4


def billed_job(service: Service, job: RuntimeJobV2, charge: Charge) -> Charge:
    """The charge for a job that has ended. Until its bill can be had, the estimate stands."""
    usage: dict[str, Any] = {}
    with suppress(JobError):
        usage = service.caller.once(job.metrics).get("usage") or {}
    seconds = usage.get("qpu_charge_time_seconds")
    charge = charge.replace(remote_id=job.job_id())
    if seconds is None or usage.get("status", "pending") == "pending":
        return charge.replace(stage="pending", amount=max(charge.amount, seconds or 0.0))
    overrun = charge.overrun
    if job.done() and charge.estimate:
        overrun = seconds / charge.estimate
    return charge.replace(stage="billed", amount=float(seconds), overrun=overrun)


def billed_session(details: dict[str, Any], charge: Charge) -> Charge:
    """The charge for a session, which is its time on the clock since its first job began."""
    seconds, closed = details.get("elapsed_time"), details.get("state") == "closed"
    if seconds is not None:
        return charge.replace(amount=float(seconds), stage="billed" if closed else charge.stage)
    if not details.get("started_at"):
        return charge.replace(stage="billed" if closed else charge.stage)
    end = details.get("closed_at") or datetime.now(UTC).isoformat()
    clock = datetime.fromisoformat(end) - datetime.fromisoformat(details["started_at"])
    amount = min(max(clock.total_seconds(), charge.amount), charge.limit)
    return charge.replace(amount=amount, stage="pending" if closed else charge.stage)


def catch_up(service: Service, ledger: Ledger) -> None:
    """Enter the bills that have come in since, whichever run they belong to.

    It is done in passing: a charge that can't be looked up now stands as it is.
    """
    unbilled = [
        (tag, charge)
        for tag, charge in ledger.unbilled().items()
        if charge.instance == service.crn and charge.remote_id
    ]
    in_vain = 0
    for tag, charge in sorted(unbilled, key=lambda item: not item[1].is_session):
        try:
            news = _look_up(service, charge)
        except NotFoundError:
            news = charge.replace(stage="billed")
        except JobError:
            return
        if news != charge:
            ledger.enter(tag, news, SECONDS)
        in_vain += news.stage == "pending"
        if in_vain == _PENDING_BEFORE_GIVING_UP:
            return


def _look_up(service: Service, charge: Charge) -> Charge:
    once = service.caller.once
    if charge.is_session:
        details = once(lambda: service.client.session_details(charge.remote_id))
        return billed_session(details, charge)
    job = once(lambda: service.job(charge.remote_id))
    return billed_job(service, job, charge) if once(job.in_final_state) else charge
