"""Running the trials that aren't stored yet, storing each, and showing how far the grid is."""

from collections.abc import Sequence
from contextlib import closing

from tqdm import tqdm

from qiskit_qnn.errors import JobError
from qiskit_qnn.experiments.planning import admit
from qiskit_qnn.experiments.running import run_locally, run_on_cluster
from qiskit_qnn.experiments.trials import GridTrial, Outcome, Results
from qiskit_qnn.notices import notify


def run_trials(
    trials: Sequence[GridTrial],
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
