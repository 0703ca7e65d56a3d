"""The three ways to queue jobs, and how each admits work and reserves it in the ledger."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, islice

from qiskit_ibm_runtime import Batch, IBMBackend, Session

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.bills import billed_session, read_quota, update_bills
from qiskit_qnn.backends.ibm.client import RefusedError, Runtime
from qiskit_qnn.backends.ibm.prices import (
    learn_prices,
    safe_limit,
    seconds_in_doubt,
    shared_limit,
    time_limit,
)
from qiskit_qnn.backends.paid.service import Prices
from qiskit_qnn.errors import BudgetError, JobError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.journal import JobRecord, new_tag
from qiskit_qnn.runs.ledger import SECONDS, Budget, Charge, Headroom, Ledger

# Closing happens on the way out, often after Ctrl-C, so it mustn't take minutes.
_TRIES_TO_CLOSE = 3


class JobMode:
    """Each job queues alone and is billed for its own QPU time."""

    #: The tag of the session that this process holds, or is about to.
    open_session: str | None = None
    #: Time limits are whole seconds, so the last job may need this much more than its estimate.
    margin = 1.0
    is_on_the_clock = False

    def __init__(
        self, runtime: Runtime, device: str, budget: Budget, show_status: Callable[[str], object]
    ) -> None:
        self.runtime, self.device, self.budget = runtime, device, budget
        self._show_status, self._planned, self._was_bill_unreadable = show_status, 0.0, False

    def prices(self) -> Prices:
        """Learn what jobs cost in this mode from the ledger as it is now."""
        return learn_prices(self.budget.ledger, self.device, self.is_on_the_clock)

    def admit(self, needed: float, note: str) -> bool:
        """Raise ``BudgetError`` unless both the cap and the quota cover ``needed`` seconds.

        Bills that aren't final are expected to come as estimated. ``note`` explains the price.
        Returns whether the quota could be judged.
        """
        for _ in self.wait_for_bills():
            quota = read_quota(self.runtime, self.budget.ledger, self.device)
            # Don't wait for bills while a session's clock runs.
            to_come = 0.0 if self.open_session else self._bills_to_come()
            under_cap = self.budget.cap - self.budget.ledger.spent() - self.margin
            # IBM's figure may already hold those bills. Wait for them only if that decides it.
            if not quota.seconds - to_come < needed <= min(quota.seconds, under_cap):
                break
        under_quota = max(quota.seconds - to_come, 0.0)
        if needed > under_quota and under_quota < under_cap:
            raise BudgetError(
                f"This work needs about {needed:,.1f} QPU seconds, but the IBM instance's quota "
                f"has {under_quota:,.1f} left.{note} Wait until it renews, or name another "
                "'instance' in the entry.",
                affordable=under_quota / needed,
            )
        self.budget.admit(needed, self.margin, note)
        return quota.is_known

    def wait_for_bills(
        self, reason: str = "Too little is left while earlier jobs' bills aren't final."
    ) -> Iterator[None]:
        """Yield at once, and then each time that bills have been asked for, for a bounded time.

        The caller leaves the loop when it has what it needs. ``reason`` explains a long wait.
        """
        ledger = self.budget.ledger
        yield
        update_bills(self.runtime, ledger, thoroughly=True)
        yield
        pauses = list(islice(pace.polls(), pace.POLLS_FOR_BILLS))
        notify(f"{reason} Waiting up to {sum(pauses):.0f} s for IBM's bills.")
        for pause, waited in zip(pauses, accumulate(pauses), strict=True):
            self._show_status(f"waiting for IBM's bills: {len(ledger.unbilled())} to come")
            time.sleep(pause)
            update_bills(self.runtime, ledger, thoroughly=True, waited=waited)
            yield

    def prepare(self, record: JobRecord, planned: float) -> None:
        """Get ready to send a job. ``planned`` is the seconds of it and of the jobs after it."""
        self._planned = planned

    def session_tag(self) -> str | None:
        """Give the tag of the session that will pay for the next job, if there is one."""
        return None

    def reserve(self, record: JobRecord, forecast: float = 0.0) -> int:
        """Set money aside for a job, and return its time limit.

        ``forecast`` is the seconds that the service has said it would take, if it has.
        """

        def charge_for(room: Headroom, prices: Prices) -> Charge:
            expected, free = prices.job_seconds(record.formula, record.sets), room.free
            limit = time_limit(expected, free, seconds_in_doubt(record.sets, prices))
            if room.has_late_bills or self._was_bill_unreadable:
                limit = min(limit, shared_limit(expected, free, self._planned))
            limit = max(limit, safe_limit(max(expected, forecast), room.after_bills))
            charge = self._charge(expected).replace(estimate=record.formula, sets=record.sets)
            return charge.replace(limit=float(min(limit, math.floor(free))))

        return int(self._set_aside(record.tag, record, charge_for).limit)

    def cost_of(self, record: JobRecord) -> float:
        """Give the seconds that an ended job has cost, with any duplicates of it."""
        own = Ledger(record.ledger).starting_with(record.tag).values()
        self._was_bill_unreadable = any(charge.is_at_limit for charge in own)
        return sum(charge.amount for charge in own) if own else record.estimate

    def destination(self) -> IBMBackend | Session:
        """Give the device, batch or session that the next job is sent to."""
        return self.runtime.device(self.device)

    def drop_if_expired(self) -> bool:
        """Drop the batch or session if it has ended, and say so. The next job opens another."""
        return False

    def close(self, is_idle: bool) -> None:
        """Close the batch or session, if any. ``is_idle`` says that no job is in flight."""

    def _set_aside(
        self, tag: str, record: JobRecord, charge_for: Callable[[Headroom, Prices], Charge]
    ) -> Charge:
        """Reserve enough for the job, first waiting for bills if they would leave more room."""

        def reserve(needed: float) -> Charge:
            return self.budget.reserve(
                tag, needed, lambda free: charge_for(room._replace(free=free), prices)
            )

        for _ in self.wait_for_bills():
            room, prices = self.budget.room(tag), self.prices()
            expected = prices.job_seconds(record.formula, record.sets)
            lead = self._seconds_before_job(prices)
            if room.after_bills < lead + math.ceil(expected):
                update_bills(self.runtime, self.budget.ledger, thoroughly=True)
                room = self.budget.room(tag)
                if room.after_bills < lead + math.ceil(expected):
                    break
            with suppress(BudgetError):
                return reserve(lead + safe_limit(expected, room.after_bills - lead))
        return reserve(lead + math.ceil(expected))

    def _seconds_before_job(self, prices: Prices) -> int:
        """Give the whole seconds that are expected to be billed before a job begins."""
        return 0

    def _bills_to_come(self) -> float:
        """Add up the estimates of this instance's jobs that have no final bill."""
        charges = self.budget.ledger.unbilled().values()
        return sum(c.amount for c in charges if c.instance == self.runtime.crn and not c.is_session)

    def _charge(self, amount: float) -> Charge:
        return Charge(amount=amount, device=self.device, instance=self.runtime.crn)


