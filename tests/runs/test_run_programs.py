"""Real processes, which end in every way that a program can."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import pytest

from qiskit_qnn.errors import RunBusyError
from qiskit_qnn.files import runs_folder, state_folder
from qiskit_qnn.runs.folders import list_runs
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import open_run

pytestmark = pytest.mark.slow

_WORK = """
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import open_run

def fit(during=int):
    with open_run(Description("fit", "", {}), seed=None, checkpoint=None, is_paid=True) as run:
        run.checkpoint.write_text("weights")
        with open("seeds.txt", "a") as file:
            print(run.seed, file=file)
        during()
"""
_IMPORTS = "import multiprocessing, os, signal, sys\nfrom work import fit\n"


@contextmanager
def started(code, *options, imports=_IMPORTS):
    Path("work.py").write_text(_WORK)
    Path("seeds.txt").write_text("")
    paths = [os.environ["PYTHONPATH"], str(Path(__file__).parents[2]), str(Path.cwd())]
    with subprocess.Popen(
        [sys.executable, *options, "-c", imports + dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def seeds_of(code, *options, typed="", imports=_IMPORTS):
    """The seed of each fit that a program opens."""
    with started(code, *options, imports=imports) as process:
        process.communicate(typed, timeout=120)
    return Path("seeds.txt").read_text().split()


_UNDER_CLICK = "import click; click.command('c')(lambda: {})()"
_FAILURES = [
    "os.kill(os.getpid(), 9)",
    "raise KeyboardInterrupt",
    "1 / 0",
    "fit(sys.exit)",
    "sys.exit(1)",
    "raise SystemExit('Could not save.')",
    "import profile; profile.run('sys.exit(1)')",  # It catches the exit.
    "signal.signal(15, lambda *_: sys.exit(0)); signal.raise_signal(15)",
    "import functools; signal.signal(15, functools.partial(lambda *_: sys.exit(0), 1)); "
    "signal.raise_signal(15)",
    "read, write = os.pipe(); os.close(read); sys.stdout = open(write, 'w'); print('0.98')",
    _UNDER_CLICK.format("signal.default_int_handler(2, None)"),
]


@pytest.mark.parametrize("ending", ["sys.exit()", _UNDER_CLICK.format(None)])
def test_a_program_that_exits_with_0_starts_anew_and_keeps_its_results(ending):
    assert seeds_of(f"fit(); {ending}") != seeds_of("fit()")
    assert len(list_runs(state_folder() / "ended")) == 2


@pytest.mark.parametrize("ending", _FAILURES)
def test_a_program_that_dies_is_replayed_and_one_that_ends_well_is_not(ending):
    first = seeds_of(f"fit(); fit(); {ending}")
    assert len(set(first)) == len(first) >= 2
    assert seeds_of("fit(); fit(); fit()")[: len(first)] == first
    assert not list(runs_folder().iterdir())


_TWO_FITS_IN_WORKERS = {
    "joblib": "import joblib; joblib.Parallel(2)(joblib.delayed(fit)() for _ in range(2))",
    "pool": "p = multiprocessing.Pool(2); p.starmap(fit, [(), ()]); p.terminate()",
    "processes": "[(p := multiprocessing.Process(target=fit), p.start(), p.join()) for _ in 'ab']",
}


@pytest.mark.parametrize("kind", _TWO_FITS_IN_WORKERS)
def test_the_work_of_workers_belongs_to_their_program(kind):
    twice = "\n".join([_TWO_FITS_IN_WORKERS[kind]] * 2)
    first = seeds_of(f"{twice}\n1 / 0")
    assert len(set(first)) == 4
    assert sorted(seeds_of(twice)) == sorted(first)
    assert not list(runs_folder().iterdir())


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_a_worker_that_dies_is_replayed_by_the_next(ending):
    first, again = seeds_of(f"""
        for target in (lambda: (fit(), {ending}), fit):
            worker = multiprocessing.get_context("fork").Process(target=target)
            worker.start()
            worker.join()
    """)
    assert first == again
    assert not list(runs_folder().iterdir())


def test_clones_of_one_program_run_side_by_side():
    seeds = seeds_of("""
        context = multiprocessing.get_context("fork")
        both = context.Barrier(2, timeout=60)
        worker = context.Process(target=fit, args=[both.wait])
        worker.start()
        fit(both.wait)
        worker.join()
    """)
    assert len(set(seeds)) == 2
    assert not list(runs_folder().iterdir())


def test_another_programs_fit_is_busy_until_it_has_finished():
    def opened():
        return open_run(Description("fit", "", {}), seed=None, checkpoint=None, is_paid=True)

    with started("pause = lambda: input('\\n'); fit(pause); pause()") as process:
        process.stdout.readline()
        with pytest.raises(RunBusyError), opened():
            pass
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        with opened() as run:
            assert str(run.seed) not in Path("seeds.txt").read_text().split()


def test_an_error_at_the_prompt_releases_the_work_before_it():
    first, again, anew = seeds_of("", "-i", typed="fit(); 1 / 0\nfit()\nfit()\n")
    assert first == again != anew
    assert not list(runs_folder().iterdir())


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_notebook_replays_only_the_cell_that_failed(is_killed):
    program = f"""
        import os
        from IPython import InteractiveShell
        cell = InteractiveShell.instance().run_cell
        cell("from work import fit; fit()")
        cell("fit(); raise KeyboardInterrupt")
        cell("fit(); 1 / 0")
        cell("fit()")
        cell("fit()")
        if {is_killed}:
            os.kill(os.getpid(), 9)
    """
    good, cut, *later = seeds_of(program, imports="")
    assert later[:2] == [cut, cut]
    assert len({good, cut, later[2]}) == 3
    assert len(list_runs(runs_folder())) == 3 * is_killed


_SHELL = "from IPython import InteractiveShell; cell = InteractiveShell.instance().run_cell\n"


def test_a_script_that_fails_under_the_run_magic_is_replayed():
    for name, ending in {"raises": "1 / 0", "exits": "sys.exit(1)", "works": ""}.items():
        Path(f"{name}.py").write_text(f"{_IMPORTS}fit()\n{ending}")
    program = "for name in ['raises', 'exits', 'works', 'works']: cell(f'%run {name}.py')"
    *replayed, anew = seeds_of(program, imports=_SHELL)
    assert replayed == [replayed[0]] * 3
    assert anew != replayed[0]


def test_a_notebook_that_ends_at_a_failed_cell_is_replayed():
    first = seeds_of("cell('from work import fit; fit()'); cell('1 / 0')", imports=_SHELL)
    assert seeds_of("fit()") == first
