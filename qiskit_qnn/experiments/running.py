"""Getting a grid's fits done.

Paid fits are admitted as a whole, and then run one at a time in this process. Free ones run here,
on joblib's workers or on a Dask cluster.
"""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from tqdm import tqdm

from qiskit_qnn.errors import ConfigError, JobError
from qiskit_qnn.estimators.fit import require_budget
from qiskit_qnn.experiments.fold_fits import (
    FoldFit,
    Outcome,
    Results,
    attempt,
    ends_any_grid,
    failure,
    is_service_fault,
)
from qiskit_qnn.experiments.folds import Fold
from qiskit_qnn.notices import notify

_Done = tuple[FoldFit, Outcome]

# What a new process takes to import Qiskit and scikit-learn and to load the kernels.
WORKER_START_SECONDS = 4.0
_TIMED_SHARE = 0.15


def run_fits(
    paid: Sequence[FoldFit],
    free: Sequence[FoldFit],
    results: Results,
    n_jobs: int | None,
    scheduler: str | None,
    verbose: bool = False,
    announces_reuse: bool = True,
) -> dict[str, Outcome]:
    """Run the fits that aren't stored yet, store each, and return all the outcomes by key."""
    done = {fit.key: kept for fit in (*paid, *free) if (kept := results.read(fit))}
    total = len(paid) + len(free)
    if done and announces_reuse:
        notify(f"{len(done)} of this grid's {total} fits are done already, in {results.root}.")
    paid, free = ([fit for fit in fits if fit.key not in done] for fits in (paid, free))
    _admit(paid)
    workers = _run_locally(free, n_jobs) if scheduler is None else _run_on_cluster(free, scheduler)
    bar = tqdm(
        desc="Cross-validating", initial=len(done), total=total, unit="fit", disable=not verbose
    )
    try:
        with bar, closing(workers):
            for fit, outcome in chain(_run_paid(paid), workers):
                results.write(fit, outcome)
                done[fit.key] = outcome
                bar.update()
    except (KeyboardInterrupt, JobError):
        if results.root:
            notify(
                f"Stopped after {len(done)} of {total} fits, which are kept in "
                f"{results.root}. Run the same grid again to resume."
            )
        raise
    return done


def _admit(paid: Sequence[FoldFit]) -> None:
    """Raise ``BudgetError`` unless each ledger covers all the fits that charge it."""
    by_ledger = defaultdict(list)
    for each in paid:
        by_ledger[each.model.backend.name].append((each.fit(), len(each.fold.y_test)))
    for work in by_ledger.values():
        require_budget(work)


def _run_paid(fits: Sequence[FoldFit]) -> Iterator[_Done]:
    """Run paid fits one at a time in this process, where Ctrl-C can name the job in flight."""
    errors: dict[int, str | None] = {}
    for place, fit in enumerate(fits):
        if place == 1:  # The first fit's bills may show that the others can't fit the cap.
            _admit([other for other in fits[1:] if not errors.get(other.row)])
        # A setting that has failed on one fold gets no mean, so its other folds would be wasted.
        if error := errors.get(fit.row):
            outcome = Outcome(error=error)
        else:
            outcome = attempt(fit.model, fit.fold, fit.scorers, _ends_paid_grid)
        errors[fit.row] = outcome.error
        yield fit, outcome


def _ends_paid_grid(error: Exception) -> bool:
    # The settings passed their pricing, so a ConfigError is about the account or the device.
    return ends_any_grid(error) or is_service_fault(error) or isinstance(error, ConfigError)


class _Timing(NamedTuple):
    """What a fit took here, by the clock and summed over the cores."""

    seconds: float
    core_seconds: float


def _run_locally(fits: Sequence[FoldFit], n_jobs: int | None) -> Generator[_Done, None, None]:
    """Run free fits on this machine, and yield each with its outcome as it ends.

    They start in this process. Worker processes take over once that would save time.
    """
    left, most_workers = deque(fits), effective_n_jobs(n_jobs)
    timings: list[_Timing] = []
    while left and not _workers_save_time(left, timings, most_workers):
        fit, started = left.popleft(), time.process_time()
        outcome = attempt(fit.model, fit.fold, fit.scorers)
        core_seconds = time.process_time() - started
        # Time spent waiting for a core doesn't count, because workers would wait for one too.
        timings.append(_Timing(min(outcome.seconds, core_seconds), core_seconds))
        yield fit, outcome
    if left:
        # One fit at a time, so that each is stored as soon as it is done.
        workers = min(most_workers, len(left))
        parallel = Parallel(workers, batch_size=1, return_as="generator_unordered")
        tasks = (
            delayed(_numbered)(place, fit.model, fit.fold, fit.scorers)
            for place, fit in enumerate(left)
        )
        for place, outcome in parallel(tasks):
            yield left[place], outcome


def _workers_save_time(left: Sequence[FoldFit], timings: Sequence[_Timing], n_jobs: int) -> bool:
    """Predict from the timings so far whether worker processes would finish the rest sooner.

    Fits on Aer take seconds each, so they need no timing.
    """
    workers, backend = min(n_jobs, len(left)), left[0].backend
    if workers < 2:
        return False
    if backend is not None and backend.identity()["kind"] != "native":
        return True
    # The first one also loads the kernels, so it counts only if it is slow even without that.
    timed = timings[1:] or [first for first in timings if first.seconds > WORKER_START_SECONDS]
    if not timed or sum(each.seconds for each in timed) < _TIMED_SHARE * WORKER_START_SECONDS:
        return False
    here, core_seconds = map(fmean, zip(*timed, strict=True))
    # Workers gain nothing on fits whose own threads keep every core busy.
    there = max(here / workers, core_seconds / cpu_count())
    return (here - there) * len(left) > WORKER_START_SECONDS


def _numbered(place: int, *arguments: Any) -> tuple[int, Outcome]:
    return place, attempt(*arguments)


def _run_on_cluster(fits: Sequence[FoldFit], scheduler: str) -> Generator[_Done, None, None]:
    """Run free fits on a Dask cluster, and yield each with its outcome as it ends."""
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError as error:
        raise ConfigError("A scheduler needs Dask: pip install 'qiskit-qnn[dask]'.") from error
    try:
        client = Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ConfigError(f"Can't reach a Dask scheduler at {scheduler!r}: {error}") from error
    with client:
        # A fold is sent once. As a task and not scattered, it outlives the worker that holds it.
        folds = dict.fromkeys(fit.fold for fit in fits)
        sent = {fold: client.submit(_same, fold, pure=False) for fold in folds}
        futures = {
            client.submit(attempt, fit.model, sent[fit.fold], fit.scorers, pure=False): fit
            for fit in fits
        }
        for future in as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
            try:
                outcome = future.result()
            except KilledWorker as error:
                outcome = failure(error)
            yield futures[future], outcome


def _same(fold: Fold) -> Fold:
    return fold
