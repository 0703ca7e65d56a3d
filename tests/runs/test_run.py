import json
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from qiskit_qnn.errors import BudgetError, RunBusyError, StorageError
from qiskit_qnn.files import locked, runs_folder, state_folder
from qiskit_qnn.runs.adoption import adopt
from qiskit_qnn.runs.folders import RunRecord, list_runs
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.ledger import Charge, Ledger
from qiskit_qnn.runs.repeats import ended_cleanly, was_cut_short
from qiskit_qnn.runs.run import open_parent_run, open_run

KEPT = Path("kept")


def described(kind="fit", rows="rows", device=None, **settings):
    named = {"backend.device": device} if device else {}
    return Description(kind, rows, {"backend.kind": "ibm", **named, **settings})


def opened(description=None, seed=None, checkpoint=None, is_paid=True, **keywords):
    description = description or described()
    return open_run(description, seed=seed, checkpoint=checkpoint, is_paid=is_paid, **keywords)


def opened_parent(description, seed=None, checkpoint=None, is_paid=True, **keywords):
    keywords |= {"seed": seed, "checkpoint": checkpoint, "is_paid": is_paid}
    return open_parent_run(description, **keywords)


def fit(description=None, error=None, device=None, **keywords):
    """A run that begins, and then ends well or with ``error``."""
    with suppress(error or ()), opened(description, **keywords) as run:
        run.checkpoint.write_text("weights")
        if device:
            run.note_device(device)
        if error:
            raise error("stopped")
    return run


def seeds(count):
    return [fit().seed for _ in range(count)]


@pytest.fixture(autouse=True)
def a_program_of_its_own():
    was_cut_short()


def test_free_work_without_a_checkpoint_keeps_nothing_and_is_not_described():
    with opened(pytest.fail, is_paid=False) as first, opened(pytest.fail, is_paid=False) as second:
        assert first.seed != second.seed
        assert first.root is first.folder is first.checkpoint is first.journal is None
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "keywords", [{"seed": 3}, {"checkpoint": KEPT}, {"checkpoint": KEPT, "is_paid": False}]
)
def test_a_seed_or_a_checkpoint_gives_one_folder_for_good(keywords):
    first = fit(**keywords)
    ended_cleanly()
    with opened(**keywords) as again:
        assert (again.folder, again.seed) == (first.folder, first.seed)
        with pytest.raises(RunBusyError, match=again.folder.name), opened(**keywords):
            pass
    assert [(r.kind, r.finished) for r in list_runs(first.root)] == [("fit", True)]


def test_two_seeds_never_share_a_run():
    assert fit(seed=1).folder != fit(seed=2).folder


def test_a_loop_starts_anew_and_is_replayed_in_order_after_a_crash(caplog):
    first = seeds(12)
    assert len(set(first)) == 12
    assert not caplog.text
    was_cut_short()
    assert seeds(13)[:12] == first
    assert caplog.text.count("not paid for again") == 12
    ended_cleanly()
    assert not list(runs_folder().iterdir())
    assert fit().seed not in first


def test_ctrl_c_releases_the_finished_runs_too():
    first = [fit().seed, fit(error=KeyboardInterrupt).seed]
    assert seeds(2) == first


def test_a_caught_error_releases_only_the_run_that_failed():
    done, failed = fit().seed, fit(error=ValueError).seed
    assert fit().seed == failed
    assert fit().seed not in (done, failed)
    ended_cleanly()
    assert not list_runs(runs_folder())


@pytest.mark.parametrize("keywords", [{}, {"seed": 1}, {"checkpoint": KEPT}])
def test_a_program_that_leaves_paid_work_undone_keeps_the_rest(keywords):
    done = fit().seed
    fit(described(rows="others"), error=ValueError, **keywords)
    ended_cleanly()
    assert fit().seed == done


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_refusal_leaves_work_undone_unless_the_program_goes_on(goes_on):
    done = fit().seed
    with pytest.raises(BudgetError), opened(described(max_steps=99)):
        raise BudgetError("too dear")
    if goes_on:
        fit(described(max_steps=9))
    ended_cleanly()
    assert (fit().seed != done) == goes_on


