"""What a paid device asks of the service behind it: to price, send, find and cancel one job."""

import base64
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from qiskit.transpiler import Target

from qiskit_qnn.arrays import Bools
from qiskit_qnn.backends.hardware.device import DeviceSpec, Job
from qiskit_qnn.backends.hardware.packing import JOB_SECONDS
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.journal import DAMAGE_ADVICE, JobRecord, Journal
from qiskit_qnn.runs.ledger import Budget

#: The file in a run's folder that holds its service's ``snapshot``.
SNAPSHOT = "device.json"


@dataclass(frozen=True)
class Prices:
    """A correction to IBM's formula. The defaults leave it as it is."""

    #: Seconds that each job costs beyond the formula's overhead.
    extra_overhead: float = 0.0
    #: What a second of execution by the formula is billed as.
    rate: float = 1.0
    #: Seconds on a session's clock for each job, beyond the job's own.
    gap: float = 0.0
    #: Seconds for loading each parameter set, which the formula leaves out.
    per_set: float = 0.0
    #: The most parameter sets in any job that these prices were learnt from.
    most_sets: int = field(default=0, compare=False)

    def applied_to(self, formula: Usage) -> Usage:
        """Convert a usage by IBM's formula into the usage that is expected at these prices."""
        overhead = formula.jobs * (self.extra_overhead + self.gap)
        return replace(
            formula,
            qpu_seconds=formula.qpu_seconds
            + overhead
            + formula.circuits * self.per_set
            + formula.execution_seconds * (self.rate - 1),
            overhead_seconds=formula.overhead_seconds + overhead,
        )

    def removed_from(self, expected: Usage) -> Usage:
        """Convert an expected usage back into the formula's. It is ``applied_to``'s inverse."""
        unloaded = Prices(per_set=-self.per_set).applied_to(expected)
        return Prices(-self.extra_overhead, 1 / self.rate, -self.gap).applied_to(unloaded)

    def job_seconds(self, formula_seconds: float, sets: int = 0, jobs: int = 1) -> float:
        """Give the expected QPU time of jobs that take this long by the formula, with no gap."""
        usage = Usage(jobs, sets, qpu_seconds=formula_seconds, overhead_seconds=jobs * JOB_SECONDS)
        return replace(self, gap=0.0).applied_to(usage).qpu_seconds


@dataclass
class Plan:
    """The work that was admitted and hasn't run yet."""

    #: The prices that estimates are made with. They change only between calls.
    prices: Prices
    #: The work, priced by IBM's formula, so that it can be priced again as bills come in.
    formula: Usage = field(default_factory=Usage)
    #: The jobs that have given a result since the work was admitted.
    jobs_run: int = 0
    #: Whether the user has been told of the work.
    is_announced: bool = False

    @property
    def usage(self) -> Usage:
        """What the work is expected to take."""
        return self.prices.applied_to(self.formula)

    def strike(self, usage: Usage) -> None:
        """Take work that is done off the plan. ``usage`` is at the plan's prices."""
        left, done = astuple(self.formula), astuple(self.prices.removed_from(usage))
        self.formula = Usage(*(max(a - b, 0) for a, b in zip(left, done, strict=True)))


class JobFailedError(JobError):
    """A job ended with no result, and is worth ``tries`` attempts in all.

    ``pause`` is the seconds to wait before the second attempt. It doubles for each later one.
    """

    def __init__(self, message: str, tries: int, pause: float = 0.0) -> None:
        super().__init__(message)
        self.tries, self.pause = tries, pause


class SentJob(Protocol):
    """A job that the service has taken."""

    @property
    def record(self) -> JobRecord: ...

    def outcomes(self, job: Job, /, show_status: Callable[[str], object]) -> Bools:
        """Wait for the job's (rows, shots, clbits) outcomes, and journal how it ended.

        Raises ``JobFailedError`` if it gave none and may be sent again.
        """


class Service(ABC):
    """A place that runs jobs on one device for money. ``PaidDevice`` decides which jobs it gets.

    A service keeps each job's record and charge true, whenever the process may die.
    """

    #: The device as the run first saw it.
    device: DeviceSpec
    budget: Budget
    #: Who pays, as the journal records it. A service with no instances leaves them as they are.
    account: str | None = None
    instance: str = ""
    #: The service's own description of ``device``, which is stored before a run's first job.
    snapshot: Document | None = None
    #: Whether a job can be found again after the process that sent it has died.
    can_reattach = True
    #: Whether ``send`` needs a seed.
    takes_seeds = False
    #: How much of a limit the work must leave over, in the budget's unit.
    margin = 0.0

    @abstractmethod
    def send(
        self, job: Job, journal: Journal, record: JobRecord, plan: Plan, seed: int | None
    ) -> SentJob:
        """Journal the job as ``record``, reserve its cost in ``budget``, and only then send it."""

    @abstractmethod
    def find(self, journal: Journal, record: JobRecord) -> SentJob | None:
        """Look for a job that was journalled earlier."""

    @abstractmethod
    def cancel(self, journal: Journal, record: JobRecord) -> None:
        """Give up a job, stop it if that is possible, and mark its record as void."""

    @abstractmethod
    def latest_target(self) -> Target | None:
        """Fetch the device's current calibration, or give None if it can't be had."""

    def prices(self) -> Prices:
        """Give the prices that the bills in the ledger show."""
        return Prices()

    def read_bills(self) -> None:  # noqa: B027
        """Enter the bills that have come in."""

    def wait_for_bill(self, record: JobRecord, reason: str) -> None:  # noqa: B027
        """Wait a bounded time for an ended job's final bill. ``reason`` explains a long wait."""

    def check_cap(self, cost: float, work: Usage) -> None:
        """Raise ``BudgetError`` unless the ledger has room for ``cost``, the price of ``work``."""
        self.budget.admit(cost, self.margin)

    def admit(self, cost: float, plan: Plan) -> None:
        """Like ``check_cap`` for the plan's work, but it may ask the service for its own quota."""
        self.check_cap(cost, plan.usage)

    def billed_seconds(self, record: JobRecord, plan: Plan) -> float:
        """Give the QPU seconds that a job which has just ended adds to the run's usage."""
        return 0.0

    def tidy_up(self, journal: Journal) -> None:  # noqa: B027
        """Stop what an earlier process left running, such as a session."""

    def close(self, is_idle: bool) -> None:  # noqa: B027
        """Release a session or a batch. ``is_idle`` says that no job is in flight."""


class Outcomes(Document):
    """One job's outcomes. ``bits`` is (rows, shots, clbits), eight to a byte, in base 64."""

    FORMAT = "qiskit-qnn outcomes"

    bits: str


@dataclass(frozen=True)
class StoredJob:
    """A job whose outcomes are kept in its run's folder, because its service can't repeat them."""

    journal: Journal
    record: JobRecord

    @property
    def path(self) -> Path:
        return outcomes_path(self.journal.folder, self.record.tag)

    def save(self, bits: Bools) -> None:
        Outcomes(bits=base64.b64encode(np.packbits(bits).tobytes()).decode()).write(self.path)

    def outcomes(self, job: Job, /, show_status: Callable[[str], object]) -> Bools:
        stored = Outcomes.read_required(self.path, DAMAGE_ADVICE)
        packed = np.frombuffer(base64.b64decode(stored.bits), np.uint8)
        self.journal.write(self.record.replace(state="done"))
        return np.unpackbits(packed, count=math.prod(job.shape)).reshape(job.shape).astype(bool)


def outcomes_path(folder: Path, tag: str) -> Path:
    """Give the file for the outcomes of the job with this tag."""
    return folder / "outcomes" / f"{tag}.json"
