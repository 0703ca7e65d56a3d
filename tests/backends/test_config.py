from pathlib import Path

import pytest

from qiskit_qnn.backends.config import load_config
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import ConfigError


def test_built_in_entries():
    config = load_config()
    assert config.default == "aer"
    assert list(config.entries) == ["aer", "fake_fez", "exact", "gpu", "sampled", "ibm"]


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_file_adds_and_replaces_entries(start):
    text = 'default = "mine"\r\n[backends.mine]\r\nkind = "native"\r\n[backends.aer]\r\n'
    Path("backends.toml").write_text(start + text + 'kind = "aer"\r\nshots = 7', "utf-8")
    assert not resolve_backend(None).has_shot_noise
    assert resolve_backend("aer").shots == 7
    assert resolve_backend("sampled").has_shot_noise


def test_the_variable_wins_over_the_working_folder(monkeypatch):
    Path("backends.toml").write_text('default = "exact"')
    monkeypatch.setenv("QISKIT_QNN_BACKENDS", "other.toml")
    with pytest.raises(ConfigError, match=r"Can't read .*other\.toml"):
        load_config()
    Path("other.toml").write_text('default = "sampled"')
    assert load_config().default == "sampled"


AER = '[backends.mine]\nkind = "aer"\n'
MISTAKES = [
    (AER + "shot = 5", r"'mine'.*unknown key 'shot'.*'shots'"),
    (AER + 'shots = "5"', r"'mine'.*'shots' should be a valid integer, not '5'"),
    (AER + "shots = true", r"'mine'.*valid integer"),
    (AER + "shots = 0", r"'mine'.*greater than 0"),
    (AER + "max_copies = 2", r"'mine'.*needs a 'device'"),
    (AER + 'options = {methd = "x"}', r"'mine'.*unknown option 'methd'.* method,"),
    (AER + 'options = {method = "unitary"}', r"'mine'.*one of automatic"),
    (AER + "options = {seed_simulator = 1}", r"'mine'.*random_state"),
    (AER + 'options = {max_parallel_threads = "two"}', r"'mine'.*max_parallel_threads"),
    ('[backends.mine]\nkind = "air"', r"'mine'.*unknown kind 'air'.*'aer', 'ibm', 'native'"),
    ("[backends.mine]\nshots = 5", r"'mine'.*no 'kind'"),
    ('[backends.mine]\nkind = "native"\nshots = 5', r"'mine'.*sampling = true"),
    ('[backends.mine]\nkind = "ibm"', r"'mine'.*needs 'max_qpu_seconds'"),
    ('[backends.mine]\nkind = "ibm"\nmax_qpu_seconds = inf', r"'mine'.*finite"),
    ('[backends.mine]\nkind="ibm"\nmax_qpu_seconds=1\nmode="x"', r"'job', 'batch' or 'session'"),
    ('[backend.mine]\nkind = "aer"', r"unknown key 'backend'.*'backends', 'default'"),
    ('backends = "aer"', r"\[backends.NAME\]"),
    ('[backends]\nmine = "aer"', r"'mine'.*must be a table"),
    ('default = "exakt"', r"'exakt' names no entry.*'exact'"),
    (AER + "shots = ", r"not valid TOML"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES)
def test_a_mistake_names_the_file_the_entry_and_what_is_accepted(text, message):
    Path("backends.toml").write_text(text)
    with pytest.raises(ConfigError, match=rf"backends\.toml.*{message}"):
        load_config()


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"'exakt'.*backends\.toml.*'aer', 'exact'"):
        resolve_backend("exakt")


@pytest.mark.parametrize("line", ['token = "s3cret"', 'options = {api_key = "s3cret"}'])
def test_a_token_is_refused_and_not_repeated(line):
    Path("backends.toml").write_text(f'[backends.ibm]\nkind = "ibm"\n{line}')
    with pytest.raises(ConfigError, match="save_account") as raised:
        load_config()
    assert "s3cret" not in str(raised.value)


def test_an_entry_may_have_any_name():
    Path("backends.toml").write_text('[backends.secret_project]\nkind = "native"')
    assert resolve_backend("secret_project").name == "secret_project"


def test_an_ibm_dict_can_neither_omit_nor_raise_the_cap():
    with pytest.raises(ConfigError, match="needs 'max_qpu_seconds'"):
        resolve_backend({"kind": "ibm"})
    backend = resolve_backend({"kind": "ibm", "max_qpu_seconds": 1e9})
    assert (backend.name, backend.entry.max_qpu_seconds) == ("ibm", 300)
