"""Sharing one call among the cores that this process may use and isn't using yet.

Waking a thread takes as long as a small call, so the hand-over is kept bare: helpers take tasks
from a counter inside the kernel, and the caller never waits for one that took none.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

import joblib
import numpy as np
from numpy.typing import NDArray

#: The counters that the threads of one call share: of the tasks taken, and of those finished.
TAKEN, FINISHED = range(2)
Counters = NDArray[np.int64]
#: It takes the call's counters, and whether it runs on a helper.
Work = Callable[[Counters, bool], None]

#: What estimates of time assume of one core.
CYCLES_PER_SECOND = 3e9
_SECONDS_PER_CALL = 1e-4
# The work that keeps one more thread busy in a call.
_CYCLES_TO_SHARE = 1_000_000


@cache
def default_threads() -> int:
    """The usable cores, or the share of them that joblib, Dask or the user has set."""
    cores = int(joblib.cpu_count())
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        if (limit := os.environ.get(name, "")).isdecimal():
            return max(1, min(cores, int(limit)))
    # A worker that was told nothing has siblings on the other cores.
    return 1 if multiprocessing.parent_process() else cores


def estimate_seconds(cycles: float, calls: int, threads: int | None) -> float:
    """Estimate how long that work takes in so many calls, on the threads that it can keep busy."""
    busy_threads = min(threads or default_threads(), cycles / max(1, calls) / _CYCLES_TO_SHARE)
    return calls * _SECONDS_PER_CALL + cycles / max(1, busy_threads) / CYCLES_PER_SECOND


class _Team:
    """The process's pool of helper threads, which are started when first needed."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget all helpers, as a forked child must."""
        default_threads.cache_clear()
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._helpers = self._working = 0

    def run(self, work: Work, tasks: int, wanted: int, limit: int) -> None:
        counters = np.zeros(2, np.int64)
        reports: SimpleQueue[None] = SimpleQueue()

        def help_out() -> None:
            with suppress(MemoryError):  # It has taken no task yet, so the others do them all.
                work(counters, True)
            reports.put(None)

        with self._lock:
            size = max(1, min(wanted, tasks, limit - self._working))
            while self._helpers < size - 1:
                threading.Thread(target=self._serve, name="qiskit-qnn", daemon=True).start()
                self._helpers += 1
            self._working += size
        try:
            for _ in range(size - 1):
                self._jobs.put(help_out)
            work(counters, False)
            while counters[FINISHED] < tasks:
                reports.get()
        finally:
            with self._lock:
                self._working -= size

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_team = _Team()
if hasattr(os, "register_at_fork"):  # A forked child inherits the queue, but not its threads.
    os.register_at_fork(after_in_child=_team.start_afresh)


def share(work: Work, tasks: int, wanted: int, threads: int | None) -> None:
    """Get all the tasks done, on up to ``wanted`` threads with this one among them."""
    if wanted < 2:
        work(np.zeros(2, np.int64), False)
    else:
        _team.run(work, tasks, wanted, threads or default_threads())
