"""Following a job at IBM's service: finding it, waiting for it or cancelling it, and its bill."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from qiskit.providers import JobError as QiskitJobError
from qiskit_ibm_runtime import RuntimeJobV2
from qiskit_ibm_runtime.exceptions import RuntimeJobMaxTimeoutError

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.hardware.packing import JOB_SECONDS
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.bills import (
    billed_at_limit,
    billed_job,
    copy_tag,
    highest_limit,
    mark_seen,
    mark_unseen,
    read_amount,
)
from qiskit_qnn.backends.ibm.client import (
    PROGRESS,
    Login,
    NotFoundError,
    RefusedError,
    Runtime,
    TransientError,
    cancel_job,
    has_ended,
    ran_too_long,
    was_cancelled,
)
from qiskit_qnn.backends.ibm.modes import close_session
from qiskit_qnn.backends.paid.service import JobFailedError, outcomes_path
from qiskit_qnn.errors import JobError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.journal import CancelledError, JobRecord, Journal
from qiskit_qnn.runs.ledger import SECONDS, Charge, Ledger
from qiskit_qnn.runs.repeats import discard_call

T = TypeVar("T")

# A job that was cut off shows only that it needed more. This is the guess at how much.
_CUT_OFF_FACTOR = 2.0
# IBM's codes for a job that is invalid or too large, which would fail in the same way again.
_INVALID = re.compile(r"Error code (100[123]|1[15]\d\d|32(11|18|20|26)|[678]\d{3});")


class _ExpiredError(JobFailedError):
    """The job's batch or session ended before the job's turn came. These are counted apart."""


class TrackedJob:
    """Follows one journalled job at the service, and keeps its record and its charge up to date.

    Every step may be repeated after a crash, because the journal and the ledger go by the tag.
    """

    def __init__(self, runtime: Runtime, journal: Journal, record: JobRecord) -> None:
        self.runtime, self.journal, self.record = runtime, journal, record
        self.ledger = Ledger(record.ledger)
        self._job: RuntimeJobV2 | None = None

    def note(self, **changes: object) -> None:
        """Change fields of the job's record, and write it to the journal."""
        self.record = self.record.replace(**changes)
        self.journal.write(self.record)

    def find(self) -> bool:
        """Look for the job at the service, which may have it even if sending seemed to fail."""
        if job_id := self.record.job_id:
            self.attach(self._fetch("look up", lambda: self.runtime.job(job_id)))
            return True
        for pause in pace.LOOKS if self.record.sends else ():
            time.sleep(pause)
            if self.look():
                return True
        return False

    def look(self) -> bool:
        """Look once for a job with this tag, and follow the one that has come furthest."""
        copies = self._copies() if self.record.sends else []
        if copies:
            self.attach(max(copies, key=self._progress))
        return bool(copies)

    def attach(self, job: RuntimeJobV2) -> None:
        """Follow this job from now on, and record its id in the journal and the ledger."""
        self._job, tag = job, self.record.tag
        self.note(job_id=job.job_id())
        if self.record.session is None:
            limit = highest_limit(self.ledger, tag)
            self._enter(tag, self._charge().replace(remote_id=job.job_id(), limit=limit))
            mark_seen(self.ledger, tag, job.job_id(), self.record.sends)

    def mark_unseen(self) -> None:
        """Note in the ledger that the job wasn't found, though the service may have taken it."""
        if self.record.sends:
            mark_unseen(self.ledger, self.record.tag)
        else:
            self.ledger.release(self.record.tag, SECONDS)

    def outcomes(self, asked: Job, /, show_status: Callable[[str], object]) -> Bools:
        """Wait for the outcomes. However the job ends, that goes in the ledger and the journal."""
        self._keep_one_copy()
        status = self._wait_for_end(show_status)
        job = self._attached()
        if status == "DONE":
            self._end(job, "done")
            result = self._fetch("fetch the result of", lambda: _result_of(job))
            self._learn_from_timings(result)
            return _bits_of(result, asked)
        name = f"The job {job.job_id()} on {self.record.device}"
        reason, was_cut_off = "it was cancelled", False
        if not was_cancelled(status):
            reason, was_cut_off = self._ask("ask after", lambda: _failure_of(job))
        has_expired = not was_cut_off and self._ask("ask after", lambda: self._has_expired(job))
        self._end(job, "void", was_cut_off)
        reason = self.runtime.caller.redact(reason).rstrip(".")
        if _INVALID.match(reason):
            raise JobFailedError(f"{name} was rejected as invalid: {reason}.", tries=1)
        if has_expired:
            # A job that never ran costs nothing, so it gets as many tries as a request.
            raise _ExpiredError(f"{name} ended with its batch or session: {reason}.", pace.TRIES)
        if was_cancelled(status):
            detail = "" if status == "CANCELLED" else f" ({status!r})"
            raise CancelledError(f"{name} was cancelled{detail}.")
        raise JobFailedError(f"{name} failed: {reason}.", pace.JOB_TRIES, pace.FIRST_PAUSE)

    def forecast(self) -> float:
        """Ask for the service's own estimate of the job's seconds. It is 0 until there is one."""
        estimate = self._ask("ask after", lambda: self._attached().usage_estimation)
        return read_amount(estimate, "quantum_seconds") or 0.0

    def is_queued(self) -> bool:
        return self._progress(self._attached()) == PROGRESS["QUEUED"]

    def cancel(self) -> list[str]:
        """Cancel the job and its duplicates, and return their ids. A finished result is kept."""
        if not self.find():
            if self.record.sends:
                mark_unseen(self.ledger, self.record.tag, is_abandoned=True)
            self.forget()
            return []
        job = self._attached()
        cancelled = self._cancel_copies() + ([job.job_id()] if self._cancel(job) else [])
        self._end(job, "done" if self._status(job) == "DONE" else "void")
        return cancelled

    def forget(self) -> None:
        """Close the record of a job that the service never took."""
        self.ledger.release(self.record.tag, SECONDS)
        self.note(state="void")

    def _wait_for_end(self, show_status: Callable[[str], object]) -> str:
        polls, polls_unknown, pauses = 0, 0, pace.polls()
        began, patience = time.monotonic(), pace.FIRST_REMINDER
        while True:
            job = self._attached()
            status = self._status(job)
            show_status(news := f"job {job.job_id()} {status.lower()} on {self.record.device}")
            if has_ended(status):
                return status
            if (waited := time.monotonic() - began) > patience:
                notify(f"Still waiting after {waited / 60:,.0f} min: {news}.")
                patience = 2 * waited
            polls, polls_unknown = polls + 1, 0 if status in PROGRESS else polls_unknown + 1
            if polls_unknown == pace.POLLS_OF_UNKNOWN_STATUS:
                raise JobError(
                    f"IBM keeps giving the job {job.job_id()} the status {status!r}, which is "
                    "unknown to its client."
                )
            if status == "QUEUED" and polls % pace.POLLS_PER_QUOTA_CHECK == 0:
                self._ask("check the quota for", self.runtime.check_quota)
            is_on_the_clock = self.record.session and not polls_unknown
            time.sleep(pace.FIRST_POLL if is_on_the_clock else next(pauses))
            if self.record.sends > 1:
                self._keep_one_copy()

    def _keep_one_copy(self) -> None:
        """Cancel all but one of the jobs with this tag. One that has begun is the one to keep."""
        own = self._attached()
        others = [copy for copy in self._copies() if copy.job_id() != own.job_id()]
        if others:
            furthest = max(others, key=self._progress)
            if self._progress(furthest) > self._progress(own) == PROGRESS["QUEUED"]:
                self.attach(furthest)
            self._cancel_copies()

    def _progress(self, job: RuntimeJobV2) -> int:
        return PROGRESS.get(self._status(job), 0)

    def _has_expired(self, job: RuntimeJobV2) -> bool:
        """Whether the job is in a batch or a session that takes no more jobs."""
        group = job.session_id
        return bool(group) and not self.runtime.accepts_jobs(group)

    def _end(self, job: RuntimeJobV2, state: str, was_cut_off: bool = False) -> None:
        """Enter an ended job's bill in the ledger, and its state in the journal."""
        if self.record.sends > 1:
            self._cancel_copies()
        if self.record.session is None:
            charge = self._charge()
            if charge.stage != "billed":
                charge = billed_job(self.runtime, job, charge)
            if was_cut_off:
                cost = max(charge.amount, charge.limit)
                charge = self._with_guess(charge, cost)
                if charge.stage == "pending":
                    charge = charge.replace(amount=cost)
            self._enter(self.record.tag, charge)
        elif was_cut_off and (session := self.ledger.charge(self.record.session)):
            # The session pays for the job, so this charge serves only to correct prices.
            lesson = self._new_charge().replace(amount=0.0, stage="billed")
            self._enter(self.record.tag, self._with_guess(lesson, session.kept_back))
        self.note(state=state)

    def _learn_from_timings(self, result: Any) -> None:
        """Go by how long the job ran until its bill comes, or for good if that has no seconds."""
        spans = getattr(result.metadata.get("executor"), "chunk_timing", None)
        charge = self.ledger.charge(self.record.tag)
        if spans and charge and charge.overrun is None:
            timed = JOB_SECONDS + sum((span.stop - span.start).total_seconds() for span in spans)
            # The timings leave out any extra overhead, so they only ever raise a price.
            seconds = max(self.record.estimate, min(timed, charge.limit))
            amount, overrun = max(charge.amount, seconds), seconds / self.record.formula
            self._enter(self.record.tag, charge.replace(amount=amount, overrun=overrun))

    def _with_guess(self, charge: Charge, cut_off_at: float) -> Charge:
        """Record a guess at what a job that was cut off needed, so that prices rise."""
        return charge.replace(overrun=_CUT_OFF_FACTOR * cut_off_at / self.record.formula)

    def _cancel_copies(self) -> list[str]:
        """Cancel every other job with this tag, and charge for whatever they have run."""
        cancelled = []
        for copy in self._copies():
            if copy.job_id() == self.record.job_id:
                continue
            tag = copy_tag(self.record.tag, copy.job_id())
            if self._cancel(copy):
                cancelled.append(copy.job_id())
                notify(f"Cancelled {copy.job_id()}, a duplicate of the job {self.record.job_id}.")
            if self.record.session is None and self.ledger.charge(tag) is None:
                limit = highest_limit(self.ledger, self.record.tag)
                charge = self._new_charge().replace(limit=limit)
                self._enter(tag, billed_job(self.runtime, copy, charge))
        return cancelled

    def _cancel(self, job: RuntimeJobV2) -> bool:
        return self._ask("cancel", partial(cancel_job, job))

    def _copies(self) -> list[RuntimeJobV2]:
        return self._ask("look for", partial(self.runtime.jobs_tagged, self.record.tag))

    def _status(self, job: RuntimeJobV2) -> str:
        return str(self._ask("ask after", job.status))

    def _ask(self, doing: str, call: Callable[[], T]) -> T:
        """Make a request about the job, with retries. ``doing`` names it in an error."""
        doing = f"{doing} the job {self.record.name}"
        try:
            return self.runtime.caller.with_retries(doing, call)
        except RefusedError as error:
            raise type(error)(f"Couldn't {doing}: {error}") from None

    def _fetch(self, doing: str, call: Callable[[], T]) -> T:
        """Ask for the job or its result. If IBM has lost it, it is void but stays counted."""
        try:
            return self._ask(doing, call)
        except NotFoundError:
            if self.record.session is None:
                charge = self._charge().replace(remote_id=self.record.job_id)
                self._enter(self.record.tag, billed_at_limit(charge, "is no longer there"))
            self.note(state="void")
            raise JobError(f"IBM no longer has the job {self.record.name} or its result.") from None

    def _attached(self) -> RuntimeJobV2:
        assert self._job is not None
        return self._job

    def _charge(self) -> Charge:
        # The reservation is gone if the ledger has been reset since.
        return self.ledger.charge(self.record.tag) or self._new_charge()

    def _new_charge(self) -> Charge:
        return Charge(
            amount=self.record.estimate,
            estimate=self.record.formula,
            sets=self.record.sets,
            device=self.record.device,
            instance=self.runtime.crn,
        )

    def _enter(self, tag: str, charge: Charge) -> None:
        self.ledger.enter(tag, charge, SECONDS)