@pytest.mark.parametrize("keywords", [{}, {"seed": 1}, {"seed": 1, "checkpoint": KEPT}])
def test_a_run_that_never_began_leaves_nothing(keywords):
    with pytest.raises(BudgetError), opened(**keywords) as run:
        raise BudgetError("too dear")
    assert not list(run.root.iterdir())


def test_a_grid_in_which_no_fit_began_leaves_nothing():
    with (
        pytest.raises(BudgetError),
        opened_parent(described("grid")) as grid,
        opened(seed=grid.seed, parent=grid),
    ):
        raise BudgetError("too dear")
    assert not list(grid.root.iterdir())


def test_a_grid_with_a_given_seed_keeps_nothing_and_is_not_described():
    with opened_parent(pytest.fail, seed=3, checkpoint=KEPT) as grid:
        assert (grid.seed, grid.folder) == (3, None)
    assert not list(Path().iterdir())


def test_grids_that_share_a_seed_can_run_at_once():
    keywords = {"checkpoint": KEPT, "is_shared": True}
    with opened_parent(described("grid"), **keywords) as first:
        fit(seed=first.seed, parent=first, device="ibm_fez")
        with opened_parent(described("grid"), **keywords) as second:
            assert second.seed == first.seed
    assert RunRecord.in_folder(first.folder).devices == ()


@pytest.mark.parametrize("ending", ["error", "left unfinished"])
def test_a_grid_keeps_its_seed_until_it_has_finished(ending):
    with suppress(ValueError), opened_parent(described("grid")) as grid:
        fit(seed=grid.seed, parent=grid)
        if ending == "error":
            raise ValueError
        grid.leave_unfinished()
    ended_cleanly()
    with pytest.raises(BudgetError), opened_parent(described("grid")):
        raise BudgetError("too dear")
    with opened_parent(described("grid")) as again:
        assert again.seed == grid.seed
    ended_cleanly()
    assert [run.kind for run in list_runs(runs_folder())] == ["fit"]


def test_a_grid_under_a_checkpoint_keeps_its_seed_for_good():
    with opened_parent(described("grid"), checkpoint=KEPT, is_paid=False) as first:
        pass
    with opened_parent(described("grid"), checkpoint=KEPT, is_paid=False) as again:
        assert again.seed == first.seed
    assert not state_folder().exists()


def test_a_dry_run_only_looks(caplog):
    for keywords in ({}, {"seed": 1}, {"checkpoint": KEPT}):
        with opened(dry=True, **keywords):
            assert not list(Path().iterdir())
    first = fit()
    with opened(dry=True) as claimed:
        assert claimed.folder is None
    was_cut_short()
    with opened(dry=True) as found:
        assert (found.folder, found.seed) == (first.folder, first.seed)
        assert not caplog.text
        assert fit().folder == first.folder


@pytest.mark.parametrize("keywords", [{}, {"seed": 1}, {"checkpoint": KEPT}])
def test_naming_the_device_that_least_busy_chose_resumes(keywords, caplog):
    first = fit(error=KeyboardInterrupt, device="ibm_fez", **keywords)
    assert fit(described(device="ibm_torino"), **keywords).folder != first.folder
    assert 'backend.device is "ibm_torino" here and not set there' in caplog.text
    again = fit(described(device="ibm_fez"), **keywords)
    assert (again.folder, again.seed) == (first.folder, first.seed)


def test_a_command_follows_its_fit_to_the_named_device():
    with pytest.raises(KeyboardInterrupt), opened_parent(described("train")) as first:
        fit(seed=first.seed, parent=first, device="ibm_fez")
        raise KeyboardInterrupt
    for device, is_same in [("ibm_torino", False), ("ibm_fez", True)]:
        with opened_parent(described("train", device=device)) as again:
            assert (again.seed == first.seed) == is_same


def test_starting_anew_beside_an_unfinished_run_names_the_difference(caplog):
    fit(described(alpha=9, shots=5), error=KeyboardInterrupt)
    nearest = fit(described(alpha=2), error=KeyboardInterrupt)
    caplog.clear()
    fit(described(rows="others", alpha=1))
    fit(described(alpha=1), checkpoint=KEPT, is_paid=False)
    assert not caplog.text
    with opened(described(alpha=1)):
        assert (
            f"{nearest.folder} has the same rows, but alpha is 1 here and 2 there." in caplog.text
        )
    fit(described(alpha=2), checkpoint=KEPT)
    assert f"checkpoint is {KEPT.absolute()} here and not set there" in caplog.text


