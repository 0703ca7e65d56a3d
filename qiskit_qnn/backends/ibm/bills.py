"""What IBM has billed, may yet bill and still allows, and keeping the ledger true to that.

A job that may have reached the service, but isn't in its list of jobs, is *unseen*. It gets a
charge of its own, which costs nothing. For a short time that charge holds room under the cap for
the job. For a longer time it makes every run on the ledger look for the job.
"""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from qiskit_ibm_runtime import RuntimeJobV2

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.client import (
    NotFoundError,
    Runtime,
    TransientError,
    cancel_job,
    has_ended,
)
from qiskit_qnn.errors import JobError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.ledger import SECONDS, Charge, Ledger

# Bills arrive oldest first, so after a few that are still pending the rest will be too.
_PENDING_BEFORE_GIVING_UP = 4
_RECENT_JOBS = 20
_UNSEEN = "/unseen"


def billed_job(runtime: Runtime, job: RuntimeJobV2, charge: Charge) -> Charge:
    """Update an ended job's charge from its bill. It stays pending until the bill is final."""
    usage, trouble = None, "IBM's answer holds none."
    try:
        usage = _field(runtime.caller.once(job.metrics), "usage")
    except JobError as error:
        trouble = str(error)
    if not usage and charge.stage == "open":
        notify(
            f"Couldn't get the bill for the job {job.job_id()}: {trouble} "
            "Until it comes, the job counts at its time limit."
        )
    bill, charge = _read_bill(usage), charge.replace(remote_id=job.job_id())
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
    bill, is_closed = _read_bill(details.get("usage")), details.get("state") == "closed"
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
    runtime: Runtime, ledger: Ledger, thoroughly: bool = False, waited: float = 0.0
) -> None:
    """Enter the bills that have come in, whichever run they belong to.

    A charge that can't be looked up now stays as it is. With ``thoroughly``, every charge is looked
    up, on any instance that the account can reach. ``waited`` is how many seconds the caller has
    been waiting for bills.
    """
    for tag, charge in ledger.unbilled().items():
        if charge.unseen_since is not None and (thoroughly or charge.instance == runtime.crn):
            with suppress(JobError):
                payer = runtime.of_instance(charge.instance or runtime.crn)
                _look_for_unseen(payer, ledger, tag, charge, waited)
    unbilled = [
        (tag, charge)
        for tag, charge in ledger.unbilled().items()
        if charge.remote_id and (thoroughly or charge.instance == runtime.crn)
    ]
    in_vain = 0
    for tag, charge in sorted(unbilled, key=lambda item: not item[1].is_session):
        try:
            news = _look_up(runtime.of_instance(charge.instance or runtime.crn), charge)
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


def copy_tag(tag: str, job_id: str) -> str:
    """Give the ledger's tag for a duplicate job, which the service has under the same ``tag``."""
    return f"{tag}/{job_id}"


def mark_unseen(ledger: Ledger, tag: str, is_abandoned: bool = False) -> None:
    """Turn the reservation of a job that was sent and not found into an unseen charge."""
    if not ledger.starting_with(tag):
        return
    with ledger.editing(SECONDS) as charges:
        reserved, unseen = charges.pop(tag, None), charges.get(tag + _UNSEEN)
        if reserved:
            unseen = reserved.replace(
                amount=0.0,
                limit=max(reserved.limit, unseen.limit if unseen else 0.0),
                unseen_since=time.time(),
                unseen_hold=reserved.limit + (unseen.unseen_hold if unseen else 0.0),
            )
        if unseen:
            charges[tag + _UNSEEN] = unseen.replace(is_abandoned=is_abandoned)


def mark_seen(ledger: Ledger, tag: str, job_id: str, sends: int) -> None:
    """Remove the stand-in charges of a job that has been found and has the charge ``tag``."""
    ledger.release(copy_tag(tag, job_id), SECONDS)
    if sends == 1:
        ledger.release(tag + _UNSEEN, SECONDS)


def highest_limit(ledger: Ledger, tag: str) -> float:
    """Give the highest time limit that any attempt at a job was sent with."""
    return max((charge.limit for charge in ledger.starting_with(tag).values()), default=0.0)


class Quota(NamedTuple):
    """What is left of an instance's quota. The default is no limit."""

    #: QPU seconds left, by IBM's figures. They may leave out bills that aren't final.
    seconds: float = float("inf")
    #: False for a quota in resource units, while no bill has shown what a second costs in them.
    is_known: bool = True


