"""An IBM device: how its jobs are priced, sent, waited for and found again."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from qiskit_qnn.backends.hardware.device import Job, JobResult
from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.bills import SECONDS, catch_up
from qiskit_qnn.backends.ibm.faults import pause_after
from qiskit_qnn.backends.ibm.flight import FailedError, Flight
from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import JobMode
from qiskit_qnn.backends.ibm.recovery import close_old_sessions, how_to_go_on
from qiskit_qnn.backends.ibm.sending import send
from qiskit_qnn.backends.ibm.snapshot import Snapshot
from qiskit_qnn.backends.paid.device import PaidDevice
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.backends.pubs import bits_of
from qiskit_qnn.errors import JobError, StorageError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.journal import JobRecord, Journal, new_tag
from qiskit_qnn.runs.run import Run

# Time limits are whole seconds, so the last job may need up to one more than its estimate.
_ROUNDING = 1.0
_NOTABLE_CORRECTION = 1.1
_USUAL_REP_DELAY_US = 250.0


class IbmDevice(PaidDevice):
    def __init__(self, snapshot: Snapshot, login: Login, mode: JobMode, run: Run) -> None:
        super().__init__(mode.budget, run)
        self.name, self.target = snapshot.name, snapshot.target()
        configuration = snapshot.configuration
        self.rep_delay = configuration.get("default_rep_delay", _USUAL_REP_DELAY_US) * 1e-6
        self.max_shots = configuration.get("max_shots") or self.max_shots
        self.account, self.instance = login.name, mode.service.crn
        self._snapshot, self._login, self._mode = snapshot, login, mode
        self._service = mode.service
        # The jobs that were found again and have yet to be waited for, by tag.
        self._found: dict[str, Flight] = {}
        self._announced_correction = 1.0
        self._is_idle = True

    def cost(self, usage: Usage) -> float:
        return usage.qpu_seconds

    def require(self, cost: float) -> None:
        catch_up(self._service, self.budget.ledger)
        correction = self.budget.correction(self.name)
        news = f"Jobs on {self.name} have lately cost {correction:.1f} times their estimates."
        if correction > _NOTABLE_CORRECTION * self._announced_correction:
            notify(f"{news} The budget now expects that of the rest.")
            self._announced_correction = correction
        note = f" {news}" if correction > _NOTABLE_CORRECTION else ""
        self.budget.admit(round(cost * correction, 6), _ROUNDING, note)

    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        self._is_idle = False
        try:
            return super().run(jobs, rng, key)
        finally:
            with suppress(StorageError):
                journal = self.owner.journal
                self._is_idle = not (journal and journal.open_records())

    def recover(self, journal: Journal, record: JobRecord) -> JobRecord:
        flight = Flight(self._login.service(record.instance), journal, record)
        if flight.find():
            notify(f"Reattached to the job {flight.record.name} on {record.device}.")
            self._found[record.tag] = flight
        else:
            flight.ledger.release(record.tag, SECONDS)
        return flight.record

    def abandon(self, journal: Journal, record: JobRecord) -> None:
        flight = Flight(self._login.service(record.instance), journal, record)
        flight.cancel()
        flight.note(state="void")

    def tidy_up(self, journal: Journal) -> None:
        close_old_sessions(self._login, journal, except_for=self._mode.open_session)

    def pin(self, journal: Journal) -> None:
        self._snapshot.pin(journal)

    def run_job(
        self,
        job: Job,
        journal: Journal,
        blank: JobRecord,
        earlier: JobRecord | None,
        seed: int | None,
    ) -> JobResult:
        flight = self._found.pop(earlier.tag, None) if earlier else None
        seconds, tries = 0.0, 0
        while True:
            tries += 1
            if flight is None:
                # A try that was never found keeps its tag, so that it is seen if it turns up.
                tag, sends = (earlier.tag, earlier.sends) if earlier else (new_tag(), 0)
                flight = Flight(self._service, journal, blank.replace(tag=tag, sends=sends))
                send(flight, job, self._mode)
            try:
                result = flight.wait(self.owner.show_status)
            except FailedError as error:
                if tries == pace.JOB_TRIES:
                    raise JobError(f"{error} That makes {tries} failures in a row.") from None
                notify(f"{error} Sending it again (try {tries + 1} of {pace.JOB_TRIES}).")
                time.sleep(pause_after(tries))
                seconds += self._mode.cost_of(flight.record)
                flight = earlier = None
            else:
                usage = replace(job.usage, qpu_seconds=seconds + self._mode.cost_of(flight.record))
                return JobResult(bits_of(result, job), usage, flight.record.job_id)

    def how_to_go_on(self, journal: Journal) -> str:
        return how_to_go_on(journal)

    def close(self) -> None:
        self._mode.close(self._is_idle)
