"""What the hardware path asks of a device: its calibration, and a way to run packed jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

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
    #: More circuits to run for the same values, which are ``circuit`` with its noise amplified.
    folded: tuple[QuantumCircuit, ...] = ()
    #: Whether no job of this program has been read before.
    is_first: bool = False
    #: How many of the program's calls came before this job's. A rehearsal's noise may follow it.
    number: int = 0
    #: A circuit that only prepares and reads the qubits, and how many of the last rows run it in
    #: place of the others. Its one parameter takes the first value of a row.
    bare: QuantumCircuit | None = None
    bare_rows: int = 0

    @property
    def circuits(self) -> tuple[QuantumCircuit, ...]:
        return (self.circuit, *self.folded)

    @property
    def pubs(self) -> list[tuple[QuantumCircuit, Floats]]:
        """Each circuit that is run with its rows of values, in the order of the outcomes."""
        own, last = np.split(self.values, [len(self.values) - self.bare_rows])
        pubs = [pub for each in self.circuits for pub in ((each, own), (self.bare, last[:, :1]))]
        return [(circuit, values) for circuit, values in pubs if len(values)]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (rows, shots, clbits) of its outcomes, with one circuit's rows after another's."""
        return len(self.circuits) * len(self.values), self.shots, self.circuit.num_clbits


class JobBits(Protocol):
    """A job's outcomes: an array, or an object that simulates the rows that are asked for.

    So each row is to be read only once.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Bools: ...


@dataclass(frozen=True)
class JobResult:
    """A job's outcomes and cost.

    ``bits`` is (rows, shots, clbits), clbit 0 first. ``usage`` is as billed, where known.
    """

    bits: JobBits
    usage: Usage
    job_id: str | None = None


@dataclass(frozen=True)
class Bill:
    """What one job was expected to cost and did cost, in ``unit``."""

    id: str | None
    device: str
    has_result: bool
    parameter_sets: int
    estimate: float
    #: None until the bill is final, and in a session, which is billed as a whole.
    billed: float | None
    unit: str


class DeviceSpec:
    """What the packing needs to know of a device: its calibration, limits and prices."""

    name: str
    #: Gates, couplers and calibration, from which the tiles of the next new job are derived.
    target: Target
    #: When that calibration was made, in ISO 8601, if the device says.
    calibrated_at: str | None = None
    #: Seconds between executions.
    rep_delay: float
    #: The most rows × shots, and the most shots, that one job may hold.
    max_executions: int = 10_000_000
    max_shots: int = 100_000
    #: The fewest shots, and the most circuits, that one job may hold.
    min_shots: int = 1
    max_circuits: int | None = None
    #: The most copies of a circuit to run side by side. Set it to 1 for a simulator that has a
    #: coupling map but holds the whole job in one state, because there width is not free.
    max_copies: int | None = None

    def as_sent(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """Give the circuit as the device will run it, after any rewriting by its client."""
        return circuit

    def price(self, usage: Usage, circuit: QuantumCircuit, is_first: bool) -> Usage:
        """Convert a job's usage by IBM's formula into its usage on this device."""
        return usage


class Device(DeviceSpec, ABC):
    """A real or rehearsed device, chosen and ready. It knows nothing of tiles or shifts."""

    @abstractmethod
    def run(
        self, jobs: Sequence[Job], rng: np.random.Generator, key: str | None
    ) -> list[JobResult]:
        """Run the jobs of one call, each with all its circuits.

        A call has one job, unless it is past the device's limits.
        """

    def target_for(self, key: str | None, moves_to: Callable[[Target], bool]) -> Target:
        """Give the calibration to build a call's jobs from.

        A call that was sent before gets the one that it had then. For a new call, a device that
        changes shows its latest to ``moves_to``, and makes that its ``target`` if told to.
        """
        return self.target

    def simulation_seconds(self, circuit: QuantumCircuit, usage: Usage) -> float:
        """Estimate how long this machine takes to simulate that work. On a real device, 0."""
        return 0.0

    def remember(self) -> dict[str, Floats]:
        """Give what a checkpoint must hold for the work to go on as it began."""
        return {}

    def recall(self, memory: dict[str, Floats]) -> None:
        """Go on from a checkpoint, whose memory holds what ``remember`` gave."""

    def bills(self) -> list[Bill]:
        """List the jobs that the run has paid for, oldest first."""
        return []

    def admit(self, usage: Usage) -> None:
        """Raise ``BudgetError`` if work with this estimate would pass a cap."""

    def close(self) -> None:
        """Release a session or a batch."""
