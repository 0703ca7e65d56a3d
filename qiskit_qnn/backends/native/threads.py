"""Sharing one call among the cores that this process may use and isn't using yet."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import joblib


@cache
def default_threads() -> int:
    """The usable cores, or the share of them that joblib, Dask or the user has set."""
    cores = int(joblib.cpu_count())
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        if (limit := os.environ.get(name, "")).isdecimal():
            return max(1, min(cores, int(limit)))
    # A worker that was told nothing has siblings on the other cores.
    return 1 if multiprocessing.parent_process() else cores


class _Team:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        default_threads.cache_clear()
        self._pool = ThreadPoolExecutor(1024, thread_name_prefix="qiskit-qnn")
        self._lock = threading.Lock()
        self._working = 0

    def run(self, work: Callable[[], object], wanted: int, limit: int) -> None:
        with self._lock:
            size = max(1, min(wanted, limit - self._working))
            self._working += size
        try:
            helpers = [self._pool.submit(work) for _ in range(size - 1)]
            work()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        finally:
            with self._lock:
                self._working -= size


_team = _Team()
if hasattr(os, "register_at_fork"):  # A forked child inherits the pool, but not its threads.
    os.register_at_fork(after_in_child=_team.start_afresh)


def share(work: Callable[[], object], wanted: int, threads: int | None) -> None:
    """Call ``work`` here and on up to ``wanted - 1`` other threads. Any one call may do it all."""
    _team.run(work, wanted, threads or default_threads())
