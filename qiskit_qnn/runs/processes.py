"""Naming a process, so that another can tell later whether it is still alive."""

import multiprocessing
import os
import platform
import zlib
from functools import cache

import psutil

#: A process, with its parent before it if it is a worker of multiprocessing or joblib.
Lineage = tuple[str, ...]

# The system works out start times from its clock, which may have been corrected meanwhile.
_CLOCK_TOLERANCE_MS = 2000


def own_lineage() -> Lineage:
    """Name this process, preceded by its parent if it is a worker."""
    return _lineage_of(os.getpid())


def is_alive(name: str) -> bool:
    """Whether the named process still runs on this host. A restarted container is a new host."""
    host, pid, started = map(int, name.split("-"))
    if pid == os.getpid():
        return name == own_lineage()[-1]
    now = _start_time(pid)
    return host == _host() and now > 0 and abs(now - started) < _CLOCK_TOLERANCE_MS


def is_pool_worker() -> bool:
    """Whether this is a worker of ``multiprocessing.Pool``, which is killed even on success."""
    return "PoolWorker" in multiprocessing.current_process().name


@cache
def _lineage_of(pid: int) -> Lineage:
    parent = multiprocessing.parent_process()
    pids = [parent.pid, pid] if parent and parent.pid else [pid]
    return tuple(f"{_host()}-{each}-{_start_time(each)}" for each in pids)


def _host() -> int:
    return zlib.crc32(platform.node().encode())


def _start_time(pid: int) -> int:
    """Give a process's start time in milliseconds, or 0 if it has ended."""
    try:
        process = psutil.Process(pid)
        return 0 if process.status() == psutil.STATUS_ZOMBIE else int(1000 * process.create_time())
    except psutil.Error:
        return 0
