"""Refusing work that the cap or the instance's quota can't cover, before its first job."""

from collections.abc import Callable

from qiskit_qnn.backends.ibm.bills import update_bills, wait_for_bills
from qiskit_qnn.backends.ibm.modes import JobMode
from qiskit_qnn.backends.ibm.quota import read_quota
from qiskit_qnn.errors import BudgetError


def admit(mode: JobMode, needed: float, note: str, show_status: Callable[[str], object]) -> bool:
    """Raise ``BudgetError`` unless both the cap and the quota cover ``needed`` seconds.

    Bills that aren't final are expected to come as estimated. ``note`` explains the price.
    Returns whether the quota could be judged.
    """
    service, budget = mode.service, mode.budget
    update_bills(service, budget.ledger)
    for _ in wait_for_bills(service, budget.ledger, show_status):
        quota = read_quota(service, budget.ledger, mode.device)
        # Nothing waits while a session's clock runs.
        to_come = 0.0 if mode.open_session else _bills_to_come(mode)
        under_cap = budget.cap - budget.ledger.spent() - mode.margin
        # IBM's figure may hold those bills already, which only their arrival will show.
        if not quota.seconds - to_come < needed <= min(quota.seconds, under_cap):
            break
    under_quota = max(quota.seconds - to_come, 0.0)
    if needed > under_quota and under_quota < under_cap:
        raise BudgetError(
            f"This work needs about {needed:,.1f} QPU seconds, but the IBM instance's quota has "
            f"{under_quota:,.1f} left.{note} Wait until it renews, or name another 'instance' in "
            "the entry.",
            affordable=under_quota / needed,
        )
    budget.admit(needed, mode.margin, note)
    return quota.is_known


def _bills_to_come(mode: JobMode) -> float:
    """Add up the estimates of this instance's jobs that have no final bill."""
    charges = mode.budget.ledger.unbilled().values()
    return sum(c.amount for c in charges if c.instance == mode.service.crn and not c.is_session)
