import numpy as np

from qiskit_qnn.runs.journal import JobRecord, Journal
from tests.support.commits import count_steps


def record(tag, **fields):
    usual = {"key": tag, "part": 0, "digest": "", "device": "a", "estimate": 1.0}
    return JobRecord(tag=tag, ledger="ibm", instance="crn", **usual | fields)


def test_reading_makes_no_journal(tmp_path):
    journal = Journal(tmp_path / "run")
    assert (journal.records(), journal.latest(), journal.latest_call()) == ([], None, [])
    assert not journal.folder.exists()


def test_the_narrow_queries_agree_with_a_search_of_every_record(tmp_path):
    rng, journal, by_tag = np.random.default_rng(0), Journal(tmp_path), {}
    for _ in range(100):
        new = record(
            str(rng.integers(40)),
            key=str(rng.integers(8)),
            estimate=rng.uniform(),
            state=rng.choice(["open", "done", "void"]),
            session=rng.choice([None, "one", "two", "three"]),
        )
        journal.write(new)
        by_tag[new.tag] = new
        records = list(by_tag.values())
        assert journal.records() == records
        assert journal.latest() == records[-1]
        assert journal.records_of(new.key) == [r for r in records if r.key == new.key]
        assert journal.open_records() == [r for r in records if r.state == "open"]
        assert journal.sessions() == {r.session: r for r in records if r.session}
        latest_call = [r for r in records if r.key == records[-1].key and r.state != "void"]
        assert journal.latest_call() == latest_call


def test_a_job_touches_as_many_rows_in_a_long_journal_as_in_a_short_one(tmp_path):
    journal = Journal(tmp_path)

    def one_job(new):
        journal.write(new)
        assert journal.open_records() == journal.records_of(new.key) == [journal.latest()]
        assert journal.sessions() == {"one": new}
        assert journal.latest_call() == [new]
        journal.write(new.replace(state="done"))

    def steps_after_adding(numbers):
        journal.write(*(record(str(n), state="done", session="one") for n in numbers))
        return count_steps(lambda: one_job(record(f"after-{numbers.stop}", session="one")))

    short = steps_after_adding(range(10))
    assert 0 < steps_after_adding(range(10, 2000)) < 1.05 * short
