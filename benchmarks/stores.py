"""How the journal, the ledger and the model file scale: ``python -m benchmarks.stores``."""

import logging
import os
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.report import figure, heading, line, milliseconds
from qiskit_qnn.runs.journal import JobRecord, Journal, new_tag
from qiskit_qnn.runs.ledger import Budget, Charge, Ledger
from qiskit_qnn.storage.archive import read_archive, write_archive

SECONDS = "QPU seconds"
OPEN = Charge(amount=2.0, limit=6.0, estimate=2.0, device="ibm_fez")
BILLED = OPEN.replace(stage="billed", overrun=1.1)
RECORD = JobRecord(
    tag="", key="", part=0, digest="0" * 64, device="ibm_fez", estimate=2, ledger="a", instance="b"
)


def median_seconds(work, repeats: int) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def journal_run(journal: Journal, n_records: int) -> None:
    """What a run asks of its journal, with one job in each step."""
    for step in range(n_records):
        record = RECORD.replace(tag=new_tag(), key=f"step-{step}")
        journal.records_of(record.key)
        journal.write(record.replace(sends=1))
        journal.write(record.replace(sends=1, job_id="id"))
        journal.write(record.replace(sends=1, job_id="id", state="done"))
        journal.open_records()


def ledger_job(budget: Budget) -> None:
    """What one job asks of the ledger."""
    tag = new_tag()
    budget.ledger.unbilled()
    budget.ledger.latest_overruns("ibm_fez", 20)
    budget.admit(2.0)
    budget.room(tag)
    budget.reserve(tag, 2.0, lambda _: OPEN)
    budget.ledger.enter(tag, OPEN.replace(remote_id="id"), SECONDS)
    budget.ledger.enter(tag, BILLED, SECONDS)


def read_whole(path: Path) -> None:
    with read_archive(path):
        pass


def main(folder: Path) -> None:
    heading("A run's journal", "Records", "Whole run, s", "Per record, ms")
    for n_records in (100, 500, 2500):
        run = partial(journal_run, Journal(folder / str(n_records)), n_records)
        seconds = median_seconds(run, 1)
        line(f"{n_records:,}", figure(seconds), milliseconds(seconds / n_records))

    heading("The ledger", "Charges", "Per job, ms", "Reading them all, ms")
    for n_charges in (100, 5000, 50_000):
        ledger = Ledger(str(n_charges))
        with ledger.editing(SECONDS) as charges:
            charges.update({new_tag(): BILLED for _ in range(n_charges)})
        whole = median_seconds(ledger.charges, 1)
        job = median_seconds(partial(ledger_job, Budget(ledger, 1e9, SECONDS, "")), 50)
        line(f"{n_charges:,}", milliseconds(job), milliseconds(whole))

    heading("A model file", "Numbers", "File, MB", "Saving, ms", "Loading, ms")
    for n_numbers, repeats in ((500, 50), (500_000, 5), (50_000_000, 1)):
        path, content = folder / "m.qnn", {"weights": np.random.default_rng(0).random(n_numbers)}
        saving = median_seconds(partial(write_archive, path, content), repeats)
        loading = median_seconds(partial(read_whole, path), repeats)
        size = figure(path.stat().st_size / 1e6)
        line(f"{n_numbers:,}", size, milliseconds(saving), milliseconds(loading))


if __name__ == "__main__":
    logging.getLogger("qiskit_qnn").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as home:
        os.environ["QISKIT_QNN_HOME"] = home
        main(Path(home))
