"""What the files of a ledger and of a journal withstand, and their migration."""

import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from qiskit_qnn.errors import BudgetError, StorageError
from qiskit_qnn.runs import records as record_store
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Budget, Charge, Ledger
from qiskit_qnn.runs.records import TableSchema
from tests.support.commits import before_each_commit

SECONDS = "QPU seconds"
VERSION_1 = Path(__file__).parents[1] / "data" / "records" / "format-1"
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def ledger():
    return Ledger("ibm")


def enter(ledger, tag, amount):
    ledger.enter(tag, Charge(amount=amount, limit=300, device="a"), SECONDS)


def database(ledger):
    return ledger.path.with_suffix(".sqlite")


def restore_version_1(path):
    """Put a file that release 0.1 wrote at ``path``, and return its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(VERSION_1 / path.name, path)
    return json.loads(path.read_text())["content"]


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def run_sql(statement):
    def damage(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(statement)

    return damage


ANY_FILE = {
    "removed": os.remove,
    "emptied": rewrite(lambda content: b""),
    "replaced": rewrite(lambda content: b"{}"),
    "zeroed": rewrite(lambda content: bytes(len(content))),
    "halved": rewrite(lambda content: content[: len(content) // 2]),
    "cut": rewrite(lambda content: content[:-1]),
}
DAMAGE = {f"{name}{end}": (end, d) for name, d in ANY_FILE.items() for end in (".json", ".sqlite")}
DAMAGE |= {
    "version lowered": (".json", rewrite(lambda c: c.replace(b'"version": 2', b'"version": 1'))),
    "amount edited": (".sqlite", rewrite(lambda content: content.replace(b"250.0", b"150.0"))),
    "total edited": (".sqlite", rewrite(lambda content: content.replace(b'"251"', b'"151"'))),
    "row deleted": (".sqlite", run_sql("DELETE FROM records WHERE tag = 'a'")),
    "row moved": (".sqlite", run_sql("UPDATE records SET position = 9 WHERE tag = 'a'")),
    "summary deleted": (".sqlite", run_sql("DELETE FROM summary")),
    "table dropped": (".sqlite", run_sql("DROP TABLE records")),
}


@pytest.mark.parametrize("is_new_process", [False, True])
@pytest.mark.parametrize("name", DAMAGE)
def test_damage_never_resets_the_budget_but_reset_mends_it(ledger, name, is_new_process):
    enter(ledger, "a", 250)
    enter(ledger, "b", 1)
    suffix, damage = DAMAGE[name]
    damage(path := ledger.path.with_suffix(suffix))
    if is_new_process:
        record_store._last_seen.clear()
    elif path.exists():
        # The file system's clock may not have ticked since the last write.
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
    for use in (ledger.spent, ledger.unbilled, lambda: enter(ledger, "c", 1)):
        with pytest.raises(StorageError, match=rf"{suffix} is (damaged|missing).*--reset ibm"):
            use()
    assert ledger.exists()
    ledger.reset()
    assert ledger.spent() == 0


def test_no_changed_byte_changes_an_answer(ledger):
    def answers():
        return ledger.spent(), ledger.unbilled(), ledger.charge("7"), ledger.charges()

    for number in range(10):
        enter(ledger, str(number), number)
    expected, whole = answers(), database(ledger).read_bytes()
    rng, refusals = np.random.default_rng(0), 0
    for place in rng.choice(np.flatnonzero(np.frombuffer(whole, np.uint8)), 300):
        content = bytearray(whole)
        content[place] ^= 1 << rng.integers(8)
        database(ledger).write_bytes(content)
        record_store._last_seen.clear()
        try:
            assert answers() == expected
        except StorageError:
            refusals += 1
    assert refusals > 200


def test_a_journal_that_lost_its_records_is_not_an_empty_one(tmp_path):
    Journal(tmp_path).write()
    (tmp_path / "journal.sqlite").unlink()
    with pytest.raises(StorageError, match=r"journal\.sqlite is missing.*pay for a job twice"):
        Journal(tmp_path).open_records()


def test_a_later_format_is_told_from_damage(ledger):
    enter(ledger, "a", 1)
    ledger.path.write_text(json.dumps(json.loads(ledger.path.read_text()) | {"version": 3}))
    for use in (ledger.spent, lambda: enter(ledger, "b", 1)):
        with pytest.raises(StorageError, match=r"format version 3.*newer release"):
            use()


def test_a_version_1_ledger_is_read_as_it_is_and_migrated_by_the_first_write(ledger, caplog):
    old = restore_version_1(ledger.path)["charges"]
    expected = [(tag, Charge(**charge)) for tag, charge in old.items()]
    assert list(ledger.charges().items()) == expected
    assert ledger.spent() == pytest.approx(16)
    assert list(ledger.path.parent.iterdir()) == [ledger.path]

    enter(ledger, "new", 1)
    assert list(ledger.charges().items())[:-1] == expected
    assert ledger.spent() == pytest.approx(17)
    assert "new spending ledger" not in caplog.text
    with pytest.raises(StorageError, match="counts QPU seconds, not shots"):
        ledger.enter("b", Charge(amount=1, device="a"), "shots")

    class OldLedger(Document):
        FORMAT = "qiskit-qnn ledger"

    with pytest.raises(StorageError, match="format version 2"):
        OldLedger.read(ledger.path, "")


def test_a_version_1_ledgers_pending_jobs_count_at_their_limits_but_not_its_sessions(ledger):
    class OldLedger(Document):
        FORMAT = "qiskit-qnn ledger"
        unit: str
        charges: dict

    pending = {"device": "a", "stage": "pending"}
    charges = {
        "job": pending | {"amount": 2.0, "limit": 13.0},
        "session": pending | {"amount": 20.0, "limit": 287.0, "is_session": True},
    }
    OldLedger(unit=SECONDS, charges=charges).write(ledger.path)
    assert Budget(ledger, 300, SECONDS, "").room("new") == (267, 278, True)


def test_a_version_1_journal_keeps_every_record(tmp_path):
    journal = Journal(tmp_path)
    old = list(restore_version_1(journal.path)["jobs"].values())
    for version in (1, 2):
        assert json.loads(journal.path.read_text())["version"] == version
        assert [record.model_dump(include=set(old[0])) for record in journal.records()] == old
        assert [record.job_id for record in journal.open_records()] == ["job-3"]
        journal.write()


def test_a_field_with_a_default_can_be_added(ledger):
    class LaterCharge(Charge):
        note: str = "none"

    enter(ledger, "a", 2)
    schema = TableSchema(LaterCharge, (), lambda charge: charge.amount)
    with mock.patch("qiskit_qnn.runs.ledger._SCHEMA", schema):
        later = Ledger("ibm")
    later.enter("b", LaterCharge(amount=3, device="a", note="new"), SECONDS)
    assert [charge.note for charge in later.charges().values()] == ["none", "new"]
    assert later.spent() == 5


def in_child(work, *arguments):
    child = FORK.Process(target=work, args=arguments)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("before", [0, 16], ids=["new", "migrated"])
def test_a_kill_at_any_write_loses_nothing(before):
    def work():
        writes, rename = count(), os.replace

        def die_in_turn(*_):
            if next(writes) == last:
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = lambda *paths: (die_in_turn(), rename(*paths), die_in_turn())
        with before_each_commit(die_in_turn):
            enter(ledger, "new", 1)

    for last in count():
        ledger = Ledger(f"entry-{last}")
        if before:
            restore_version_1(Ledger("ibm").path)
            Ledger("ibm").path.rename(ledger.path)
        if (code := in_child(work)) == 0:
            break
        assert code == -signal.SIGKILL
        assert ledger.spent() == pytest.approx(before)
        enter(ledger, "new", 1)
        assert ledger.spent() == pytest.approx(before + 1)
    assert last == 6


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["disk full", "killed"])
def test_a_write_that_stops_half_way_loses_nothing(ledger, action):
    resource = pytest.importorskip("resource")

    def work(room):
        # A write past the limit fails, or with the default action kills the process.
        signal.signal(signal.SIGXFSZ, getattr(signal, action))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            with ledger.editing(SECONDS) as charges:
                charges.update({str(n): Charge(amount=1, device="a") for n in range(150)})
        except StorageError as error:
            os._exit(3 if "Can't write" in str(error) else 1)

    enter(ledger, "a", 250)
    for room in count(0, 5000):
        if (code := in_child(work, room)) == 0:
            break
        assert code in (3, -signal.SIGXFSZ)
        assert (ledger.spent(), list(ledger.charges())) == (250, ["a"])
    assert room > 40_000
    assert ledger.spent() == 400


def test_processes_that_reserve_at_once_share_the_cap(ledger):
    def work():
        budget, charge = Budget(ledger, 60, SECONDS, ""), Charge(amount=1, device="a")
        for number in range(25):
            assert ledger.spent() <= 60
            with suppress(BudgetError):
                budget.reserve(f"{os.getpid()}-{number}", 1, lambda _: charge)

    children = [FORK.Process(target=work) for _ in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert ledger.spent() == len(ledger.charges()) == 60
