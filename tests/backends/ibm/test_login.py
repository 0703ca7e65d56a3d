import logging
import pickle
import traceback
from pathlib import Path

import pytest
from qiskit_ibm_runtime import QiskitRuntimeService

from qiskit_qnn.backends.ibm import IbmBackend, cancel_jobs
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.errors import ConfigError, JobError, QNNError
from tests.support.ibm_cloud import API_KEY, FREE, PAID
from tests.support.paid import RUN, assert_paid_once, estimate, ibm, interrupt, predict, train


@pytest.fixture
def save_account(ibm_server, monkeypatch):
    monkeypatch.delenv("QISKIT_IBM_TOKEN")
    return lambda **more: QiskitRuntimeService.save_account(API_KEY, ibm_server.url, **more)


def payers(server):
    return [job.instance for job in server.jobs.values()]


@pytest.mark.parametrize(
    ("saved", "entry", "payer"),
    [
        ({}, {}, FREE),
        ({"instance": "auto"}, {}, FREE),
        ({"plans_preference": ["pay-as-you-go"]}, {}, FREE),
        ({"instance": PAID}, {}, PAID),
        ({}, {"instance": "my-paid"}, PAID),
        ({"instance": PAID}, {"instance": FREE}, FREE),
        ({"instance": PAID, "name": "lab"}, {"account": "lab"}, PAID),
    ],
)
def test_a_paid_plan_is_used_only_when_named(ibm_server, save_account, saved, entry, payer):
    save_account(**saved)
    predict(ibm(**entry))
    assert payers(ibm_server) == [payer]


def test_an_account_with_only_a_paid_plan_must_name_it(ibm_server):
    ibm_server.instances = [PAID]
    with pytest.raises(ConfigError, match=r"no free one.*'my-paid' \(pay-as-you-go\)"):
        predict(ibm())


def test_a_plan_that_could_not_be_read_is_asked_for_again(ibm_server):
    ibm_server.inject("catalog", 500, skip=1)
    predict(ibm())
    assert payers(ibm_server) == [FREE]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"instance": "nope"}, r"no instance 'nope'.*'my-open'"),
        ({"account": "nope"}, r"under the name 'nope'.*save_account"),
        ({"device": "nope"}, r"no device 'nope'.*'least_busy', 'ibm_small'"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(ibm_server, entry, message):
    with pytest.raises(ConfigError, match=message):
        estimate(ibm(**entry))


def test_missing_credentials_say_how_to_save_them(ibm_server, save_account):
    with pytest.raises(ConfigError, match=r"No IBM credentials.*save_account.*QISKIT_IBM_TOKEN"):
        estimate(resolve_backend("ibm"))


def test_a_damaged_account_file_is_named_as_the_cause(ibm_server, save_account):
    save_account()
    (Path.home() / ".qiskit" / "qiskit-ibm.json").write_text("{")
    with pytest.raises(ConfigError, match="saved IBM account can't be read"):
        estimate(ibm())


@pytest.mark.parametrize("key", ["a-key-that-the-service-quotes-back", f"{API_KEY}\n"])
def test_a_bad_key_stops_at_once_and_is_not_shown(ibm_server, monkeypatch, caplog, key):
    monkeypatch.setenv("QISKIT_IBM_TOKEN", key)
    with pytest.raises(QNNError, match="save_account") as caught:
        estimate(ibm())
    assert ibm_server.requests["token"] <= 1
    assert key.strip() not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_the_key_reaches_no_file_log_or_pickle(ibm_server, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG, "qiskit_qnn")
    caplog.set_level(logging.DEBUG, "qiskit_ibm_runtime")
    ibm_server.inject("submit", 502)
    backend = resolve_backend("ibm")
    train(backend, [0])
    with pytest.raises(KeyboardInterrupt):
        train(backend, [1], None, interrupt)
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 5
    texts = [caplog.text, *capfd.readouterr(), repr(backend.identity())]
    for content in [*files, pickle.dumps(backend), *(text.encode() for text in texts)]:
        assert API_KEY.encode() not in content


def test_a_backend_that_has_been_used_still_pickles(ibm_server):
    backend = ibm()
    predict(backend)
    predict(pickle.loads(pickle.dumps(backend)), step=1)
    assert_paid_once(ibm_server, 2)


def test_a_run_is_not_identified_by_who_pays_or_how_much():
    other = ibm(max_qpu_seconds=1, account="lab", instance=PAID, mode="batch")
    assert ibm().identity() == other.identity() != ibm(max_copies=1).identity()


def test_a_backend_object_brings_its_credentials_and_charges_the_entry(ibm_server, save_account):
    service = QiskitRuntimeService(token=API_KEY, url=ibm_server.url, instance=PAID)
    ibm_server.inject("submit", 502, after_acting=True)
    predict(resolve_backend(service.backend("ibm_small")))
    assert payers(ibm_server) == [PAID]
    assert_paid_once(ibm_server, 1)


def test_a_backend_object_that_fell_to_a_paid_plan_is_refused(ibm_server):
    ibm_server.instances = [PAID]
    device = QiskitRuntimeService().backend("ibm_small")
    with pytest.raises(ConfigError, match="paid plan is used only when"):
        predict(resolve_backend(device))


def test_naming_one_instance_is_no_leave_for_an_object_on_another(ibm_server):
    ibm_server.instances = [PAID]
    device = QiskitRuntimeService().backend("ibm_small")
    ibm_server.instances = [FREE, PAID]
    with pytest.raises(ConfigError, match="paid plan is used only when"):
        predict(IbmBackend("ibm", ibm(instance=FREE).entry, device))
    predict(IbmBackend("ibm", ibm(instance=PAID).entry, device))
    assert payers(ibm_server) == [PAID]


def test_a_job_is_fetched_from_its_own_instance_after_the_entry_moves(ibm_server):
    with pytest.raises(KeyboardInterrupt):
        train(ibm(), [0], show_status=interrupt)
    train(ibm(instance=PAID), [0, 1])
    assert payers(ibm_server) == [FREE, PAID]


def test_a_job_out_of_reach_is_not_sent_again(ibm_server):
    with pytest.raises(KeyboardInterrupt):
        train(ibm(instance=PAID), [0], show_status=interrupt)
    ibm_server.instances = [FREE]
    with pytest.raises(JobError, match="Use the account that sent it"):
        train(ibm(), [0])
    assert len(ibm_server.jobs) == 1


def test_cancelling_finds_the_account_in_the_journal(ibm_server, save_account):
    save_account(name="lab")
    QiskitRuntimeService.save_account("wrong-key", ibm_server.url, set_as_default=True)
    ibm_server.queue_polls = 100
    with pytest.raises(KeyboardInterrupt):
        train(ibm(account="lab"), [0], show_status=interrupt)
    assert cancel_jobs(RUN) == ["job0"]
