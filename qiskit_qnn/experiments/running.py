"""Running the trials that aren't stored yet, storing each, and showing how far the grid is.

Getting trials done: in this process, on joblib's workers, or on a Dask cluster.
"""

import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from sklearn.base import BaseEstimator
from tqdm import tqdm

from qiskit_qnn.errors import ConfigError, JobError
from qiskit_qnn.experiments.fold_fits import FoldFit, Outcome, Results, Scorer, attempt, failure
from qiskit_qnn.experiments.folds import Fold
from qiskit_qnn.experiments.grid import admit
from qiskit_qnn.notices import notify


def run_trials(
    trials: Sequence[FoldFit],
    results: Results,
    n_jobs: int | None,
    scheduler: str | None,
    verbose: bool = False,
    announces_reuse: bool = True,
) -> dict[str, Outcome]:
    """Return each trial's outcome by its key, and run only those that aren't stored."""
    done = {trial.key: kept for trial in trials if (kept := results.read(trial))}
    left = [trial for trial in trials if trial.key not in done]
    if done and announces_reuse:
        notify(
            f"{len(done)} of this grid's {len(trials)} fits are done already, in {results.root}."
        )
    admit(left)
    running = run_locally(left, n_jobs) if scheduler is None else run_on_cluster(left, scheduler)
    bar = tqdm(
        desc="Cross-validating",
        initial=len(done),
        total=len(trials),
        unit="fit",
        disable=not verbose,
    )
    try:
        with bar, closing(running):
            for trial, outcome in running:
                results.write(trial, outcome)
                done[trial.key] = outcome
                bar.update()
    except (KeyboardInterrupt, JobError):
        if results.root:
            notify(
                f"Stopped after {len(done)} of {len(trials)} fits, which are kept in "
                f"{results.root}. Run the same grid again to resume."
            )
        raise
    return done


Done = tuple[FoldFit, Outcome]
#: Trials that are attempted together.
Bundle = list[FoldFit]

# What a new process takes to import Qiskit and scikit-learn and to load the kernels.
WORKER_START_SECONDS = 4.0
_TIMED_SHARE = 0.15


class _Timing(NamedTuple):
    """What a bundle took here, by the clock and summed over the cores."""

    seconds: float
    core_seconds: float


def run_locally(trials: Sequence[FoldFit], n_jobs: int | None) -> Generator[Done, None, None]:
    """Run trials on this machine, and yield each with its outcome as it ends.

    They start in this process. Worker processes take over once that would save time.
    """
    yield from _run_paid([trial for trial in trials if trial.is_paid])
    left = deque(_bundles([trial for trial in trials if not trial.is_paid]))
    timings: list[_Timing] = []
    while left and not _workers_save_time(left, timings, effective_n_jobs(n_jobs)):
        bundle, started = left.popleft(), time.process_time()
        outcomes = attempt(*_arguments(bundle))
        seconds = sum(each.seconds for each in outcomes)
        core_seconds = time.process_time() - started
        # Time spent waiting for a core doesn't count, because workers would wait for one too.
        timings.append(_Timing(min(seconds, core_seconds), core_seconds))
        yield from zip(bundle, outcomes, strict=True)
    if left:
        # One bundle at a time, so that each is kept as soon as it is done.
        workers = min(effective_n_jobs(n_jobs), len(left))
        parallel = Parallel(workers, batch_size=1, return_as="generator_unordered")
        tasks = (delayed(_numbered)(place, *_arguments(each)) for place, each in enumerate(left))
        for place, outcomes in parallel(tasks):
            yield from zip(left[place], outcomes, strict=True)


def _bundles(trials: Sequence[FoldFit]) -> list[Bundle]:
    """Group the trials that are trained side by side. Any other is a bundle of its own."""
    together = groupby(trials, lambda trial: trial.row if trial.stacks else trial.key)
    return [list(bundle) for _, bundle in together]


def _arguments(bundle: Bundle) -> tuple[list[BaseEstimator], list[Fold], Mapping[str, Scorer]]:
    return [t.model for t in bundle], [t.fold for t in bundle], bundle[0].scorers


def _run_paid(trials: Sequence[FoldFit]) -> Iterator[Done]:
    """Run paid trials one at a time in this process, where Ctrl-C can name the job in flight."""
    errors: dict[int, str | None] = {}
    for trial in trials:
        # A setting that has failed on one fold gets no mean, so its other folds would be wasted.
        error = errors.get(trial.row)
        outcome = Outcome(error=error) if error else attempt(*_arguments([trial]))[0]
        errors[trial.row] = outcome.error
        yield trial, outcome


def _workers_save_time(left: Sequence[Bundle], timings: Sequence[_Timing], n_jobs: int) -> bool:
    """Predict from the timings so far whether worker processes would finish the rest sooner.

    Trials on Aer take seconds each, so they need no timing.
    """
    workers, backend = min(n_jobs, len(left)), left[0][0].backend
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


def _numbered(place: int, *arguments: Any) -> tuple[int, list[Outcome]]:
    return place, attempt(*arguments)


def run_on_cluster(trials: Sequence[FoldFit], scheduler: str) -> Generator[Done, None, None]:
    """Run trials on a Dask cluster, and yield each with its outcome as it ends."""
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
        folds = dict.fromkeys(trial.fold for trial in trials)
        sent = {fold: client.submit(_same, fold, pure=False) for fold in folds}
        futures = {
            client.submit(
                attempt, [t.model for t in b], [sent[t.fold] for t in b], b[0].scorers, pure=False
            ): b
            for b in _bundles(trials)
        }
        for future in as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
            bundle = futures[future]
            try:
                outcomes = future.result()
            except KilledWorker as error:
                outcomes = [failure(error)] * len(bundle)
            yield from zip(bundle, outcomes, strict=True)


def _same(fold: Fold) -> Fold:
    return fold
