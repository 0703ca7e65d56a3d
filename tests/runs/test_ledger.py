import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from qiskit_qnn.errors import BudgetError, StorageError
from qiskit_qnn.files import state_folder
from qiskit_qnn.runs.ledger import Budget, Charge, Ledger
from tests.support.commits import count_steps

SECONDS = "QPU seconds"


def enter(tag, amount, name="ibm", **more):
    Ledger(name).enter(tag, Charge(amount=amount, **{"device": "a"} | more), SECONDS)


def budget(cap):
    return Budget(Ledger("ibm"), cap, SECONDS, "raise it")


def test_reading_makes_no_ledger_and_the_first_charge_announces_one(caplog):
    assert Ledger("ibm").spent() == 0
    assert not state_folder().exists()
    enter("a", 2)
    enter("b", 3)
    assert Ledger("ibm").spent() == 5
    assert caplog.text.count(f"new spending ledger for 'ibm' at {Ledger('ibm').path}") == 1


def test_a_charge_counts_once_and_old_news_does_not_undo_a_bill():
    enter("a", 2)
    enter("a", 5, stage="billed")
    enter("a", 2, stage="pending")
    assert Ledger("ibm").spent() == 5


def test_any_name_gets_a_file_of_its_own_in_the_ledgers_folder():
    names = ["ibm", "../ibm", "lab/ibm", "ibm.json", "my lab", "実機"]
    for amount, name in enumerate(names):
        enter("a", amount, name)
    assert [Ledger(name).spent() for name in names] == list(range(len(names)))
    assert {Ledger(name).path.parent for name in names} == {state_folder() / "ledgers"}
    assert Ledger("my lab").reset_command.endswith("--reset 'my lab'")


def test_the_narrow_queries_agree_with_a_search_of_every_charge():
    rng, ledger, expected = np.random.default_rng(0), Ledger("ibm"), {}
    for _ in range(150):
        tag = f"job-{rng.integers(15)}" + rng.choice(["", "/copy"])
        charge = Charge(
            amount=rng.uniform(0, 5),
            limit=rng.uniform(0, 9),
            device=rng.choice(["a", "b"]),
            stage=rng.choice(["open", "pending", "billed"]),
            overrun=rng.choice([None, rng.uniform(0, 3)]),
        )
        if rng.random() < 0.3:
            ledger.release(tag, SECONDS)
            expected.pop(tag, None)
        else:
            expected[tag] = ledger.enter(tag, charge, SECONDS)
        assert list(ledger.charges().items()) == list(expected.items())
        assert ledger.charge(tag) == expected.get(tag)
        assert ledger.spent() == math.fsum(c.amount for c in expected.values())
        assert list(ledger.unbilled()) == [t for t, c in expected.items() if c.stage != "billed"]
        assert list(ledger.starting_with(tag)) == [t for t in expected if t.startswith(tag)]
        overruns = [c for c in expected.values() if c.device == "a" and c.overrun is not None]
        assert ledger.latest_overruns("a", 3) == overruns[-3:]
    last = budget(1000).reserve("last", 1, lambda free: Charge(amount=free, device="a"))
    assert last.amount == pytest.approx(1000 - sum(c.held for c in expected.values()))


def test_a_job_touches_as_many_rows_in_a_long_ledger_as_in_a_short_one():
    ledger = Ledger("ibm")
    billed = Charge(amount=1, limit=3, device="a", stage="billed", overrun=1.5)

    def one_job(tag):
        budget(1e9).admit(budget(1e9).room(tag).free / 2)
        assert len(ledger.latest_overruns("a", 5)) == 5
        assert ledger.latest_overruns("b", 5) == ledger.latest_overruns("a", 5, True) == []
        budget(1e9).reserve(tag, 1, lambda _: Charge(amount=1, limit=3, device="a"))
        assert list(ledger.unbilled()) == list(ledger.starting_with(tag)) == [tag]
        assert ledger.enter(tag, billed, SECONDS) == ledger.charge(tag)

    def steps_after_adding(numbers):
        with ledger.editing(SECONDS) as charges:
            charges.update({f"job-{number}": billed for number in numbers})
        return count_steps(lambda: one_job(f"a-{numbers.stop}-"))

    short = steps_after_adding(range(10))
    assert 0 < steps_after_adding(range(10, 2000)) < 1.05 * short


def test_a_refused_reservation_changes_nothing():
    enter("a", 2)
    with pytest.raises(BudgetError):
        budget(5).reserve("a", 6, lambda _: Charge(amount=6, device="a"))
    assert Ledger("ibm").spent() == 2


def test_an_impossible_charge_is_never_stored():
    enter("a", 2)
    with pytest.raises(ValueError, match="amount"):
        Ledger("ibm").enter("a", Ledger("ibm").charge("a").replace(amount=-1.0), SECONDS)
    assert Ledger("ibm").spent() == 2


def test_a_state_folder_that_cannot_be_made_is_a_clear_error():
    state_folder().write_text("a file")
    with pytest.raises(StorageError, match="Can't lock"):
        enter("a", 1)


def test_shots_are_never_added_to_seconds():
    enter("a", 1)
    with pytest.raises(StorageError, match="counts QPU seconds, not shots"):
        Ledger("ibm").enter("b", Charge(amount=1, device="ibm"), "shots")


def test_reservations_made_at_once_never_pass_the_cap():
    def reserve(tag):
        with suppress(BudgetError):
            budget(20).reserve(str(tag), 3, lambda free: Charge(amount=1, limit=3, device="a"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(reserve, range(32)))
    assert len(Ledger("ibm").charges()) == 6


def test_a_charge_counts_at_its_limit_until_its_bill_is_final():
    enter("running", 1, limit=4)
    enter("running/unseen", 0, limit=8, unseen_since=0, unseen_hold=5)
    enter("late", 2, limit=10, stage="pending")
    enter("billed", 3, limit=20, stage="billed")
    enter("session", 4, limit=30, is_session=True)
    assert budget(100).room("new") == (100 - 9 - 10 - 3 - 30, 100 - 1 - 2 - 3 - 30, True)
    assert budget(100).room("late") == (100 - 9 - 3 - 30, 100 - 1 - 3 - 30, False)
