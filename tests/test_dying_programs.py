"""A program that dies and is run again pays for nothing twice. One that ended well starts anew."""

import re
import signal
from pathlib import Path

import pytest
from pytest import approx

from qiskit_qnn.runs.ledger import Ledger
from tests.support.fits import Child, X, classifier, fit, y
from tests.support.released_runs import Vendor
from tests.support.scripts import Script, when_waiting_for_job

pytestmark = pytest.mark.slow

FIT_AND_SCORE = """
model = classifier().fit(X, y)
report(model.weights_)
report(model.score(X, y))
"""


def run_to_the_end(source):
    ending = Script(source).wait()
    assert ending.status == 0, ending.printed
    return ending


def run_until_job(source, server, number, signal_number=signal.SIGKILL, status=None):
    """The signal comes while the script waits for the job of that number, counted from 1."""
    with server.lock:
        script = Script(source)
        when_waiting_for_job(server, number, lambda: script.send(signal_number))
    ending = script.wait()
    assert ending.status == (-signal_number if status is None else status), ending.printed
    return ending


def assert_paid_for(server, jobs):
    """The server was sent this many jobs, no two the same, and the ledger holds their bill."""
    server.drain()
    assert len(server.jobs) == jobs
    assert len({job.content for job in server.completed}) == jobs
    assert Ledger("ibm").spent() == approx(server.billed)


def assert_told_of_earlier_work(again, first):
    """The repeat logged a notice that the first start did not, apart from paths and numbers."""

    def wordings(ending):
        return {re.sub(r"\S*[\d/]\S*", "", notice) for notice in ending.notices}

    assert wordings(again) - wordings(first), again.notices


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=lambda s: s.name)
def test_a_script_stopped_in_score_pays_for_its_fit_once(ibm_server, signal_number):
    first = run_until_job(FIT_AND_SCORE, ibm_server, 4, signal_number)
    again = run_to_the_end(FIT_AND_SCORE)
    assert_paid_for(ibm_server, 4)
    assert again.reports[:1] == first.reports
    assert_told_of_earlier_work(again, first)


def test_a_script_that_raises_after_its_score_pays_anew_only_after_a_clean_end(ibm_server):
    first = Script(FIT_AND_SCORE, raise_at_report=2).wait()
    assert (first.status, len(first.reports)) == (1, 2), first.printed
    again = run_to_the_end(FIT_AND_SCORE)
    assert_paid_for(ibm_server, 4)
    assert again.reports == first.reports
    assert_told_of_earlier_work(again, first)

    anew = run_to_the_end(FIT_AND_SCORE)
    assert_paid_for(ibm_server, 8)
    assert anew.reports[0] != first.reports[0]


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_cross_val_score_killed_in_its_last_fold_pays_for_each_fold_once(ibm_server, n_jobs):
    source = f"""
    report(cross_val_score(classifier(), X, y, cv=3, n_jobs={n_jobs}, error_score="raise"))
    """
    run_until_job(source, ibm_server, 11)
    run_to_the_end(source)
    assert_paid_for(ibm_server, 12)

    run_to_the_end(source)
    assert_paid_for(ibm_server, 24)


def test_a_loop_of_equal_fits_gives_two_models_and_after_a_kill_the_same_two(ibm_server):
    source = """
    for _ in range(2):
        report(classifier().fit(X, y).weights_)
    """
    killed_in_the_second = run_until_job(source, ibm_server, 5)
    killed_after_both = Script(source, kill_at_report=2).wait()
    assert killed_after_both.status == -signal.SIGKILL, killed_after_both.printed
    one, other = run_to_the_end(source).reports
    assert_paid_for(ibm_server, 6)
    assert one != other
    assert killed_in_the_second.reports == [one]
    assert killed_after_both.reports == [one, other]


def test_a_users_own_training_loop_pays_for_each_step_once(ibm_server):
    source = """
    from qiskit.circuit.library import real_amplitudes, z_feature_map

    encoding, ansatz = z_feature_map(2, reps=1), real_amplitudes(2, reps=1)
    qnn = QNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        backend="ibm",
        shots=32,
    )
    weights = np.ones(4)
    for _ in range(4):
        outputs, pullback = qnn.vjp(X[:3, :2], weights)
        weights = weights - 0.5 * pullback(outputs - 1)
        report(outputs, weights)
    """
    first = run_until_job(source, ibm_server, 3)
    again = run_to_the_end(source)
    assert_paid_for(ibm_server, 4)
    assert again.reports[:2] == first.reports


