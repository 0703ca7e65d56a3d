"""A cap over a ledger."""

from collections.abc import Callable
from dataclasses import dataclass

from qiskit_qnn.errors import BudgetError
from qiskit_qnn.runs.ledger import Charge, Ledger, Unit, held_beyond_amounts

_RECENT_JOBS = 5


@dataclass(frozen=True)
class Budget:
    """``how_to_raise`` completes the sentence "To spend more, …"."""

    ledger: Ledger
    cap: float
    unit: Unit
    how_to_raise: str

    def correction(self, device: str) -> float:
        """What to multiply an estimate by, going by the latest bills. It is never below 1."""
        charges = self.ledger.latest_overruns(device, _RECENT_JOBS)
        recent = [charge.overrun for charge in charges if charge.overrun is not None] or [1.0]
        return max(1.0, recent[-1], sum(recent) / len(recent))

    def admit(self, needed: float, margin: float = 0.0, note: str = "") -> None:
        """Refuse work unless ``needed`` and ``margin`` are both left. Nothing is reserved."""
        left = self.cap - self.ledger.spent()
        if needed > 0 and needed + margin > left:
            raise self.refusal("This work", needed, left, margin, note)

    def reserve(self, tag: str, needed: float, charge_for: Callable[[float], Charge]) -> Charge:
        """Set money aside for a job or a session, before it is sent.

        ``charge_for`` is told what is free, counting everything in flight at its limit. So the
        limits of all processes together stay within the cap.
        """
        with self.ledger.editing(self.unit) as charges:
            charges.pop(tag, None)
            held = held_beyond_amounts(charges)
            free = self.cap - (charges.total + held)
            if needed > free:
                note = (
                    f" Jobs or sessions in flight hold another {self._figure(held)} until they "
                    "end; `qiskit-qnn runs` lists them."
                )
                raise self.refusal("The next job", needed, free, note=note if held else "")
            charges[tag] = charge_for(free)
            return charges[tag]

    def refusal(
        self, what: str, needed: float, left: float, margin: float = 0.0, note: str = ""
    ) -> BudgetError:
        spare = f" and {self._figure(margin)} to spare" if margin else ""
        return BudgetError(
            f"{what} needs about {self._figure(needed)} {self.unit}{spare}, but "
            f"{self.ledger.name!r} has {self._figure(max(left, 0))} left of its cap of "
            f"{self._figure(self.cap)}.{note} To spend more, {self.how_to_raise}, or reset the "
            f"ledger with `{self.ledger.reset_command}`.",
            affordable=min(max(left - margin, 0) / needed, 1.0),
        )

    def _figure(self, amount: float) -> str:
        return f"{amount:,.1f}".removesuffix(".0")
