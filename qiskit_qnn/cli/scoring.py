"""``train``'s held-out predictions, which are paid for once and then kept with the run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.digests import digest
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fitting import Fit
from qiskit_qnn.runs.delivery import delivering
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.run import drive


class _Predictions(Document):
    FORMAT = "qiskit-qnn predictions"

    values: list[Any]


@dataclass(frozen=True)
class HeldOut:
    """``path`` is None where predicting is free."""

    rows: Any
    path: Path | None

    @classmethod
    def of(cls, rows: Any, fit: Fit, seed: int) -> Self:
        folder = fit.folder(seed) if fit.backend.is_paid else None
        name = digest(np.asarray(rows, dtype=float), fit.keywords.predict_shots)
        return cls(rows, folder / f"held-out-{name}.json" if folder else None)

    @property
    def rows_to_pay_for(self) -> int:
        return 0 if self.path and self.path.exists() else len(self.rows)

    def predict(self, estimator: BaseQNN) -> NDArray[Any]:
        if self.path is None:
            return np.asarray(estimator.predict(self.rows))
        with drive(self.path.parent), delivering():
            kept = _Predictions.read(self.path, "Restore it, or delete it to score again.")
            if kept is None:
                kept = _Predictions(values=estimator.predict(self.rows).tolist())
                kept.write(self.path)
        return np.array(kept.values)
