"""What training asks of a backend: compile a program once, then evaluate rows of angles.

A backend that can only take shots supplies a ``Sampler``, from which ``shift.py`` makes an
``Evaluator`` by the parameter-shift rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from qiskit.providers import BackendV2

from qiskit_qnn.arrays import Floats, Ints
from qiskit_qnn.backends.config import Entry
from qiskit_qnn.backends.identity import identify
from qiskit_qnn.backends.shots import Shots, Spread, Tally
from qiskit_qnn.circuits.angles import AngleMap
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.digests import stored_as
from qiskit_qnn.runs.identity import Description
from qiskit_qnn.runs.run import Run, open_run, runs_root

DEFAULT_SHOTS = 1024


@stored_as("backends.protocol.Usage", "jobs circuits shots qpu_seconds overhead_seconds")
@dataclass(frozen=True)
class Usage:
    """The jobs, circuits, shots and QPU time that some work has taken, or would take.

    An estimator's ``estimate`` returns one before a fit, and its ``usage_`` holds one after it.
    Two can be added with ``+``.

    Parameters
    ----------
    jobs : int, default=0
        The calls to the backend. On a device, each is a job in its queue.
    circuits : int, default=0
        The circuits that are run. On a device, a circuit that holds many copies of the model side
        by side counts once.
    shots : int, default=0
        The shots of all those circuits together. An exact simulator takes none.
    qpu_seconds : float, default=0.0
        The time on an IBM device, or on its rehearsal. It is 0 on other backends.
    overhead_seconds : float, default=0.0
        The part of ``qpu_seconds`` that is the jobs' fixed cost. It is ignored by ``==``.

    Attributes
    ----------
    execution_seconds : float
        The rest of ``qpu_seconds``, which grows with the shots.

    Examples
    --------
    >>> step = Usage(jobs=1, circuits=40, shots=4000, qpu_seconds=3.5, overhead_seconds=2.0)
    >>> both = step + step
    >>> both.jobs, both.shots, both.execution_seconds
    (2, 8000, 3.0)
    """

    jobs: int = 0
    circuits: int = 0
    shots: int = 0
    qpu_seconds: float = 0.0
    overhead_seconds: float = field(default=0.0, compare=False)

    @property
    def execution_seconds(self) -> float:
        """The part of ``qpu_seconds`` that grows with the shots."""
        return max(0.0, self.qpu_seconds - self.overhead_seconds)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.jobs + other.jobs,
            self.circuits + other.circuits,
            self.shots + other.shots,
            self.qpu_seconds + other.qpu_seconds,
            self.overhead_seconds + other.overhead_seconds,
        )


@stored_as(None, "rows gradient_rows shots output_shots")
class Request(NamedTuple):
    """The size of one call, which is all that its cost depends on.

    The first ``gradient_rows`` of the ``rows`` are differentiated, at ``shots`` per shifted
    circuit. Every row's values take ``output_shots`` separate shots, and 0 skips them.
    An exact backend ignores both counts. A call without gradient rows may ask to keep its shots,
    which changes neither its cost nor its values.
    """

    rows: int
    gradient_rows: int = 0
    shots: int = 0
    output_shots: int = 0
    keeps_shots: bool = False


class Evaluation(NamedTuple):
    """The result of one call: the values, and a way to get their derivatives.

    ``values`` is (rows, terms). ``pullback`` takes derivatives by the gradient rows' values,
    (gradient_rows, terms), to derivatives by their angles, (gradient_rows, slots), of which
    only the trainable columns mean anything and the rest are finite. It spends nothing, may be
    called again, and stays valid after later evaluations.

    For a program with bins, their probabilities take the place of the terms. Such a program may
    have very many values, so it also has ``jacobian``, which gives all their derivatives at once,
    as (gradient_rows, bins, slots).
    """

    values: Floats
    pullback: Callable[[Floats], Floats]
    usage: Usage
    job_ids: tuple[str, ...] = ()
    jacobian: Callable[[], Floats] | None = None
    #: The shots behind the values, if there are any and the request keeps them.
    shots: Shots | None = None


#: A function from (rows, features) and weights, both of the right size, to the terms' values and a
#: pullback straight to the weights. It gives None for a call that should take the usual path.
Shortcut = Callable[[Floats, Floats], tuple[Floats, Callable[[Floats], Floats]] | None]


class CompiledProgram:
    """The base of evaluators and samplers: budget checks, stored state and closing."""

    #: How many rows a caller with more should send at a time.
    chunk_rows: int = 1024
    #: The QPU seconds of a cap or a budget that work must leave over, for its last time limit.
    spare_seconds: float = 0.0

    def admit(self, usage: Usage) -> None:
        """Raise ``BudgetError`` if work with this estimate would pass a cap.

        A free backend admits everything, and a paid one doesn't count what is paid for already.
        """

    def check_cap(self, usage: Usage) -> None:
        """Like ``admit``, but it only reads the ledger: nothing is awaited or recorded."""

    def keep_within(self, seconds: float | None, shots: int | None) -> None:
        """Set the run's budget. A paid job that it can't cover raises ``OutOfBudgetError``."""

    def simulation_seconds(self, usage: Usage) -> float:
        """Estimate how long this machine takes to simulate that work. On a real device, 0."""
        return 0.0

    def remember(self) -> dict[str, Floats]:
        """Give the state that belongs in a checkpoint, such as the readout calibration."""
        return {}

    def recall(self, memory: dict[str, Floats]) -> None:
        """Restore the state that ``remember`` gave."""

    def provenance(self) -> dict[str, Any]:
        """On a device, describe it under ``device``, and the run's paid jobs under ``jobs``."""
        return {}

    def close(self) -> None:
        """Release a session or a batch. A later call may open another."""


