"""Closing the sessions, and cancelling the jobs, that an earlier process left at the service."""

from pathlib import Path

from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import close_session
from qiskit_qnn.backends.ibm.tracking import TrackedJob
from qiskit_qnn.backends.paid.outcomes import outcomes_path
from qiskit_qnn.runs.journal import JobRecord, Journal
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.lifecycle import discard_call


def close_old_sessions(login: Login, journal: Journal, except_for: str | None = None) -> None:
    """Close the sessions that a crash left open, whose clocks are still running."""
    for tag, record in _sessions(journal).items():
        if tag != except_for:
            is_idle = all(job.session != tag for job in journal.open_records())
            close_session(login.service(record.instance), Ledger(record.ledger), tag, is_idle)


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
            cancelled += TrackedJob(login.service(record.instance), journal, record).cancel()
        close_old_sessions(login, journal)
    discard_call(folder)
    return cancelled


def how_to_go_on(journal: Journal) -> str:
    """Name any job in flight, and say how to resume or cancel the run."""
    jobs = [job for job in journal.open_records() if job.sends]
    if not jobs:
        return "No job is in flight. Run the same fit or call again to resume."
    job = jobs[-1]
    return (
        f"The job {job.name} {'is' if job.job_id else 'may be'} still in flight on {job.device}. "
        f"Run the same fit or call again to resume, or cancel it with `{journal.cancel_command}`."
    )


def _sessions(journal: Journal) -> dict[str, JobRecord]:
    """Find the run's sessions that are still open in the ledger, each with one of its jobs."""
    sessions = journal.sessions()
    charges = {tag: Ledger(record.ledger).charge(tag) for tag, record in sessions.items()}
    return {tag: sessions[tag] for tag, c in charges.items() if c and c.stage == "open"}
