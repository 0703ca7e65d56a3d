"""What the hardware path asks of a device: its calibration, and a way to run packed jobs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from qiskit import QuantumCircuit
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Bools, Floats
from qiskit_qnn.backends.protocol import Usage


@dataclass(frozen=True)
class Job:
    """One circuit in the device's own gates, run at one shot count for many rows of values.

    ``circuit`` has one classical register, and ``values`` is (rows, parameters) in the order of
    ``circuit.parameters``. ``usage`` is the estimate for this job alone.
    """

    circuit: QuantumCircuit
    values: Floats
    shots: int
    usage: Usage


@dataclass(frozen=True)
class JobResult:
    """``bits`` is (rows, shots, clbits), clbit 0 first. ``usage`` is as billed, where known."""

    bits: Bools
    usage: Usage
    job_id: str | None = None


class Device(ABC):
    """A real or rehearsed device, chosen and ready. It knows nothing of tiles or shifts."""

    name: str
    #: Gates, couplers and calibration. It must be the same whenever a run, or a call that was
    #: cut short, is taken up again, because the tiles and the jobs are derived from it.
    target: Target
    #: Seconds between executions.
    rep_delay: float
    #: The most rows × shots, and the most shots, that one job may hold.
    max_executions: int = 10_000_000
    max_shots: int = 100_000
    #: The most copies of a circuit to run side by side. Set it to 1 for a simulator that has a
    #: coupling map but holds the whole job in one state, because there width is not free.
    max_copies: int | None = None

    @abstractmethod
    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        """Run the jobs of one call: one, unless the call is past the device's limits."""

    def simulation_seconds(self, circuit: QuantumCircuit, usage: Usage) -> float:
        """Roughly how long this machine takes to simulate that work. On a real device, 0."""
        return 0.0

    def admit(self, usage: Usage) -> None:  # noqa: B027
        """Raise ``BudgetError`` if work with this estimate would pass a cap."""

    def close(self) -> None:  # noqa: B027
        """Release a session or a batch."""
