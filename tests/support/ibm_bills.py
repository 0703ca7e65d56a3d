"""How the stand-in service prices work, and the forms in which it reports that."""

import math
from dataclasses import dataclass


@dataclass
class Billing:
    #: A bill is IBM's formula times ``factor``, plus ``extra`` seconds and ``per_set`` for each
    #: parameter set. Each sub-job after the first costs the overhead again.
    factor: float = 1.0
    extra: float = 0.0
    whole_seconds: bool = False
    #: How many questions about a job's bill are answered with "pending" after the job has ended.
    pending_polls: float = 0
    #: "both" is today's form. "units" lacks the time fields that IBM will remove, and "bare units"
    #: also lacks the details, which hold seconds.
    form: str = "both"
    units_per_second: float = 0.0154
    #: The instance's limit in seconds, if it has one.
    quota: float | None = None
    #: A share of the account's time, which sets priority in the queue and limits nothing.
    allocation: float | None = None
    per_set: float = 0.0
    sets_per_sub_job: float = math.inf
    #: Whether a result says how long it ran, and what the service's estimate is over the truth.
    shows_timings: bool = False
    forecast_factor: float | None = None

    def price(self, formula_seconds, sets):
        further = max(math.ceil(sets / self.sets_per_sub_job) - 1, 0) * (2 + self.extra)
        seconds = formula_seconds * self.factor + self.extra + sets * self.per_set + further
        return math.ceil(seconds) if self.whole_seconds else seconds

    def of_job(self, seconds, is_final):
        usage = self._usage(seconds if is_final else 0)
        usage["status"] = "complete" if is_final else "pending"
        return usage | self._old(qpu_charge_time_seconds=seconds if is_final else 0)

    def of_session(self, seconds):
        return {"usage": self._usage(seconds)} | self._old(elapsed_time=seconds)

    def of_instance(self, consumed):
        seconds = {"consumed": consumed, "limit": self.quota, "allocation": self.allocation}
        seconds = {name: figure for name, figure in seconds.items() if figure is not None}
        units = {f"usage_{name}_ru": s * self.units_per_second for name, s in seconds.items()}
        return units | self._old(**{f"usage_{name}_seconds": s for name, s in seconds.items()})

    def _usage(self, seconds):
        usage = {"value": seconds * self.units_per_second, "unit": "resource_units"}
        details = [usage | {"metric": {"id": "qpu", "value": seconds}}]
        return usage if self.form == "bare units" else usage | {"details": details}

    def _old(self, **fields):
        return fields if self.form == "both" else {}