def close_old_sessions(login: Login, journal: Journal, except_for: str | None = None) -> None:
    """Close the sessions that a crash left open, whose clocks are still running."""
    for tag, record in _sessions(journal).items():
        if tag != except_for:
            is_idle = all(job.session != tag for job in journal.open_records())
            close_session(login.runtime(record.instance), Ledger(record.ledger), tag, is_idle)


def cancel_jobs(folder: Path) -> list[str]:
    """Cancel a run's jobs, close its session and settle the ledger. Returns the cancelled ids.

    A fit stays resumable, and keeps a result that is ready. A prediction has no state worth
    keeping, so its folder goes.
    """
    journal = Journal(folder)
    for record in journal.open_records():
        # Another provider's job can't be reached, and it stays counted.
        if not record.instance:
            has_result = outcomes_path(folder, record.tag).exists()
            journal.write(record.replace(state="done" if has_result else "void"))
    left = [*journal.open_records(), *_sessions(journal).values()]
    cancelled = []
    if left:
        login = Login(left[-1].account)
        for record in journal.open_records():
            cancelled += TrackedJob(login.runtime(record.instance), journal, record).cancel()
        close_old_sessions(login, journal)
    discard_call(folder)
    return cancelled


def _sessions(journal: Journal) -> dict[str, JobRecord]:
    """Find the run's sessions that are still open in the ledger, each with one of its jobs."""
    sessions = journal.sessions()
    charges = {tag: Ledger(record.ledger).charge(tag) for tag, record in sessions.items()}
    return {tag: sessions[tag] for tag, c in charges.items() if c and c.stage == "open"}


def _result_of(job: RuntimeJobV2) -> Any:
    """Fetch a finished job's result. An unreadable one counts as a transient fault."""
    try:
        result = job.result()
    except (ValueError, TypeError):
        result = None
    if result is None:
        raise TransientError("the result came back empty or garbled.")
    return result


def _failure_of(job: RuntimeJobV2) -> tuple[str, bool]:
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


def _bits_of(result: Any, job: Job) -> Bools:
    """Read the outcomes in a Sampler's result, as (rows, shots, clbits) with clbit 0 first."""
    register = job.circuit.cregs[0].name
    pubs = [pub.data[register].to_bool_array(order="little") for pub in result]
    bits = np.concatenate([pub.reshape(-1, *pub.shape[-2:]) for pub in pubs])
    if bits.shape != job.shape:
        raise JobError(f"The device returned {bits.shape} (rows, shots, bits), not {job.shape}.")
    return bits