def test_a_program_is_not_told_of_its_own_running_or_failed_runs(caplog):
    fit(described(alpha=1), error=ValueError)
    with opened(described(alpha=2), seed=0), opened(described(alpha=3)):
        assert not caplog.text


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
@pytest.mark.parametrize("keywords", [{}, {"checkpoint": KEPT}])
def test_a_lost_seed_never_restarts_a_run(damage, keywords):
    first = fit(error=ValueError, **keywords)
    damage(first.folder / "run.json")
    for _ in range(2):
        with pytest.raises(StorageError, match=r"run\.json"):
            fit(**keywords)
    assert [(run.folder, run.finished) for run in list_runs(first.root)] == [(first.folder, None)]


def test_the_record_holds_the_description_in_plain_words():
    stored = json.loads((fit(described(alpha=2), seed=5).folder / "run.json").read_text())
    assert stored["content"]["settings"] == {"backend.kind": "ibm", "alpha": 2, "random_state": 5}


def test_opening_a_run_reads_no_other_runs_record(monkeypatch):
    seeds(5)
    for rows in "abcde":
        fit(described(rows=rows), seed=0)
    read, in_folder = [], RunRecord.in_folder
    monkeypatch.setattr(RunRecord, "in_folder", lambda f: read.append(f) or in_folder(f))
    assert {fit().folder} == set(read)


@contextmanager
def killed_before_renaming():
    with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
        patch.setattr(Path, "rename", lambda *_: sys.exit(1))
        yield


@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.parametrize(("seed", "checkpoint"), [(None, None), (7, None), (None, KEPT)])
def test_adopted_work_is_taken_up(has_folder, seed, checkpoint):
    root = (checkpoint or runs_folder()).absolute()
    old = root / "0123456789abcdef" if has_folder else None
    keywords = {"seed": 7, "seed_was_given": seed is not None, "checkpoint": checkpoint}
    if old:
        old.mkdir(parents=True)
        (old / "checkpoint.qnn").write_text("old")
        assert [(run.kind, run.finished) for run in list_runs(root)] == [("fit", None)]
        with locked(old / "run.lock"), pytest.raises(RunBusyError):
            adopt(described(), root, folder=old, **keywords)
    with killed_before_renaming():
        adopt(described(), root, folder=old, **keywords)
    for _ in range(2):
        adopt(described(), root, folder=old, **keywords)
    assert [run.finished for run in list_runs(root)] == [False]
    with opened(seed=seed, checkpoint=checkpoint) as run:
        assert run.seed == 7
        assert run.checkpoint.exists() == has_folder


def test_a_grid_keeps_its_seed_for_a_fit_that_does_not_name_it_as_its_parent():
    grid = Description("grid", "rows", {})
    with suppress(RuntimeError), opened_parent(grid) as first:
        fit(seed=first.seed)  # As a subclass's fit or a pipeline's step would start it.
        raise RuntimeError
    was_cut_short()
    with opened_parent(grid) as second:
        assert second.seed == first.seed


def test_a_grid_keeps_its_seed_for_a_paid_fit_that_is_stored_elsewhere():
    with suppress(RuntimeError), opened_parent(described("grid")) as first:
        fit(seed=first.seed, checkpoint=KEPT)
        Ledger("ibm").enter("job", Charge(amount=2, device="a"), "QPU seconds")
        raise RuntimeError
    was_cut_short()
    with opened_parent(described("grid")) as second:
        assert second.seed == first.seed


def test_a_result_is_kept_for_30_days_after_its_program_ended_well(monkeypatch):
    def kept_after_a_program_on_day(day):
        monkeypatch.setattr(time, "time", lambda: now + day * 86_400)
        fit(described(rows=str(day)))
        ended_cleanly()
        return [run.folder.name for run in list_runs(state_folder() / "ended")]

    now = time.time()
    (name,) = kept_after_a_program_on_day(0)
    assert name in kept_after_a_program_on_day(29)
    assert name not in kept_after_a_program_on_day(31)
