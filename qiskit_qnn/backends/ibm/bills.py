"""Reading IBM's bills, and updating the ledger with them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate, islice
from typing import Any, NamedTuple

from qiskit_ibm_runtime import RuntimeJobV2

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.faults import NotFoundError, TransientError
from qiskit_qnn.backends.ibm.service import Service
from qiskit_qnn.backends.ibm.statuses import has_ended
from qiskit_qnn.backends.ibm.unseen import look_for_unseen
from qiskit_qnn.errors import JobError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.ledger import SECONDS, Charge, Ledger

# Bills arrive oldest first, so after a few that are still pending the rest will be too.
_PENDING_BEFORE_GIVING_UP = 4


class Bill(NamedTuple):
    """What IBM reports for a job or a session. A figure that it leaves out is None."""

    seconds: float | None
    resource_units: float | None
    is_final: bool


def read_bill(usage: Any) -> Bill:
    """Read the bill in a ``usage`` object, with or without the time field that IBM will remove."""
    seconds = read_amount(usage, "qpu_charge_time_seconds")
    details = _field(usage, "details")
    if seconds is None and details and isinstance(details, list):
        # A job or a session has only QPU metrics, and those are in seconds.
        parts = [read_amount(_field(detail, "metric"), "value") for detail in details]
        seconds = None if None in parts else sum(filter(None, parts))
    return Bill(
        seconds, read_amount(usage, "value"), _field(usage, "status") not in (None, "pending")
    )


def read_amount(answer: Any, name: str) -> float | None:
    """Read a number from one of IBM's answers, or give None if it is missing or makes no sense."""
    value = _field(answer, name)
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else None


def billed_job(service: Service, job: RuntimeJobV2, charge: Charge) -> Charge:
    """Update an ended job's charge from its bill. It stays pending until the bill is final."""
    usage, trouble = None, "IBM's answer holds none."
    try:
        usage = _field(service.caller.once(job.metrics), "usage")
    except JobError as error:
        trouble = str(error)
    if not usage and charge.stage == "open":
        notify(
            f"Couldn't get the bill for the job {job.job_id()}: {trouble} "
            "Until it comes, the job counts at its time limit."
        )
    bill, charge = read_bill(usage), charge.replace(remote_id=job.job_id())
    if not bill.is_final:
        return charge.replace(stage="pending", amount=max(charge.amount, bill.seconds or 0.0))
    charge = charge.replace(resource_units=bill.resource_units)
    if bill.seconds is None:
        return billed_at_limit(charge, "gives no seconds")
    if job.done() and charge.estimate:
        charge = charge.replace(overrun=bill.seconds / charge.estimate)
    return charge.replace(stage="billed", amount=bill.seconds)


def billed_session(details: dict[str, Any], charge: Charge) -> Charge:
    """Update a session's charge to its time on the clock since its first job began."""
    bill, is_closed = read_bill(details.get("usage")), details.get("state") == "closed"
    readings = (read_amount(details, "elapsed_time"), bill.seconds, _clock(details))
    seconds = next((reading for reading in readings if reading is not None), None)
    charge = charge.replace(resource_units=bill.resource_units)
    if seconds is None and is_closed and (bill.resource_units or charge.jobs):
        return billed_at_limit(charge, "gives no seconds")
    return charge.replace(
        amount=charge.amount if seconds is None else seconds,
        stage="billed" if is_closed else charge.stage,
    )


def billed_at_limit(charge: Charge, problem: str) -> Charge:
    """Close a charge whose bill will never be known, at the most that it can have cost."""
    if charge.stage == "billed":
        return charge
    most = max(charge.amount, charge.limit)
    notify(
        f"IBM's bill for {charge.remote_id} {problem}, so it counts at its time limit, "
        f"{most:.0f} s. It may have cost less."
    )
    return charge.replace(stage="billed", amount=most, is_at_limit=True)


def update_bills(
    service: Service, ledger: Ledger, thoroughly: bool = False, waited: float = 0.0
) -> None:
    """Enter the bills that have come in, whichever run they belong to.

    A charge that can't be looked up now stays as it is. With ``thoroughly``, every charge is looked
    up, on any instance that the account can reach. ``waited`` is how many seconds the caller has
    been waiting for bills.
    """
    for tag, charge in ledger.unbilled().items():
        if charge.unseen_since is not None and (thoroughly or charge.instance == service.crn):
            with suppress(JobError):
                payer = service.of_instance(charge.instance or service.crn)
                look_for_unseen(payer, ledger, tag, charge, waited)
    unbilled = [
        (tag, charge)
        for tag, charge in ledger.unbilled().items()
        if charge.remote_id and (thoroughly or charge.instance == service.crn)
    ]
    in_vain = 0
    for tag, charge in sorted(unbilled, key=lambda item: not item[1].is_session):
        try:
            news = _look_up(service.of_instance(charge.instance or service.crn), charge)
        except NotFoundError:
            news = billed_at_limit(charge, "is no longer there")
        except TransientError:
            return
        except JobError:
            news = charge
        if news != charge:
            ledger.enter(tag, news, SECONDS)
        in_vain += news.stage == "pending"
        if in_vain == _PENDING_BEFORE_GIVING_UP and not thoroughly:
            return


def wait_for_bills(
    service: Service,
    ledger: Ledger,
    show_status: Callable[[str], object],
    reason: str = "Too little is left while earlier jobs' bills aren't final.",
) -> Iterator[None]:
    """Yield at once, and then each time that bills have been asked for, for a bounded time.

    The caller leaves the loop when it has what it needs. A long wait is announced with ``reason``.
    """
    yield
    update_bills(service, ledger, thoroughly=True)
    yield
    pauses = list(islice(pace.polls(), pace.POLLS_FOR_BILLS))
    notify(f"{reason} Waiting up to {sum(pauses):.0f} s for IBM's bills.")
    for pause, waited in zip(pauses, accumulate(pauses), strict=True):
        show_status(f"waiting for IBM's bills: {len(ledger.unbilled())} to come")
        time.sleep(pause)
        update_bills(service, ledger, thoroughly=True, waited=waited)
        yield


def _look_up(service: Service, charge: Charge) -> Charge:
    once = service.caller.once
    if charge.is_session:
        details = once(lambda: service.client.session_details(charge.remote_id))
        return billed_session(details, charge)
    job = once(lambda: service.job(charge.remote_id))
    return billed_job(service, job, charge) if has_ended(once(job.status)) else charge


def _clock(details: dict[str, Any]) -> float | None:
    """Work out a session's seconds from its timestamps. Its last job may end after it closes."""
    if not details.get("started_at"):
        return None
    ends = (
        details.get("closed_at") or datetime.now(UTC).isoformat(),
        details.get("last_job_completed"),
    )
    end = max(datetime.fromisoformat(stamp) for stamp in ends if stamp)
    return max((end - datetime.fromisoformat(details["started_at"])).total_seconds(), 0.0)


def _field(answer: Any, name: str) -> Any:
    return answer.get(name) if isinstance(answer, dict) else None