class _BatchMode(JobMode):
    """Jobs are grouped in a batch, and each is still billed for its own QPU time."""

    _group: Session | None = None
    _word = "batch"

    def destination(self) -> Session:
        if self._group is None:
            self._group = Batch(self.runtime.device(self.device))
        return self._group

    def drop_if_expired(self) -> bool:
        if self._group is None or self.runtime.accepts_jobs(self._group.session_id):
            return False
        notify(f"The {self._word} {self._group.session_id} has expired. Opening another.")
        self.close(is_idle=True)
        return True

    def close(self, is_idle: bool) -> None:
        group, self._group = self._group, None
        if group is not None:
            # A batch that is left open costs nothing.
            with suppress(JobError):
                self.runtime.caller.once(group.close)


class _SessionMode(_BatchMode):
    """Jobs run in a session, which holds the device and is billed by the clock as one charge.

    A job that has begun runs on past the session's ``max_time``. So part of the charge is kept back
    from ``max_time``, and that part is also every job's time limit.
    """

    # The clock before a job is rounded up too, and must not have run out when the job begins.
    margin = 3.0
    is_on_the_clock = True
    _word = "session"
    _clock = 0.0

    def prepare(self, record: JobRecord, planned: float) -> None:
        """Close the session if this job needs more of its clock, or a higher limit, than it has."""
        super().prepare(record, planned)
        charge = self.budget.ledger.charge(self.open_session) if self.open_session else None
        if charge is None:
            return
        prices, left = self.prices(), charge.limit - charge.amount
        expected = prices.job_seconds(record.formula, record.sets)
        lead = self._seconds_before_job(prices)
        if charge.kept_back < safe_limit(expected, left - lead) or left - charge.kept_back < lead:
            self.close(is_idle=True)

    def session_tag(self) -> str:
        self.open_session = self.open_session or new_tag()
        return self.open_session

    def cost_of(self, record: JobRecord) -> float:
        """Give the session's seconds since the job before, and record them for later prices."""
        ledger = self.budget.ledger
        update_bills(self.runtime, ledger)
        charge = ledger.charge(record.session or "")
        if charge is None or record.session != self.open_session:
            return super().cost_of(record)
        before, self._clock = self._clock, charge.amount
        if record.state == "done" and not charge.is_at_limit:
            charge = charge.replace(
                jobs=charge.jobs + 1,
                sets=charge.sets + record.sets,
                estimate=charge.estimate + record.formula,
            )
            overrun = charge.amount / charge.estimate if self._clock > before else None
            ledger.enter(self.session_tag(), charge.replace(overrun=overrun), SECONDS)
        return self._clock - before

    def reserve(self, record: JobRecord, forecast: float = 0.0) -> int:
        if self._group is None:
            self._open(record)
        charge = self.budget.ledger.charge(self.session_tag())
        if charge is None:
            raise JobError("The ledger was reset while this run's session was open.")
        return int(charge.kept_back)

    def close(self, is_idle: bool) -> None:
        tag = self.open_session
        self.open_session, self._group, self._clock = None, None, 0.0
        if tag is not None:
            close_session(self.runtime, self.budget.ledger, tag, is_idle)

    def _seconds_before_job(self, prices: Prices) -> int:
        return math.floor(round(prices.gap, 6)) + 1

    def _open(self, record: JobRecord) -> None:
        """Reserve all that is left to spend for a new session, and open it."""

        def charge_for(room: Headroom, prices: Prices) -> Charge:
            limit, lead = math.floor(room.free), self._seconds_before_job(prices)
            expected = prices.job_seconds(record.formula, record.sets)
            # Time that is kept back is lost to the clock, so doubt takes at most a quarter.
            doubt = min(seconds_in_doubt(record.sets, prices), limit // 4)
            wanted = (
                time_limit(expected, limit - lead, doubt),
                safe_limit(expected, room.after_bills - lead),
            )
            kept_back = float(min(max(wanted), limit - lead))
            return self._charge(0.0).replace(
                limit=float(limit), kept_back=kept_back, is_session=True
            )

        device, tag = self.runtime.device(self.device), self.session_tag()
        charge = self._set_aside(tag, record, charge_for)
        max_time = int(charge.limit - charge.kept_back)
        try:
            group = self.runtime.caller.once(lambda: Session(device, max_time=max_time))
        except RefusedError as error:
            raise RefusedError(
                f'{error} The free plan allows no sessions: there, set mode = "job" or "batch".'
            ) from None
        self.budget.ledger.enter(tag, charge.replace(remote_id=group.session_id), SECONDS)
        self._group = group


def close_session(runtime: Runtime, ledger: Ledger, tag: str, is_idle: bool) -> None:
    """Stop a session's clock, once any job in it has ended, and enter what it has cost."""
    charge = ledger.charge(tag)
    if charge is None or charge.stage != "open":
        return
    if charge.remote_id is None:
        # No job was sent into it, and the clock starts with the first.
        ledger.release(tag, SECONDS)
        return

    def close() -> Charge:
        if runtime.client.session_details(charge.remote_id).get("state") != "closed":
            runtime.client.close_session(charge.remote_id)
        details = runtime.client.session_details(charge.remote_id)
        return billed_session(details, charge.replace(stage="pending") if is_idle else charge)

    try:
        doing = f"close the session {charge.remote_id}"
        ledger.enter(tag, runtime.caller.with_retries(doing, close, _TRIES_TO_CLOSE), SECONDS)
    except JobError as error:
        notify(f"{error} The session is billed until it ends: close it on IBM Quantum Platform.")


MODES: dict[str, type[JobMode]] = {"job": JobMode, "batch": _BatchMode, "session": _SessionMode}