def read_quota(runtime: Runtime, ledger: Ledger, device: str) -> Quota:
    """Ask IBM for the instance's limit, and subtract what it has consumed.

    IBM's client also counts down an allocation, but that only sets priority in the queue.
    """
    usage = runtime.caller.with_retries("read the instance's quota", runtime.client.cloud_usage)

    def left(unit: str) -> float | None:
        limit = read_amount(usage, f"usage_limit_{unit}")
        return (
            max(limit - (read_amount(usage, f"usage_consumed_{unit}") or 0.0), 0.0)
            if limit
            else None
        )

    if usage.get("usage_limit_reached"):
        # No work fits, however little, and `Runtime.check_quota` says so before any is sent.
        return Quota()
    if (seconds := left("seconds")) is not None:
        return Quota(seconds)
    if (units := left("ru")) is None:
        return Quota()
    rate = _units_per_second(runtime, ledger, device)
    return Quota(units / rate) if rate else Quota(is_known=False)


def _units_per_second(runtime: Runtime, ledger: Ledger, device: str) -> float | None:
    """Find the resource units that a second cost in the latest bill, preferably this device's."""
    for charge in reversed(ledger.latest_overruns(device, _RECENT_JOBS)):
        has_seconds = charge.amount and not charge.is_at_limit
        if charge.instance == runtime.crn and charge.resource_units and has_seconds:
            return charge.resource_units / charge.amount
    jobs = []
    with suppress(JobError):
        jobs = runtime.caller.once(lambda: runtime.client.jobs_get(limit=_RECENT_JOBS))["jobs"]
    for job in sorted(jobs, key=lambda job: job.get("backend") != device):
        bill = _read_bill(job.get("usage"))
        if bill.is_final and bill.resource_units and bill.seconds:
            return bill.resource_units / bill.seconds
    return None


def _look_for_unseen(
    runtime: Runtime, ledger: Ledger, unseen_tag: str, unseen: Charge, waited: float
) -> None:
    """Charge for any unseen job that has turned up, and cancel it unless its run needs it.

    The caller has already been looking for ``waited`` seconds.
    """
    tag, once = unseen_tag.removesuffix(_UNSEEN), runtime.caller.once
    age = max(time.time() - (unseen.unseen_since or 0.0), waited)
    jobs = once(lambda: runtime.jobs_tagged(tag))
    found = unseen.replace(amount=unseen.estimate, unseen_since=None, unseen_hold=0.0)
    with ledger.editing(SECONDS) as charges:
        own = charges.get(tag)
        # While the run is sending again, a job with this tag may be the new one.
        is_sending = own is not None and own.remote_id is None
        others = [] if is_sending else [j for j in jobs if not own or j.job_id() != own.remote_id]
        for job in others:
            if copy_tag(tag, job.job_id()) not in charges:
                charges[copy_tag(tag, job.job_id())] = found.replace(remote_id=job.job_id())
        if charges.get(unseen_tag) == unseen:
            if age >= pace.UNSEEN_SEARCH and not is_sending:
                del charges[unseen_tag]
            elif age >= pace.UNSEEN_HOLD and unseen.unseen_hold:
                charges[unseen_tag] = unseen.replace(unseen_hold=0.0)
    # While the run's own job is in flight, the run chooses which of the two to keep.
    is_needless = own.stage != "open" if own else unseen.is_abandoned
    for job in others if is_needless else ():
        if once(partial(cancel_job, job)):
            notify(f"Cancelled the job {job.job_id()}, which IBM listed too late to be of use.")


def _look_up(runtime: Runtime, charge: Charge) -> Charge:
    once = runtime.caller.once
    if charge.is_session:
        details = once(lambda: runtime.client.session_details(charge.remote_id))
        return billed_session(details, charge)
    job = once(lambda: runtime.job(charge.remote_id))
    return billed_job(runtime, job, charge) if has_ended(once(job.status)) else charge


class _Bill(NamedTuple):
    """What IBM reports for a job or a session. A figure that it leaves out is None."""

    seconds: float | None
    resource_units: float | None
    is_final: bool


def _read_bill(usage: Any) -> _Bill:
    """Read the bill in a ``usage`` object, with or without the time field that IBM will remove."""
    seconds = read_amount(usage, "qpu_charge_time_seconds")
    details = _field(usage, "details")
    if seconds is None and details and isinstance(details, list):
        # A job or a session has only QPU metrics, and those are in seconds.
        parts = [read_amount(_field(detail, "metric"), "value") for detail in details]
        seconds = None if None in parts else sum(filter(None, parts))
    return _Bill(
        seconds, read_amount(usage, "value"), _field(usage, "status") not in (None, "pending")
    )


def read_amount(answer: Any, name: str) -> float | None:
    """Read a number from one of IBM's answers, or give None if it is missing or makes no sense."""
    value = _field(answer, name)
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else None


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
