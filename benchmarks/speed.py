"""Speed and memory beside the peers, as Markdown. speed.md gives the method.

python -m benchmarks.speed [SECTION]... [--case NAME]... [--peer NAME]... [OPTION]...
"""

import platform
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions, version

import click
import joblib

from benchmarks import fits, grid, scaling
from benchmarks.cases import CASES
from benchmarks.contenders import MINDQUANTUM_FOLDER, OURS, PEERS
from benchmarks.peers import compare
from benchmarks.runs import Run

SECTIONS = (
    *("fits", "grid", "noise", "width", "peers"),
    *("compile", "threads", "linearity", "memory", "limits"),
)
_LIBRARIES = (
    "numba",
    "jax",
    "pennylane",
    "pennylane-lightning",
    "qiskit-aer",
    "qiskit-machine-learning",
)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), help="Only these.")
@click.option("--peer", "peers", multiple=True, type=click.Choice(list(PEERS)), help="Only these.")
@click.option(
    "--limit",
    default=20.0,
    show_default=True,
    help="Seconds for a peer's first call. Up to 16 qubits, JAX gets six times as many.",
)
@click.option("--slow-peers", is_flag=True, help="Also start those known to pass 20 seconds.")
def main(
    sections: tuple[str, ...],
    cases: tuple[str, ...],
    peers: tuple[str, ...],
    limit: float,
    slow_peers: bool,
) -> None:
    """Run the SECTIONS: by default all, or only `peers` where cases or peers are named."""
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    for found in distributions(name="mindquantum", path=[str(MINDQUANTUM_FOLDER)]):
        libraries += f", mindquantum {found.version}"
    machine = f"{platform.system()} on {platform.machine()}, {joblib.cpu_count()} cores"
    print(f"{machine}; Python {platform.python_version()}, {libraries}.")
    with Run(OURS) as run:  # Fill the kernel's cache. The `compile` section times an empty one.
        run.start(CASES["4x32"])

    def against_peers() -> None:
        chosen = [name for peer in peers or PEERS for name in PEERS[peer]]
        timed = [CASES[name] for name in cases or CASES]
        compare([replace(c, too_slow=()) for c in timed] if slow_peers else timed, chosen, limit)

    actions = {
        "fits": fits.main,
        "grid": grid.main,
        "noise": partial(_run_apart, "noise"),
        "width": partial(_run_apart, "width"),
        "peers": against_peers,
        "compile": scaling.compile_time,
        "threads": scaling.threads,
        "linearity": scaling.linearity,
        "memory": scaling.memory,
        "limits": partial(_run_apart, "limits"),
    }
    for section in sections or (["peers"] if cases or peers else SECTIONS):
        actions[section]()


def _run_apart(module: str) -> None:
    """This process must stay small: on Linux a child's peak memory starts from its parent's."""
    sys.stdout.flush()
    program = f"from benchmarks.{module} import main; main()"
    subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    main()
