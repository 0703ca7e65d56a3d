import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from qiskit_qnn.errors import BudgetError, StorageError
from qiskit_qnn.files import state_folder
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.ledger import Charge, Ledger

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


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: "{}",
        lambda text: "\0" * len(text),
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("250.0", "050.0"),
        lambda text: text.replace("250.0", "150.0"),
    ],
)
def test_damage_never_resets_the_budget_but_reset_mends_it(damage):
    enter("a", 250)
    ledger = Ledger("ibm")
    ledger.path.write_text(damage(ledger.path.read_text()))
    for use in (ledger.spent, lambda: enter("b", 1)):
        with pytest.raises(StorageError, match=r"is damaged.*backends --reset ibm"):
            use()
    ledger.reset()
    assert ledger.spent() == 0


def test_a_later_format_is_told_from_damage():
    enter("a", 1)
    path = Ledger("ibm").path
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(StorageError, match="format version 2"):
        Ledger("ibm").spent()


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


def test_the_correction_rises_at_once_and_falls_slowly_but_not_below_one():
    corrections = []
    for tag, overrun in enumerate([0.5, 3.5, 1, 1, 1, 1, 1]):
        enter(str(tag), 1, overrun=overrun)
        corrections.append(budget(1).correction("a"))
    assert corrections == pytest.approx([1, 3.5, 5 / 3, 1.5, 1.4, 1.5, 1])
    enter("other", 1, overrun=9, device="b")
    assert budget(1).correction("a") == 1
