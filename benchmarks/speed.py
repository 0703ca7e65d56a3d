"""Speed and memory beside the peers, as Markdown. docs/performance.md gives the method.

python -m benchmarks.speed [SECTION]... [--case NAME]... [--peer NAME]... [--limit SECONDS]
"""

import platform
from importlib.metadata import version

import click
import joblib

from benchmarks import scaling
from benchmarks.cases import CASES
from benchmarks.contenders import ESTIMATOR, ESTIMATOR_SHOTS, JAX, LIGHTNING, OURS
from benchmarks.peers import compare
from benchmarks.runs import Run

SECTIONS = "peers", "compile", "threads", "linearity", "memory", "limits"
PEERS = {"jax": [JAX], "lightning": [LIGHTNING], "qiskit": [ESTIMATOR, ESTIMATOR_SHOTS], "none": []}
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
def main(
    sections: tuple[str, ...], cases: tuple[str, ...], peers: tuple[str, ...], limit: float
) -> None:
    """Run the SECTIONS: by default all, or only `peers` where cases or peers are named."""
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    machine = f"{platform.system()} on {platform.machine()}, {joblib.cpu_count()} cores"
    print(f"{machine}; Python {platform.python_version()}, {libraries}.")
    with Run(OURS) as run:  # Fill the kernel's cache. The `compile` section times an empty one.
        run.start(CASES["4x32"])

    def against_peers() -> None:
        chosen = [name for peer in peers or PEERS for name in PEERS[peer]]
        compare([CASES[name] for name in cases or CASES], chosen, limit)

    def against_limits() -> None:
        # Imported late: on Linux a child's peak memory starts from its parent's size.
        from benchmarks.limits import limits

        limits()

    actions = {
        "peers": against_peers,
        "compile": scaling.compile_time,
        "threads": scaling.threads,
        "linearity": scaling.linearity,
        "memory": scaling.memory,
        "limits": against_limits,
    }
    for section in sections or (["peers"] if cases or peers else SECTIONS):
        actions[section]()


if __name__ == "__main__":
    main()
