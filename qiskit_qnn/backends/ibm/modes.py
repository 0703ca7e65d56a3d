"""The three ways to queue jobs, and how each is reserved in the ledger."""

import math
from contextlib import suppress

from qiskit_ibm_runtime import Batch, IBMBackend, Session

from qiskit_qnn.backends.ibm.bills import SECONDS, billed_session, catch_up
from qiskit_qnn.backends.ibm.faults import RefusedError
from qiskit_qnn.backends.ibm.service import Service
from qiskit_qnn.errors import JobError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.journal import JobRecord, new_tag
from qiskit_qnn.runs.ledger import Charge, Ledger

# Closing happens on the way out, often after Ctrl-C, so it mustn't take minutes.
_TRIES_TO_CLOSE = 3


def time_limit(expected: float, free: float) -> int:
    """A job's ``max_execution_time``, in whole seconds.

    A job that is cut off is paid for and gives nothing, so there is room for the estimate to be
    well out. It takes at most half of the rest, which other processes may need meanwhile.
    """
    least = math.ceil(expected)
    return least + math.floor(min(max(2 * expected, 10), (free - least) / 2))


class JobMode:
    """Each job queues alone and is billed for its own QPU time."""

    #: The tag of the session that this process holds, or is about to.
    open_session: str | None = None

    def __init__(self, service: Service, device: str, budget: Budget) -> None:
        self.service, self.device, self.budget = service, device, budget

    def session_tag(self) -> str | None:
        """The tag of the session that will pay for the next job, to be journalled with it."""
        return None

    def reserve(self, record: JobRecord) -> int:
        """Set money aside for a job, and return its time limit."""
        expected = self._expected(record)

        def charge_for(free: float) -> Charge:
            limit = time_limit(expected, free)
            return self._charge(expected).replace(limit=float(limit), estimate=record.estimate)

        return int(self.budget.reserve(record.tag, math.ceil(expected), charge_for).limit)

    def cost_of(self, record: JobRecord) -> float:
        """The seconds that a job which has ended has cost, with any duplicates of it."""
        own = [c.amount for c in Ledger(record.ledger).starting_with(record.tag).values()]
        return sum(own) if own else record.estimate

    def destination(self) -> IBMBackend | Session:
        return self.service.device(self.device)

    def drop_if_expired(self) -> bool:
        """Whether the batch or session had ended, in which case the next job opens another."""
        return False

    def close(self, is_idle: bool) -> None:
        """``is_idle`` says that no job is in flight."""

    def _expected(self, record: JobRecord) -> float:
        return record.estimate * self.budget.correction(self.device)

    def _charge(self, amount: float) -> Charge:
        return Charge(amount=amount, device=self.device, instance=self.service.crn)


class BatchMode(JobMode):
    """Jobs are grouped, and billed as if they weren't."""

    _group: Session | None = None
    _word = "batch"

    def destination(self) -> Session:
        if self._group is None:
            self._group = Batch(self.service.device(self.device))
        return self._group

    def drop_if_expired(self) -> bool:
        if self._group is None:
            return False
        details = self._group.details()
        if details["accepting_jobs"] and details["state"] not in ("closed", "pending_closed"):
            return False
        notify(f"The {self._word} {self._group.session_id} has expired. Opening another.")
        self.close(is_idle=True)
        return True

    def close(self, is_idle: bool) -> None:
        group, self._group = self._group, None
        if group is not None:
            # A batch that is left open costs nothing.
            with suppress(JobError):
                self.service.caller.once(group.close)


class SessionMode(BatchMode):
    """The device is ours alone, and billed by the clock. The session is the one charge."""

    _word = "session"
    _clock = 0.0

    def session_tag(self) -> str:
        self.open_session = self.open_session or new_tag()
        return self.open_session

    def cost_of(self, record: JobRecord) -> float:
        """The time on the clock since the job before."""
        catch_up(self.service, self.budget.ledger)
        charge = self.budget.ledger.charge(record.session or "")
        if charge is None or record.session != self.open_session:
            return super().cost_of(record)
        before, self._clock = self._clock, charge.amount
        return self._clock - before

    def reserve(self, record: JobRecord) -> int:
        expected = self._expected(record)
        if self._group is None:
            self._open(expected)
        charge = self.budget.ledger.charge(self.session_tag())
        if charge is None:
            raise JobError("The ledger was reset while this run's session was open.")
        left = charge.limit - charge.amount
        if math.ceil(expected) > left:
            raise self.budget.refusal("The next job", math.ceil(expected), left)
        return time_limit(expected, left)

    def close(self, is_idle: bool) -> None:
        tag = self.open_session
        self.open_session, self._group, self._clock = None, None, 0.0
        if tag is not None:
            close_session(self.service, self.budget.ledger, tag, is_idle)

    def _open(self, expected: float) -> None:
        def charge_for(free: float) -> Charge:
            return self._charge(0.0).replace(limit=float(math.floor(free)), is_session=True)

        device, tag = self.service.device(self.device), self.session_tag()
        charge = self.budget.reserve(tag, math.ceil(expected), charge_for)
        try:
            group = self.service.caller.once(lambda: Session(device, max_time=int(charge.limit)))
        except RefusedError as error:
            raise RefusedError(
                f'{error} The free plan allows no sessions: there, set mode = "job" or "batch".'
            ) from None
        self.budget.ledger.enter(tag, charge.replace(remote_id=group.session_id), SECONDS)
        self._group = group


def close_session(service: Service, ledger: Ledger, tag: str, is_idle: bool) -> None:
    """Stop a session's clock, once any job in it has ended, and enter what it has cost."""
    charge = ledger.charge(tag)
    if charge is None or charge.stage != "open":
        return
    if charge.remote_id is None:
        # No job was sent into it, and the clock starts with the first.
        ledger.release(tag, SECONDS)
        return

    def close() -> Charge:
        if service.client.session_details(charge.remote_id).get("state") != "closed":
            service.client.close_session(charge.remote_id)
        details = service.client.session_details(charge.remote_id)
        return billed_session(details, charge.replace(stage="pending") if is_idle else charge)

    try:
        doing = f"close the session {charge.remote_id}"
        ledger.enter(tag, service.caller.patiently(doing, close, _TRIES_TO_CLOSE), SECONDS)
    except JobError as error:
        notify(f"{error} The session is billed until it ends: close it on IBM Quantum Platform.")


MODES: dict[str, type[JobMode]] = {"job": JobMode, "batch": BatchMode, "session": SessionMode}
