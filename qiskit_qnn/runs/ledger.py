"""All that an entry has spent, in one store that every process of this user shares."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import quote

from pydantic import NonNegativeFloat, NonNegativeInt

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import state_folder
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.record_store import RecordStore
from qiskit_qnn.runs.record_table import RecordTable, TableSchema, field

Unit = Literal["QPU seconds", "shots"]
SECONDS: Unit = "QPU seconds"
#: A charge is open while it can still grow, and pending from then until the bill arrives.
Stage = Literal["open", "pending", "billed"]
_STAGES = ("open", "pending", "billed")


class Charge(Record):
    """One job or one session. ``amount`` is an estimate until the stage is ``billed``.

    A field with a default can be added freely: stored charges that lack it read as the default.
    """

    amount: NonNegativeFloat
    device: str
    stage: Stage = "open"
    #: The most that the service may bill for it.
    limit: NonNegativeFloat = 0.0
    #: The cost by the formula, before any correction.
    estimate: NonNegativeFloat = 0.0
    #: The real cost over ``estimate``, where that is a guide to later jobs.
    overrun: NonNegativeFloat | None = None
    is_session: bool = False
    instance: str | None = None
    remote_id: str | None = None
    #: The bill in the service's own units, where it gives one.
    resource_units: NonNegativeFloat | None = None
    #: Whether the bill couldn't be read, so that ``amount`` is the limit.
    is_at_limit: bool = False
    #: For a job that was sent but not found at the service: since when, in Unix time, the room
    #: that is still held for it, and whether its run has given it up.
    unseen_since: float | None = None
    unseen_hold: NonNegativeFloat = 0.0
    is_abandoned: bool = False
    #: For a session: the jobs that ``estimate`` covers, and the part of ``limit`` that is kept
    #: back from its clock for a last job that runs past its end.
    jobs: NonNegativeInt = 0
    kept_back: NonNegativeFloat = 0.0

    @property
    def held(self) -> float:
        """What other work must leave free for it: its limit, until its bill is final."""
        if self.stage == "billed":
            return self.amount
        return max(self.amount, self.limit) if self.unseen_since is None else self.unseen_hold


class _LedgerHeader(Document):
    FORMAT = "qiskit-qnn ledger"
    VERSION = 2


_IS_UNBILLED = f"{field('stage')} != 'billed'"
_HAS_OVERRUN = f"{field('overrun')} IS NOT NULL"
_SCHEMA = TableSchema(
    Charge,
    indexes=(
        f"(position) WHERE {_IS_UNBILLED}",
        f"({field('device')}, {field('is_session')}) WHERE {_HAS_OVERRUN}",
    ),
    amount_of=lambda charge: charge.amount,
)


class Ledger:
    """An entry's charges, kept by tag so that entering one again never counts it twice.

    Only ``charges`` takes longer as the ledger grows, so work done for each job uses the others.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = state_folder() / "ledgers" / f"{quote(name, safe='')}.json"
        self.reset_command = f"qiskit-qnn backends --reset {shlex.quote(name)}"
        advice = (
            "What has been spent is unknown, so nothing more will be. Restore the file, or "
            f"start again from nothing spent with `{self.reset_command}`."
        )
        self._store = RecordStore(self.path, _LedgerHeader, _SCHEMA, advice)

    def exists(self) -> bool:
        """Whether any of the ledger's files is there, whole or not."""
        return self.path.exists() or self._store.database.exists()

    def charges(self) -> dict[str, Charge]:
        """Every charge by its tag, oldest first."""
        with self._store.reading() as charges:
            return charges.everything()

    def charge(self, tag: str) -> Charge | None:
        """The charge with this tag, if there is one."""
        with self._store.reading() as charges:
            return charges.get(tag)

    def starting_with(self, prefix: str) -> dict[str, Charge]:
        """The charges whose tags begin with ``prefix``, such as a job's and its duplicates'."""
        with self._store.reading() as charges:
            return charges.select("tag BETWEEN ? AND ?", prefix, prefix + chr(sys.maxunicode))

    def unbilled(self) -> dict[str, Charge]:
        """The open and the pending charges by their tags, oldest first."""
        with self._store.reading() as charges:
            return unbilled_of(charges)

    def latest_overruns(self, device: str, count: int, of_sessions: bool = False) -> list[Charge]:
        """The last ``count`` of a device's jobs or sessions with an ``overrun``, oldest first."""
        condition = f"{field('device')} = ? AND {field('is_session')} = ? AND {_HAS_OVERRUN}"
        with self._store.reading() as charges:
            latest = charges.select(
                condition, device, of_sessions, order="position DESC", limit=count
            )
        return list(latest.values())[::-1]

    def totals(self) -> tuple[float, dict[str, Charge]]:
        """What ``spent`` and ``unbilled`` give, at one instant."""
        with self._store.reading() as charges:
            return charges.total, unbilled_of(charges)

    def spent(self) -> float:
        """What has been billed, plus the estimates of all that hasn't been yet."""
        with self._store.reading() as charges:
            return charges.total

    def reset(self) -> None:
        """Start again from nothing spent, even if the files are damaged."""
        self._store.reset()

    @contextmanager
    def editing(self, unit: Unit) -> Iterator[RecordTable[Charge]]:
        """The charges, to check and change as one act."""
        with self._store.editing() as charges:
            if charges.unit not in (None, unit):
                raise StorageError(
                    f"{self.path} counts {charges.unit}, not {unit}: an entry and a device share "
                    f"the name {self.name!r}. Rename the entry."
                )
            is_new, charges.unit = charges.unit is None, unit
            yield charges
        if is_new:
            notify(
                f"Started a new spending ledger for {self.name!r} at {self.path}. "
                f"It counts {unit} from now on, and knows of none spent before."
            )

    def enter(self, tag: str, charge: Charge, unit: Unit) -> Charge:
        """Record news of a charge, unless another process has later news. Returns what stands."""
        with self.editing(unit) as charges:
            if _STAGES.index(charge.stage) >= _STAGES.index(charges.get(tag, charge).stage):
                charges[tag] = charge
            return charges[tag]

    def release(self, tag: str, unit: Unit) -> None:
        """Give back a reservation for something that the service never took."""
        if self.charge(tag) is not None:
            with self.editing(unit) as charges:
                charges.pop(tag, None)


def unbilled_of(charges: RecordTable[Charge]) -> dict[str, Charge]:
    """The open and the pending ones among these charges."""
    return charges.select(_IS_UNBILLED)
