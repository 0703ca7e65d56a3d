"""All that an entry has spent, in one file that every process of this user shares."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import quote

from pydantic import Field, NonNegativeFloat

from qiskit_qnn.errors import StorageError
from qiskit_qnn.files import state_folder
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.documents import Document, Record
from qiskit_qnn.runs.locks import locked

Unit = Literal["QPU seconds", "shots"]
#: A charge is open while it can still grow, and pending from then until the bill arrives.
Stage = Literal["open", "pending", "billed"]
_STAGES = ("open", "pending", "billed")


class Charge(Record):
    """One job or one session. ``amount`` is an estimate until the stage is ``billed``."""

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

    @property
    def held(self) -> float:
        """What other work must leave free for it."""
        return max(self.amount, self.limit) if self.stage == "open" else self.amount


class _Book(Document):
    FORMAT = "qiskit-qnn ledger"

    unit: Unit | None = None
    charges: dict[str, Charge] = Field(default_factory=dict)


class Ledger:
    """Charges are kept by tag, so entering one again after a crash never counts it twice."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = state_folder() / "ledgers" / f"{quote(name, safe='')}.json"
        self.reset_command = f"qiskit-qnn backends --reset {shlex.quote(name)}"

    def charges(self) -> dict[str, Charge]:
        """By tag, oldest first."""
        return (self._read() or _Book()).charges

    def spent(self) -> float:
        """What has been billed, plus the estimates of all that hasn't been yet."""
        return sum((charge.amount for charge in self.charges().values()), 0.0)

    def reset(self) -> None:
        """Start again from nothing spent, even if the file is damaged."""
        with locked(self.path.with_suffix(".lock")):
            _Book().write(self.path)

    @contextmanager
    def editing(self, unit: Unit) -> Iterator[dict[str, Charge]]:
        """The charges, to check and change as one act."""
        with locked(self.path.with_suffix(".lock")):
            book = self._read()
            if book and book.unit not in (None, unit):
                raise StorageError(
                    f"{self.path} counts {book.unit}, not {unit}: an entry and a device share "
                    f"the name {self.name!r}. Rename the entry."
                )
            charges = dict(book.charges) if book else {}
            yield charges
            _Book(unit=unit, charges=charges).write(self.path)
        if book is None:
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
        if tag in self.charges():
            with self.editing(unit) as charges:
                charges.pop(tag, None)

    def _read(self) -> _Book | None:
        return _Book.read(
            self.path,
            "What has been spent is unknown, so nothing more will be. Restore the file, or "
            f"start again from nothing spent with `{self.reset_command}`.",
        )
