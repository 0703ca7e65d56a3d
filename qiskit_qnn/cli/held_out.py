"""``train``'s held-out predictions, which are paid for once and then kept with the fit's run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiskit_qnn.digests import digest
from qiskit_qnn.estimators.base import BaseQNN
from qiskit_qnn.estimators.fit import Fit
from qiskit_qnn.runs.documents import Document
from qiskit_qnn.runs.run import Run


class _Predictions(Document):
    FORMAT = "qiskit-qnn predictions"

    values: list[Any]
    #: Each row's probability of the second class, where there are two.
    second_class: list[float] | None = None


@dataclass(frozen=True)
class HeldOut:
    """The prepared rows that score a seeded fit."""

    rows: Any
    fit: Fit

    @property
    def rows_to_pay_for(self) -> int:
        """The number of rows that must still be predicted: none, if their answers are stored."""
        with self.fit.open_run(dry=True) as run:
            path = self._path(run)
        return 0 if path and path.exists() else len(self.rows)

    def predict(self, estimator: BaseQNN) -> tuple[NDArray[Any], list[float] | None]:
        """The predictions and, for two classes, the probabilities of the second."""
        with self.fit.open_run(dry=True) as run:
            path = self._path(run)
        kept = _Predictions.read(path, "Restore it, or delete it to score again.") if path else None
        if kept is None:
            if len(getattr(estimator, "classes_", ())) == 2:
                both = estimator.predict_proba(self.rows)  # One job gives the classes too.
                values, second = estimator.classes_[both.argmax(axis=1)], both[:, 1].tolist()
            else:
                values, second = estimator.predict(self.rows), None
            kept = _Predictions(values=values.tolist(), second_class=second)
            if path:
                kept.write(path)
        return np.array(kept.values), kept.second_class

    def _path(self, run: Run) -> Path | None:
        name = digest(np.asarray(self.rows, dtype=float), self.fit.keywords.predict_shots)
        return run.folder / f"held-out-{name}.json" if run.folder else None
