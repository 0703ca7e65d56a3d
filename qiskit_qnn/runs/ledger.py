"""The spending ledger, which this user's processes share, and the limits on what it counts."""

import json
import math
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args
from urllib.parse import quote

from pydantic import NonNegativeFloat, NonNegativeInt

from qiskit_qnn.errors import BudgetError, ConfigError, StorageError
from qiskit_qnn.files import state_folder
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.records import RecordStore, RecordTable, TableSchema, field

Unit = Literal["QPU seconds", "shots"]
SECONDS: Unit = "QPU seconds"
#: A charge is open while it can still grow, and pending from then until the bill arrives.
Stage = Literal["open", "pending", "billed"]
_STAGES = get_args(Stage)


class Charge(Record):
    """The cost of one job or one session. ``amount`` is an estimate until the stage is ``billed``.

    A field with a default can be added freely: stored charges that lack it read as the default.
    """

    amount: NonNegativeFloat
    device: str
    stage: Stage = "open"
    #: The most that the service may bill for it.
    limit: NonNegativeFloat = 0.0
    #: The cost by the formula, before any correction.
    estimate: NonNegativeFloat = 0.0
    #: The parameter sets that it ran, each of which may add to the cost.
    sets: NonNegativeInt = 0
    #: The real cost over ``estimate``, where that is a guide to later jobs.
    overrun: NonNegativeFloat | None = None
    is_session: bool = False
    instance: str | None = None
    remote_id: str | None = None
    #: The bill in the service's own units, where it gives one.
    resource_units: NonNegativeFloat | None = None
    #: Whether the bill couldn't be read, so that ``amount`` is the limit.
    is_at_limit: bool = False
    #: For a job that was sent but not found at the service: when it went missing (Unix time), how
    #: much of the cap is still reserved for it, and whether its run has given it up.
    unseen_since: float | None = None
    unseen_hold: NonNegativeFloat = 0.0
    is_abandoned: bool = False
    #: For a session: the jobs that ``estimate`` covers, and the part of ``limit`` that is kept
    #: back from its clock for a last job that runs past its end.
    jobs: NonNegativeInt = 0
    kept_back: NonNegativeFloat = 0.0

    @property
    def bill(self) -> float | None:
        """What the service has billed, or None if that isn't final or couldn't be read."""
        return self.amount if self.stage == "billed" and not self.is_at_limit else None

    @property
    def held(self) -> float:
        """How much of the cap the charge takes up: its limit, until its bill is final."""
        if self.stage == "billed":
            return self.amount
        return max(self.amount, self.limit) if self.unseen_since is None else self.unseen_hold


class _LedgerHeader(Document):
    FORMAT = "qiskit-qnn ledger"
    VERSION = 2


_IS_UNBILLED = f"{field('stage')} != 'billed'"
_HAS_OVERRUN = f"{field('overrun')} IS NOT NULL"
# Matches a JSON list of tags, and their duplicates, whose tags go on after a slash.
_IS_AMONG = "substr(tag, 1, instr(tag || '/', '/') - 1) IN (SELECT value FROM json_each(?))"
_SCHEMA = TableSchema(
    Charge,
    indexes=(
        f"(position) WHERE {_IS_UNBILLED}",
        f"({field('device')}, {field('is_session')}) WHERE {_HAS_OVERRUN}",
    ),
    amount_of=lambda charge: charge.amount,
)


