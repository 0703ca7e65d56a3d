"""Checking work against a spending cap, and reserving its cost in the ledger."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from qiskit_qnn.errors import BudgetError
from qiskit_qnn.runs.ledger import Charge, Ledger, Unit, unbilled_of


class Headroom(NamedTuple):
    """What is left of a cap."""

    #: What is left if every charge without a final bill counts at its limit.
    free: float
    #: What is left if the bills match their estimates. An open session still counts at its limit.
    after_bills: float
    #: Whether something has ended and still has no final bill.
    has_late_bills: bool


@dataclass(frozen=True)
class Budget:
    """A cap on a ledger's total. ``how_to_raise`` completes the sentence "To spend more, …"."""

    ledger: Ledger
    cap: float
    unit: Unit
    how_to_raise: str

    def room(self, besides: str) -> Headroom:
        """Work out what is left of the cap, leaving out any charge with the tag ``besides``."""
        spent, unbilled = self.ledger.totals()
        own = unbilled.pop(besides, None)
        return self._room(spent - (own.amount if own else 0.0), unbilled)

    def admit(self, needed: float, margin: float = 0.0, note: str = "") -> None:
        """Raise ``BudgetError`` unless ``needed`` plus ``margin`` is left. Nothing is reserved."""
        left = self.cap - self.ledger.spent()
        if needed > 0 and needed + margin > left:
            raise self.refusal("This work", needed, left, margin, note)

    def reserve(self, tag: str, needed: float, charge_for: Callable[[float], Charge]) -> Charge:
        """Reserve part of the cap for a job or a session, before it is sent.

        ``charge_for`` makes the charge from the amount that is free. Every charge without a final
        bill counts at its limit there, so the limits of all processes together stay within the cap.
        """
        with self.ledger.editing(self.unit) as charges:
            charges.pop(tag, None)
            free = self._room(charges.total, unbilled_of(charges)).free
            if needed > free:
                held = self.cap - charges.total - free
                note = (
                    f" Jobs or sessions whose bills aren't final count at their time limits, which "
                    f"hold another {_formatted(held)}. Try again later; `qiskit-qnn runs` lists "
                    "those in flight."
                )
                raise self.refusal("The next job", needed, free, note=note if held > 0 else "")
            charges[tag] = charge_for(free)
            return charges[tag]

    def refusal(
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

    def _room(self, spent: float, unbilled: dict[str, Charge]) -> Headroom:
        charges = unbilled.values()
        sessions = [c for c in charges if c.is_session and c.stage == "open"]
        return Headroom(
            free=self.cap - spent - sum(c.held - c.amount for c in charges),
            after_bills=self.cap - spent - sum(c.held - c.amount for c in sessions),
            has_late_bills=any(c.stage == "pending" for c in charges),
        )


def _formatted(amount: float) -> str:
    return f"{amount:,.1f}".removesuffix(".0")