class Evaluator(CompiledProgram, ABC):
    """A compiled program that gives values and their derivatives for rows of angles."""

    #: On an exact simulator, the work of one row's values. It is the same on every machine.
    cycles: int = 0

    @property
    def gradient_chunk_rows(self) -> int:
        """How many rows a caller should send at a time if they are differentiated."""
        return self.chunk_rows

    def shortcut(self, angle_map: AngleMap) -> Shortcut | None:
        """Give a faster path from features and weights for very small calls, if there is one."""
        return None

    @abstractmethod
    def estimate(self, requests: Sequence[Request]) -> Usage:
        """Work out what these calls would spend, in this order, from now on. Nothing runs."""

    @abstractmethod
    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        """Run C-contiguous (rows, slots) angles in one call.

        ``key`` names the call within the run. A paid backend that has seen the key
        fetches that job's result instead of sending another.
        """


class Backend(ABC):
    """A named place to run programs. Making one connects to nothing and compiles nothing."""

    name: str
    entry: Entry
    #: The fake or IBM backend that the user passed, if the entry was made from one.
    device_object: BackendV2 | None = None
    #: The entry's own shot count, if it sets one.
    shots: int | None = None
    #: Whether values carry shot noise.
    has_shot_noise: bool = True
    #: Whether running a circuit takes real time or money, so that chosen schedules are short.
    is_costly: bool = True
    #: Whether a call is a job on a device, real or rehearsed, with a fixed cost of its own.
    is_device: bool = False
    #: Whether work costs money or quota.
    is_paid: bool = False
    #: Whether it runs programs whose state is loaded, and not prepared by gates.
    loads_states: bool = False

    @abstractmethod
    def compile(self, program: Program, run: Run) -> Evaluator:
        """Prepare a program, or raise ``TooWideError``. Nothing is submitted."""

    def runs_root(self, checkpoint: Path | None) -> Path | None:
        """Give the folder in which this backend's runs are kept, or None if they aren't."""
        return runs_root(checkpoint, self.is_paid)

    def open_run(
        self,
        description: Description | Callable[[], Description],
        *,
        seed: int | None,
        checkpoint: Path | None,
        parent: Run | None = None,
        dry: bool = False,
    ) -> AbstractContextManager[Run]:
        """Resume or begin a run on this backend. ``runs.run.open_run`` has the details."""
        return open_run(
            description,
            seed=seed,
            checkpoint=checkpoint,
            is_paid=self.is_paid,
            parent=parent,
            dry=dry,
        )

    def identity(self) -> dict[str, object]:
        """Give the settings that change results, as plain data: no cap, account or threads."""
        return self._identity

    def set_apart(self, number: int) -> None:
        """Add a number to the identity, to tell this backend from another that looks the same."""
        self._identity = {**self._identity, "look_alike": number}

    @cached_property
    def _identity(self) -> dict[str, object]:
        # Kept, because an object that can't be identified gets a new token each time.
        return identify(self.entry, self.device_object)


class Group(NamedTuple):
    """Consecutive rows that take the same number of shots.

    In a ``paired`` group, rows 2k and 2k + 1 are the two shifts of one angle. They must see the
    same noise model, so a device runs them on the same qubits. A group that ``keeps_shots`` is the
    only one of its call.
    """

    rows: int
    shots: int
    paired: bool = False
    keeps_shots: bool = False


class Samples(NamedTuple):
    """The result of one call to a sampler.

    ``means`` is (rows, terms): each term's ±1 outcome, averaged over the row's shots. For a program
    with bins it is (rows, bins): the fraction of the row's shots in each bin.

    A call that keeps its shots has ``tallies``, one for each row. If its means are corrected, and
    so don't follow from those alone, it has their ``spread`` too.
    """

    means: Floats
    usage: Usage
    job_ids: tuple[str, ...] = ()
    tallies: Sequence[Tally] = ()
    spread: Spread | None = None


class Sampler(CompiledProgram, ABC):
    """A compiled program whose terms hold only I and Z, all read from the same shots."""

    def estimate(self, calls: Sequence[Sequence[Group]]) -> Usage:
        """Work out what these calls would spend, in this order, from now on."""
        groups = [group for call in calls for group in call]
        return Usage(
            jobs=len(calls),
            circuits=sum(group.rows for group in groups),
            shots=sum(group.rows * group.shots for group in groups),
        )

    @abstractmethod
    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        """Run (rows, slots) angles in one call, with noise independent from row to row.

        ``groups`` covers the rows in order, and none is empty. ``key`` names the call.
        """

    def sample_from(
        self,
        states: Floats,
        owners: Ints,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
    ) -> Samples:
        """Do as ``sample`` does, where row k starts in the loaded state ``states[owners[k]]``.

        The states come apart from the angles, because hundreds of shifted circuits share each.
        """
        raise NotImplementedError(f"{type(self).__name__} can't load a state.")
