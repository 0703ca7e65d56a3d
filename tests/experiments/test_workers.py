import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from qiskit_qnn import crossval
from qiskit_qnn.errors import ConfigError
from qiskit_qnn.experiments import running
from qiskit_qnn.experiments.fold_fits import Results
from tests.experiments.test_crossval import X, quick, y

# Angle encoding fails, because there are more features than qubits.
GRID = {"backend": ["exact", "mine"], "encoding": ["reuploading", "angle"]}


def run(**options):
    """The entry 'mine' is in a file that no worker can see."""
    Path("backends.toml").write_text('[backends.mine]\nkind = "native"\nsampling = true\nshots = 9')
    table = crossval(quick(), X, y, GRID, folds=3, **options)
    assert table["error"].notna().tolist() == [False, True, False, True, *[False] * 4]
    return table.drop(columns=["seconds", "error"])


def test_quick_work_starts_no_workers(monkeypatch):
    monkeypatch.setattr(running, "Parallel", None)
    monkeypatch.setattr(running, "WORKER_START_SECONDS", 1e3)
    run(n_jobs=2)


@pytest.mark.parametrize(("busy_cores", "repay"), [(1, True), (4, False)])
def test_workers_start_only_where_cores_are_idle(monkeypatch, busy_cores, repay):
    monkeypatch.setattr(running, "cpu_count", lambda: 4)
    left = [SimpleNamespace(backend=None)] * 20
    assert running._workers_save_time(left, [running._Timing(1, busy_cores)] * 3, 4) == repay


@pytest.mark.slow
def test_joblibs_workers_give_the_same_numbers(monkeypatch):
    here = run(random_state=0, n_jobs=1)
    started, parallel = [], running.Parallel
    monkeypatch.setattr(running, "WORKER_START_SECONDS", 0)
    monkeypatch.setattr(running, "Parallel", lambda n, **k: started.append(n) or parallel(n, **k))
    assert run(random_state=0, n_jobs=2).to_csv() == here.to_csv()
    assert started == [2, 2]  # The classical network waits for the best setting's size.


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_numbers_and_resumes(tmp_path, monkeypatch):
    from distributed import LocalCluster

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    written, write = [], Results.write

    def interrupted(results, trial, outcome):
        if outcome.error is None:
            if len(written) == 4:
                written.append("Ctrl-C")
                raise KeyboardInterrupt
            written.append(trial.key)
        write(results, trial, outcome)

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        monkeypatch.chdir(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(Results, "write", interrupted)
            with pytest.raises(KeyboardInterrupt):
                run(scheduler=cluster.scheduler_address, checkpoint="kept")
            there = run(scheduler=cluster.scheduler_address, checkpoint="kept")
        assert cluster.scheduler.n_tasks >= 18
    # Two settings and four baselines on three folds, and the Ctrl-C.
    assert len(written) == len(set(written)) == (2 + 4) * 3 + 1
    assert there.to_csv() == run(random_state=there.attrs["seed"], n_jobs=1).to_csv()
    assert not any((tmp_path / "elsewhere").iterdir())


@pytest.mark.slow
def test_a_scheduler_that_does_not_answer_is_named():
    import dask

    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="Can't reach a Dask scheduler"):
            run(scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")


def test_a_scheduler_without_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ConfigError, match=r"qiskit-qnn\[dask\]"):
        run(scheduler="tcp://127.0.0.1:8786")
