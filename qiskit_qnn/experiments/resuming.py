"""The run of a whole grid, which keeps a drawn seed so that the grid can be resumed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qiskit_qnn.digests import without_later_defaults
from qiskit_qnn.experiments import migrations
from qiskit_qnn.experiments.folds import GridData
from qiskit_qnn.experiments.settings import Setting
from qiskit_qnn.runs.identity import Description, settings_of
from qiskit_qnn.runs.run import Run, given_or_drawn, open_run, runs_root
from qiskit_qnn.training.keywords import Keywords


@contextmanager
def open_grid_run(
    rows: GridData,
    settings: Sequence[Setting],
    seed: int | None,
    folder: Path | None,
    is_paid: bool,
) -> Iterator[Run]:
    """Open the grid's run. A seed that is drawn for it is stored, if it can be resumed."""
    root = runs_root(folder, is_paid) if seed is None else None
    if root is None:
        yield Run(given_or_drawn(seed))
        return
    # Under a checkpoint, a grid that grows keeps its seed, and so the fits that it has done.
    description = _describe(rows, [] if folder else settings)
    migrations.adopt_seed(rows, settings, description, root, folder)
    with ExitStack() as held:
        run = held.enter_context(
            open_run(description, seed=None, checkpoint=folder, is_paid=is_paid)
        )
        if folder:  # Other grids on these rows share that seed, and may run at the same time.
            held.close()
        yield run


def _describe(rows: GridData, settings: Sequence[Setting]) -> Description:
    """Describe a grid, to identify its run. A varied keyword counts by its list of values."""
    aside = dict.fromkeys(["verbose", "random_state"])
    given = [s.keywords | aside | {"backend": s.backend.identity()} for s in settings]
    each = [settings_of(**without_later_defaults(Keywords, keywords)) for keywords in given]
    values = {name: [own.get(name) for own in each] for name in set[str]().union(*each)}
    merged = {name: v[0] if v.count(v[0]) == len(v) else v for name, v in values.items()}
    return Description("grid", rows.digest(), merged)
