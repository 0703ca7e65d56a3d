"""Refusing paid work on remote workers, which can't see this machine's spending ledger."""

import sys
import threading

from qiskit_qnn.errors import ConfigError


def refuse_remote_worker(name: str) -> None:
    """Raise ``ConfigError`` if this is a Dask worker.

    A worker on another machine would start a ledger of its own, with the whole cap to spend.
    """
    if _on_dask_worker():
        raise ConfigError(
            f"The backend {name!r} is paid for, so it can't run on a Dask worker: the spending "
            "ledger can't see what remote workers spend. Run it on this machine; n_jobs with "
            "joblib's own processes or threads shares the ledger."
        )


def _on_dask_worker() -> bool:
    # A worker has imported distributed, and runs no task in its main thread. get_worker()
    # would miss the threads that a task starts itself, as a nested joblib call does.
    distributed = sys.modules.get("distributed")
    if distributed is None or threading.current_thread() is threading.main_thread():
        return False
    return any(worker.status.name != "closed" for worker in distributed.Worker._instances)
