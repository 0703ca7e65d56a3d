"""One contender on one case, in a process of its own."""

import multiprocessing
import resource
import statistics
import sys
import time
from typing import Self

import numpy as np

from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS, Builder, Step
from qiskit_qnn.arrays import Floats

_TIMING_SECONDS = 1.0

# What a worker process holds between requests.
_builders: list[Builder] = []
_steps: list[Step] = []


def _import(contender: str) -> None:
    _builders.append(CONTENDERS[contender]())


def _first_call(case: Case) -> tuple[float, Floats, Floats]:
    start = time.perf_counter()
    _steps[:] = [_builders[0](case)]
    outputs, gradient = _steps[0]()
    return time.perf_counter() - start, np.array(outputs), np.array(gradient)


def _warm_seconds() -> float:
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS or (len(times) < 3 and sum(times) < 3 * _TIMING_SECONDS):
        start = time.perf_counter()
        _steps[0]()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


class Run:
    """A fresh process that has imported one contender's library. It idles between requests."""

    def __init__(self, contender: str) -> None:
        self._pool = multiprocessing.get_context("spawn").Pool(1)
        self._pool.apply(_import, (contender,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._pool.terminate()

    def start(self, case: Case, limit: float | None = None) -> bool:
        """Make the first call, and say whether it ended within ``limit`` seconds."""
        try:
            answer = self._pool.apply_async(_first_call, (case,)).get(limit)
        except multiprocessing.TimeoutError:
            self.stop()
            return False
        self.first_seconds, self.outputs, self.gradient = answer
        return True

    def warm_seconds(self) -> float:
        """The median step of a second's worth, and of three at least unless they are slow."""
        return self._pool.apply(_warm_seconds)

    def peak_bytes(self) -> int:
        """The whole process's, imports included."""
        return self._pool.apply(_peak_bytes)
