from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from distributed import Client

from qiskit_qnn.errors import ConfigError
from tests.support.paid import assert_paid_once, ibm, predict


def predict_in_a_thread(backend, step=0):
    with ThreadPoolExecutor() as pool:
        return pool.submit(predict, backend, step).result()


def test_dask_workers_are_refused_and_local_threads_are_not(ibm_server):
    refused = pytest.raises(ConfigError, match="can't run on a Dask worker")
    local = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **local) as client:
        for task in (predict, predict_in_a_thread):
            with refused:
                client.submit(task, ibm()).result()
        with joblib.parallel_config(backend="dask"), refused:
            # One task: a second could still be starting when its worker is closed.
            joblib.Parallel(n_jobs=2)([joblib.delayed(predict)(ibm())])
        assert not ibm_server.requests
        predict(ibm(), step=0)
    predict_in_a_thread(ibm(max_copies=1), step=1)
    assert_paid_once(ibm_server, 2)