def test_a_killed_script_pays_another_provider_once():
    source = """
    from tests.support.released_runs import Vendor

    model = classifier({"kind": "provider", "device": Vendor(), "max_shots": 100_000}).fit(X, y)
    report(model.weights_, model.predict_proba(X))
    """
    first = Script(source, kill_at_report=1).wait()
    assert first.status == -signal.SIGKILL, first.printed
    bill = Vendor.billed()
    again = run_to_the_end(source)
    assert Vendor.billed() == bill
    assert Ledger("vendor").spent() == sum(bill) > 0
    assert again.reports == first.reports
    assert_told_of_earlier_work(again, first)


def test_a_killed_child_process_is_taken_up_by_the_next_and_one_that_ends_well_is_not(ibm_server):
    source = """
    import multiprocessing

    def work(is_killed):
        model = classifier().fit(X, y)
        report(model.weights_, model.predict_proba(X))
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)

    for is_killed in (True, False, False):
        child = multiprocessing.get_context("fork").Process(target=work, args=[is_killed])
        child.start()
        child.join()
    """
    killed, again, anew = run_to_the_end(source).reports
    assert_paid_for(ibm_server, 8)
    assert killed == again != anew


def test_code_repeated_after_ctrl_c_in_the_same_process_pays_once(ibm_server):
    source = """
    for _ in range(3):
        try:
            model = classifier().fit(X, y)
            report(model.weights_)
            model.score(X, y)
        except KeyboardInterrupt:
            pass
    """
    interrupted, again, anew = run_until_job(source, ibm_server, 4, signal.SIGINT, 0).reports
    assert_paid_for(ibm_server, 8)
    assert interrupted == again != anew


def test_a_notebook_cell_run_again_after_ctrl_c_in_the_users_code_pays_once(ibm_server):
    source = """
    from IPython.core.interactiveshell import InteractiveShell

    cell = '''
    model = classifier().fit(X, y)
    report(model.weights_, model.predict_proba(X))
    if is_interrupted:
        raise KeyboardInterrupt
    '''
    shell = InteractiveShell.instance()
    shell.push({"classifier": classifier, "report": report, "X": X, "y": y})
    for is_interrupted in (False, True, False, False):
        shell.push({"is_interrupted": is_interrupted})
        assert shell.run_cell(cell).success != is_interrupted
    """
    earlier, interrupted, again, later = run_to_the_end(source).reports
    assert_paid_for(ibm_server, 12)
    assert earlier != interrupted == again != later != earlier


def kill_a_fit_in_its_second_job(server, **keywords):
    with server.lock:
        child = Child(**keywords)
        when_waiting_for_job(server, 2, child.kill)
    assert child.outcome().error == "SIGKILL"


def write_entry(*lines):
    entry = ["[backends.ibm]", 'kind = "ibm"', "max_qpu_seconds = 500", *lines]
    Path("backends.toml").write_text("\n".join(entry))


def notices_before_the_next_job(server, caplog):
    """A list that gets them, without their paths, when that job is sent."""
    notices = []

    def note():
        own = [r.getMessage() for r in caplog.records if r.name.split(".")[0] == "qiskit_qnn"]
        notices.extend(re.sub(r"\S*/\S*", "", notice) for notice in own)

    server.inject("submit", then=note)
    return notices


@pytest.mark.parametrize("seed", [None, 0])
def test_a_run_under_least_busy_resumes_under_an_entry_that_names_its_device(ibm_server, seed):
    kill_a_fit_in_its_second_job(ibm_server, random_state=seed)
    write_entry('device = "ibm_small"')
    assert fit(random_state=seed).job_ids == ("job0", "job1", "job2")
    assert_paid_for(ibm_server, 4)


@pytest.mark.parametrize(
    ("setting", "keywords", "entry"),
    [
        ("learning_rate", {"learning_rate": 0.05}, ""),
        ("n_layers", {"n_layers": 2}, ""),
        ("readout_correction", {}, "readout_correction = false"),
        ("device", {}, 'device = "ibm_other"'),
    ],
)
def test_a_fit_that_starts_anew_beside_an_unfinished_one_names_what_differs(
    ibm_server, caplog, setting, keywords, entry
):
    ibm_server.add_device("ibm_other", "jakarta", queue_length=50)
    kill_a_fit_in_its_second_job(ibm_server, random_state=None)
    write_entry(entry)
    notices = notices_before_the_next_job(ibm_server, caplog)
    fit(random_state=None, **keywords)
    assert len(ibm_server.jobs) == 2 + 4
    assert any(setting in notice for notice in notices), notices
    assert not any("batch_size" in notice for notice in notices), "It names an equal setting."


def test_an_unfinished_fit_on_other_rows_is_not_mentioned(ibm_server, caplog):
    kill_a_fit_in_its_second_job(ibm_server, random_state=None)
    notices = notices_before_the_next_job(ibm_server, caplog)
    classifier(random_state=None, learning_rate=0.05).fit(X[1:], y[1:])
    assert len(ibm_server.jobs) == 2 + 4
    assert not any("learning_rate" in notice for notice in notices)
