"""A state together with the record of how it was reached."""

from typing import NamedTuple

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import Usage
from qiskit_qnn.training.loop import Report
from qiskit_qnn.training.state import Record, State


class Progress(NamedTuple):
    """It is replaced in one assignment, so Ctrl-C finds it before a step or after, never within.

    The history is shared with later values, to keep a step's cost constant: only its first
    ``state.step`` records belong to this one.
    """

    state: State
    history: list[Record]
    usage: Usage
    memory: dict[str, Floats]

    def after_step(self, state: State, report: Report, memory: dict[str, Floats]) -> "Progress":
        if report.validation:
            self.history[-1] = _validated(self.history[-1], report.validation)
        self.history.append(
            Record(
                step=state.step,
                loss=report.loss,
                validation_score=None,
                validation_loss=None,
                gradient_norm=report.gradient_norm,
                shots=report.usage.shots,
                job_id=" ".join(report.job_ids) or None,
            )
        )
        return Progress(state, self.history, self.usage + report.usage, memory)

    def after_closing(self, report: Report) -> "Progress":
        """The closing call's shots count to the last step, which it validates."""
        if not report.validation:
            return self
        last = _validated(self.history[-1], report.validation)
        last["shots"] += report.usage.shots
        return self._replace(history=[*self.history[:-1], last], usage=self.usage + report.usage)


def _validated(record: Record, validation: tuple[float, float]) -> Record:
    return {**record, "validation_score": validation[0], "validation_loss": validation[1]}