class Ledger:
    """The charges of one backend entry. Each has a tag, so entering it again never counts twice.

    Only ``charges`` and ``of_jobs`` get slower as it grows, so code that runs for each job avoids
    them.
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
        """Whether any of the ledger's files exists, even a damaged one."""
        return self.path.exists() or self._store.database.exists()

    def charges(self) -> dict[str, Charge]:
        """Read every charge, by its tag and oldest first."""
        with self._store.reading() as charges:
            return charges.everything()

    def charge(self, tag: str) -> Charge | None:
        """Read the charge with this tag, or give None."""
        with self._store.reading() as charges:
            return charges.get(tag)

    def starting_with(self, prefix: str) -> dict[str, Charge]:
        """Read the charges whose tags have this prefix, such as a job's and its duplicates'."""
        with self._store.reading() as charges:
            return charges.select("tag BETWEEN ? AND ?", prefix, prefix + chr(sys.maxunicode))

    def of_jobs(self, ids: list[str]) -> list[Charge]:
        """Read the charges of the jobs that the service knows by these ids."""
        is_wanted = f"{field('remote_id')} IN (SELECT value FROM json_each(?))"
        with self._store.reading() as charges:
            return list(charges.select(is_wanted, json.dumps(ids)).values())

    def unbilled(self) -> dict[str, Charge]:
        """Read the charges that have no final bill, by their tags and oldest first."""
        with self._store.reading() as charges:
            return charges.select(_IS_UNBILLED)

    def latest_overruns(self, device: str, count: int, of_sessions: bool = False) -> list[Charge]:
        """Read a device's last ``count`` jobs or sessions with an ``overrun``, oldest first."""
        condition = f"{field('device')} = ? AND {field('is_session')} = ? AND {_HAS_OVERRUN}"
        with self._store.reading() as charges:
            latest = charges.select(
                condition, device, of_sessions, order="position DESC", limit=count
            )
        return list(latest.values())[::-1]

    def spent(self) -> float:
        """Add up the final bills, and the estimates of the charges that have none yet."""
        with self._store.reading() as charges:
            return charges.total

    def reset(self) -> None:
        """Start again from nothing spent, even if the files are damaged."""
        self._store.reset()

    def reading(self) -> AbstractContextManager[RecordTable[Charge]]:
        """Open the charges as they are at one instant, so that several readings agree."""
        return self._store.reading()

    @contextmanager
    def editing(self, unit: Unit) -> Iterator[RecordTable[Charge]]:
        """Lock and open the charges, so that they are checked and changed in one transaction."""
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
        """Store a charge unless the stored one is at a later stage, and return the one kept."""
        with self.editing(unit) as charges:
            if _STAGES.index(charge.stage) >= _STAGES.index(charges.get(tag, charge).stage):
                charges[tag] = charge
            return charges[tag]

    def release(self, tag: str, unit: Unit) -> None:
        """Give back a reservation for something that the service never took."""
        if self.charge(tag) is not None:
            with self.editing(unit) as charges:
                charges.pop(tag, None)


class OutOfBudgetError(BudgetError):
    """A fit's own budget has no room for its next job, so the fit ends with the steps it has."""

    #: What the call that it cuts short has already cost, in jobs that failed or are of no use now.
    seconds_lost = 0.0


class Headroom(NamedTuple):
    """What is left of a cap or of a fit's budget."""

    #: What is left if every charge without a final bill counts at its limit.
    free: float
    #: What is left if the bills match their estimates. An open session still counts at its limit.
    after_bills: float
    #: Whether something has ended and still has no final bill.
    has_late_bills: bool

    @classmethod
    def of(cls, left: float, charges: dict[str, Charge], besides: str) -> "Headroom":
        """Work out the room from ``left``, which is the limit less the amounts of ``charges``.

        The charge with the tag ``besides`` doesn't count, since it is about to be made anew.
        """
        unbilled = {tag: charge for tag, charge in charges.items() if charge.stage != "billed"}
        left += unbilled.pop(besides).amount if besides in unbilled else 0.0
        sessions = [c for c in unbilled.values() if c.is_session and c.stage == "open"]
        return cls(
            free=left - sum(c.held - c.amount for c in unbilled.values()),
            after_bills=left - sum(c.held - c.amount for c in sessions),
            has_late_bills=any(c.stage == "pending" for c in unbilled.values()),
        )


class Allowance(NamedTuple):
    """A fit's own budget: the most that the jobs and sessions in its journal may be billed."""

    amount: float
    journal: Journal


