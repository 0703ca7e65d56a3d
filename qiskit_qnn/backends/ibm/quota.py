"""What is left of an IBM instance's own quota."""

from contextlib import suppress
from typing import NamedTuple

from qiskit_qnn.backends.ibm.bills import read_amount, read_bill
from qiskit_qnn.backends.ibm.service import Service
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.ledger import Ledger

_RECENT_JOBS = 20


class Quota(NamedTuple):
    """What is left of an instance's quota. The default is no limit."""

    #: QPU seconds left, by IBM's figures. They may leave out bills that aren't final.
    seconds: float = float("inf")
    #: False for a quota in resource units, while no bill has shown what a second costs in them.
    is_known: bool = True


def read_quota(service: Service, ledger: Ledger, device: str) -> Quota:
    """Ask IBM for the instance's limit, and subtract what it has consumed.

    IBM's client also counts down an allocation, but that only sets priority in the queue.
    """
    usage = service.caller.with_retries("read the instance's quota", service.client.cloud_usage)

    def left(unit: str) -> float | None:
        limit = read_amount(usage, f"usage_limit_{unit}")
        return (
            max(limit - (read_amount(usage, f"usage_consumed_{unit}") or 0.0), 0.0)
            if limit
            else None
        )

    if usage.get("usage_limit_reached"):
        # No work fits, however little, and `Service.check_quota` says so before any is sent.
        return Quota()
    if (seconds := left("seconds")) is not None:
        return Quota(seconds)
    if (units := left("ru")) is None:
        return Quota()
    rate = _units_per_second(service, ledger, device)
    return Quota(units / rate) if rate else Quota(is_known=False)


def _units_per_second(service: Service, ledger: Ledger, device: str) -> float | None:
    """Find the resource units that a second cost in the latest bill, preferably this device's."""
    for charge in reversed(ledger.latest_overruns(device, _RECENT_JOBS)):
        if charge.instance == service.crn and charge.resource_units and charge.amount:
            return charge.resource_units / charge.amount
    jobs = []
    with suppress(JobError):
        jobs = service.caller.once(lambda: service.client.jobs_get(limit=_RECENT_JOBS))["jobs"]
    for job in sorted(jobs, key=lambda job: job.get("backend") != device):
        bill = read_bill(job.get("usage"))
        if bill.is_final and bill.resource_units and bill.seconds:
            return bill.resource_units / bill.seconds
    return None
