"""A cap that a user's file sets follows the entry's ledger from folder to folder."""

import os
from contextlib import chdir
from pathlib import Path

import pytest

from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import BudgetError, StorageError
from qiskit_qnn.files import state_folder
from tests.support.paid import train


def save(folder, cap, at):
    path = Path(folder, "backends.toml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'[backends.ibm]\nkind = "ibm"\nmax_qpu_seconds = {cap}')
    os.utime(path, (at, at))


def cap_in(folder, backend="ibm"):
    with chdir(folder):
        return resolve_backend(backend).entry.max_qpu_seconds


def test_a_lowered_cap_holds_everywhere_until_it_is_raised():
    save("old", 500, at=1)
    save("project", 20, at=2)
    assert cap_in("project") == cap_in(".") == cap_in("old") == 20
    assert cap_in(".", {"kind": "ibm", "max_qpu_seconds": 300}) == 20
    Path("backends.toml").write_text('default = "exact"')
    assert cap_in(".") == 20
    save("project", 50, at=2)
    assert cap_in(".") == 50
    Path("project/backends.toml").unlink()
    assert cap_in("project") == 50
    save("old", 500, at=3)
    assert (cap_in("old"), cap_in(".")) == (500, 300)


def test_a_dict_lowers_the_cap_only_for_itself():
    assert (cap_in(".", {"kind": "ibm", "max_qpu_seconds": 5}), cap_in(".")) == (5, 300)
    assert not state_folder().exists()


def test_a_refusal_in_another_folder_names_the_file_with_the_cap(ibm_server):
    save("project", 2, at=1)
    cap_in("project")
    with pytest.raises(BudgetError, match=r"cap of 2\..*project.backends\.toml"):
        train(resolve_backend("ibm"), [0])


def test_a_damaged_record_of_the_cap_never_raises_it():
    save("project", 20, at=1)
    cap_in("project")
    (state_folder() / "caps" / "ibm.json").write_text("{")
    with pytest.raises(StorageError, match=r"ibm\.json is damaged"):
        cap_in(".")