@dataclass
class Budget:
    """A cap on a ledger's total, and any ``allowance`` within it for one fit.

    ``how_to_raise`` completes the sentence "To spend more, …".
    """

    ledger: Ledger
    cap: float
    unit: Unit
    how_to_raise: str
    allowance: Allowance | None = None

    def room(self, besides: str) -> Headroom:
        """Work out what both limits leave, without any charge that has the tag ``besides``."""
        with self.ledger.reading() as charges:
            cap, own = self._rooms(charges, besides)
        free, after_bills = min(cap.free, own.free), min(cap.after_bills, own.after_bills)
        return Headroom(free, after_bills, cap.has_late_bills)

    def allowance_left(self) -> float:
        """Work out what the fit may still spend, if its bills match their estimates."""
        with self.ledger.reading() as charges:
            return self._own(charges)[0]

    def admit(self, needed: float, margin: float = 0.0, note: str = "") -> None:
        """Raise ``BudgetError`` unless ``needed`` plus ``margin`` is left. Nothing is reserved."""
        left = self.cap - self.ledger.spent()
        if needed > 0 and needed + margin > left:
            raise self._refusal("This work", needed, left, margin, note)

    def reserve(self, tag: str, needed: float, charge_for: Callable[[float], Charge]) -> Charge:
        """Reserve part of the cap and of the allowance for a job or a session, before it is sent.

        ``charge_for`` makes the charge from the amount that is free. Every charge without a final
        bill counts at its limit there, so the limits of all processes together stay within the cap.
        """
        with self.ledger.editing(self.unit) as charges:
            charges.pop(tag, None)
            free, own = (room.free for room in self._rooms(charges, tag))
            if needed > own:
                raise OutOfBudgetError(
                    f"The next job needs about {_formatted(needed)} {self.unit}, but the fit's "
                    f"budget has {_formatted(max(own, 0))} left. Give the fit a larger one."
                )
            if needed > free:
                held = self.cap - charges.total - free
                note = (
                    f" Jobs or sessions whose bills aren't final count at their time limits, which "
                    f"hold another {_formatted(held)}. Try again later; `qiskit-qnn runs` lists "
                    "those in flight."
                )
                raise self._refusal("The next job", needed, free, note=note if held > 0 else "")
            charges[tag] = charge_for(min(free, own))
            return charges[tag]

    def _refusal(
        self, what: str, needed: float, left: float, margin: float = 0.0, note: str = ""
    ) -> BudgetError:
        """Make the error that says what the work needs, what is left, and how to get more."""
        spare = f" and {_formatted(margin)} to spare" if margin else ""
        return BudgetError(
            f"{what} needs about {_formatted(needed)} {self.unit}{spare}, but "
            f"{self.ledger.name!r} has {_formatted(max(left, 0))} left of its cap of "
            f"{_formatted(self.cap)}.{note} To spend more, {self.how_to_raise}, or reset the "
            f"ledger with `{self.ledger.reset_command}`.",
            affordable=min(max(left - margin, 0) / needed, 1.0),
        )

    def _rooms(self, charges: RecordTable[Charge], besides: str) -> tuple[Headroom, Headroom]:
        """Work out what is left of the cap, and of the allowance."""
        of_cap = Headroom.of(self.cap - charges.total, charges.select(_IS_UNBILLED), besides)
        return of_cap, Headroom.of(*self._own(charges), besides)

    def _own(self, charges: RecordTable[Charge]) -> tuple[float, dict[str, Charge]]:
        """Give the allowance less the amounts of the fit's own charges, and those charges."""
        if self.allowance is None:
            return math.inf, {}
        jobs = self.allowance.journal.records()
        own = charges.select(_IS_AMONG, json.dumps([job.session or job.tag for job in jobs]))
        # A ledger that has been reset no longer has the fit's earlier jobs.
        forgotten = [j for j in jobs if j.state == "done" and (j.session or j.tag) not in own]
        spent = sum(charge.amount for charge in own.values()) + sum(j.estimate for j in forgotten)
        return self.allowance.amount - spent, own


def last_spending() -> int:
    """Give the time at which any ledger last changed, in nanoseconds, or 0 if there is none."""
    try:
        databases = (state_folder() / "ledgers").glob("*.sqlite")
    except StorageError:  # With no state folder, nothing can be spent.
        return 0
    return max((path.stat().st_mtime_ns for path in databases), default=0)


def refuse_remote_worker(name: str) -> None:
    """Raise ``ConfigError`` if this is a Dask worker.

    A worker on another machine would start a ledger of its own, with the whole cap to spend.
    """
    if _on_dask_worker():
        raise ConfigError(
            f"The backend {name!r} is paid for, so it can't run on a Dask worker: the spending "
            "ledger can't see what remote workers spend. Run it on this machine; n_jobs with "
            "joblib's own processes or threads shares the ledger."
        )


def _on_dask_worker() -> bool:
    # A worker has imported distributed, and runs no task in its main thread. get_worker()
    # would miss the threads that a task starts itself, as a nested joblib call does.
    distributed = sys.modules.get("distributed")
    if distributed is None or threading.current_thread() is threading.main_thread():
        return False
    return any(worker.status.name != "closed" for worker in distributed.Worker._instances)


def _formatted(amount: float) -> str:
    return f"{amount:,.1f}".removesuffix(".0")
