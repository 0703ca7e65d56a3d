"""An IBM device that runs each call of a run once, however often the run is taken up again."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from qiskit_qnn.backends.hardware.device import Device, Job, JobResult
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.bills import catch_up
from qiskit_qnn.backends.ibm.faults import pause_after
from qiskit_qnn.backends.ibm.flight import FailedError, Flight
from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import JobMode
from qiskit_qnn.backends.ibm.recovery import close_old_sessions, how_to_go_on, take_up
from qiskit_qnn.backends.ibm.sending import send
from qiskit_qnn.backends.ibm.snapshot import Snapshot
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.pubs import bits_of
from qiskit_qnn.errors import BudgetError, JobError, StorageError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.journal import (
    CancelledError,
    JobRecord,
    Journal,
    digest_of,
    new_tag,
    unfinished_jobs,
)
from qiskit_qnn.runs.run import Run
from qiskit_qnn.runs.workers import refuse_remote_worker

# Time limits are whole seconds, so the last job may need up to one more than its estimate.
_ROUNDING = 1.0
_NOTABLE_CORRECTION = 1.1
_USUAL_REP_DELAY_US = 250.0


class IbmDevice(Device):
    def __init__(self, snapshot: Snapshot, login: Login, mode: JobMode, run: Run) -> None:
        self.name, self.target = snapshot.name, snapshot.target()
        configuration = snapshot.configuration
        self.rep_delay = configuration.get("default_rep_delay", _USUAL_REP_DELAY_US) * 1e-6
        self.max_shots = configuration.get("max_shots") or self.max_shots
        #: Where jobs are journalled. A call outside a fit lends its own.
        self.folder: Path | None = run.folder
        self._snapshot, self._login, self._mode = snapshot, login, mode
        self._service, self._budget = mode.service, mode.budget
        self._show_status = run.show_status
        self._to_check_again = 0.0
        self._announced_correction = 1.0
        self._is_idle = True

    def admit(self, usage: Usage) -> None:
        # A resumed run may begin by repeating its latest call, which is paid for. Whether it
        # does shows only at the next call, which therefore checks the figure again.
        paid = Journal(self.folder).latest_call_seconds() if self.folder else 0.0
        self._check(usage.qpu_seconds - paid)
        self._to_check_again = usage.qpu_seconds if paid else 0.0

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        assert self.folder is not None and key is not None
        refuse_remote_worker(self._budget.ledger.name)
        journal, self._is_idle = Journal(self.folder), False
        try:
            return self._run(jobs, journal, key)
        except KeyboardInterrupt:
            notify(f"Interrupted. {how_to_go_on(journal)}")
            raise
        except JobError as error:
            kind = CancelledError if isinstance(error, CancelledError) else JobError
            raise kind(f"{error} {how_to_go_on(journal)}") from None
        except BudgetError as error:
            if not any(record.state == "done" for record in journal.records()):
                raise
            kept = "What has run so far is kept, and running it again then carries on from there."
            raise BudgetError(f"{error} {kept}", error.affordable) from None
        finally:
            with suppress(StorageError):
                self._is_idle = not unfinished_jobs(journal.folder)

    def close(self) -> None:
        self._mode.close(self._is_idle)

    def _run(self, jobs: Sequence[Job], journal: Journal, key: str) -> list[JobResult]:
        digests = [digest_of(job) for job in jobs]
        flights = take_up(self._login, journal, key, digests)
        close_old_sessions(self._login, journal, but=self._mode.open_session)
        seconds = [job.usage.qpu_seconds for job in jobs]
        sent = [seconds[part] for part, flight in flights.items() if flight.record.job_id]
        whole, self._to_check_again = max(self._to_check_again, sum(seconds)), 0.0
        if len(sent) < len(jobs):
            self._check(whole - sum(sent))
        if not journal.records():
            self._snapshot.pin(journal)
        results = []
        for part, job in enumerate(jobs):
            blank = JobRecord(
                tag="",
                key=key,
                part=part,
                digest=digests[part],
                device=self.name,
                estimate=seconds[part],
                ledger=self._budget.ledger.name,
                account=self._login.name,
                instance=self._service.crn,
            )
            results.append(self._run_one(job, journal, blank, flights.get(part)))
        return results

    def _run_one(
        self, job: Job, journal: Journal, blank: JobRecord, flight: Flight | None
    ) -> JobResult:
        seconds, tries = 0.0, 0
        while True:
            tries += 1
            if flight is None or not flight.record.job_id:
                # A try that was never found keeps its tag, so that it is seen if it turns up.
                earlier = flight.record if flight else blank.replace(tag=new_tag())
                record = blank.replace(tag=earlier.tag, sends=earlier.sends)
                flight = Flight(self._service, journal, record)
                send(flight, job, self._mode)
            try:
                result = flight.wait(self._show_status)
            except FailedError as error:
                if tries == pace.JOB_TRIES:
                    raise JobError(f"{error} That makes {tries} failures in a row.") from None
                notify(f"{error} Sending it again (try {tries + 1} of {pace.JOB_TRIES}).")
                time.sleep(pause_after(tries))
                seconds, flight = seconds + self._mode.cost_of(flight.record), None
            else:
                usage = replace(job.usage, qpu_seconds=seconds + self._mode.cost_of(flight.record))
                return JobResult(bits_of(result, job), usage, flight.record.job_id)

    def _check(self, seconds: float) -> None:
        catch_up(self._service, self._budget.ledger)
        correction = self._budget.correction(self.name)
        news = f"Jobs on {self.name} have lately cost {correction:.1f} times their estimates."
        if correction > _NOTABLE_CORRECTION * self._announced_correction:
            notify(f"{news} The budget now expects that of the rest.")
            self._announced_correction = correction
        note = f" {news}" if correction > _NOTABLE_CORRECTION else ""
        self._budget.admit(round(seconds * correction, 6), _ROUNDING, note)
