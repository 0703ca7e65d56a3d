"""Taking up, or putting down, what an earlier process left at the service."""

from pathlib import Path

from qiskit_qnn.backends.ibm.bills import SECONDS
from qiskit_qnn.backends.ibm.flight import Flight
from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import close_session
from qiskit_qnn.errors import StorageError
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.calls import discard_if_abandoned
from qiskit_qnn.runs.journal import JobRecord, Journal, unfinished_jobs
from qiskit_qnn.runs.ledger import Ledger


def take_up(login: Login, journal: Journal, key: str, digests: list[str]) -> dict[int, Flight]:
    """Earlier tries at this call's jobs, by their place in it.

    One with no ``job_id`` didn't reach the service, as far as can be seen.
    """
    records = journal.records()
    flights = {}
    for record in records:
        if record.key != key or record.state == "void":
            continue
        is_same = digests[record.part : record.part + 1] == [record.digest]
        if not is_same and records[-1].key != key:
            raise StorageError(
                f"{journal.path} shows that {key} and later jobs were paid for, with other "
                "angles than the run has now. Restore the run's checkpoint, or delete its "
                "folder to start anew."
            )
        flight = Flight(login.service(record.instance), journal, record)
        if not is_same:
            notify(
                f"The job for {key} has changed since {record.name} was sent, as it can when a "
                "library is upgraded. That result is of no use, so a new job takes its place."
            )
            flight.cancel()
            flight.note(state="void")
            continue
        if flight.find():
            notify(f"Reattached to the job {flight.record.name} on {record.device}.")
        else:
            flight.ledger.release(record.tag, SECONDS)
        flights[record.part] = flight
    return flights


def close_old_sessions(login: Login, journal: Journal, but: str | None = None) -> None:
    """A session that a crash left open is still on the clock."""
    for tag, record in _sessions(journal).items():
        if tag != but:
            is_idle = all(job.session != tag for job in unfinished_jobs(journal.folder))
            close_session(login.service(record.instance), Ledger(record.ledger), tag, is_idle)


def cancel_jobs(folder: Path) -> list[str]:
    """Cancel a run's jobs, close its session and settle the ledger. Returns the cancelled ids.

    A fit stays resumable, and keeps a result that is ready. A prediction has no state worth
    keeping, so its folder goes.
    """
    journal = Journal(folder)
    left = [*unfinished_jobs(folder), *_sessions(journal).values()]
    cancelled = []
    if left:
        login = Login(left[-1].account)
        for record in unfinished_jobs(folder):
            cancelled += Flight(login.service(record.instance), journal, record).cancel()
        close_old_sessions(login, journal)
    discard_if_abandoned(folder)
    return cancelled


def how_to_go_on(journal: Journal) -> str:
    jobs = unfinished_jobs(journal.folder)
    if not jobs:
        return "No job is in flight. Run the same fit or call again to resume."
    job = jobs[-1]
    return (
        f"The job {job.name} {'is' if job.job_id else 'may be'} still in flight on {job.device}. "
        f"Run the same fit or call again to resume, or cancel it with `{journal.cancel_command}`."
    )


def _sessions(journal: Journal) -> dict[str, JobRecord]:
    """The run's sessions that the ledger still holds open, each with one of its jobs."""
    sessions = {record.session: record for record in journal.records() if record.session}
    charges = {tag: Ledger(record.ledger).charges().get(tag) for tag, record in sessions.items()}
    return {tag: sessions[tag] for tag, c in charges.items() if c and c.stage == "open"}
