"""What a fit and its predictions would spend, worked out without running anything."""

from collections.abc import Sequence
from pathlib import Path

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend, Evaluator, Usage, Workspace
from qiskit_qnn.estimators.admission import admit
from qiskit_qnn.estimators.checkpoints import read_checkpoint
from qiskit_qnn.estimators.fitting import Fit
from qiskit_qnn.training.fitted import Fitted
from qiskit_qnn.training.keywords import Keywords
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.model import Predictor
from qiskit_qnn.training.planning import make_trainer


def make_predictor(
    fitted: Fitted, keywords: Keywords, backend: Backend, folder: Path | None = None
) -> Predictor:
    architecture = fitted.architecture
    shots = keywords.predict_shots
    if shots is None and architecture.protocol == "textbook":
        shots = keywords.shots or backend.shots
    evaluator = backend.compile(architecture.model.lowered.program, Workspace(folder))
    return Predictor(architecture.model, evaluator, architecture.n_models, shots or DEFAULT_SHOTS)


def estimate(fit: Fit, predict_rows: int) -> Usage:
    """The whole fit, and then predicting that many rows."""
    return _left_to_spend(fit, fit.begin(seed=0), predict_rows)[0]


def require_budget(work: Sequence[tuple[Fit, int]]) -> None:
    """Refuse seeded fits on one backend, each with its rows to predict, unless all is covered.

    What their checkpoints show to be done already doesn't count.
    """
    total, judge = Usage(), None
    for fit, predict_rows in work:
        seed = fit.keywords.seed() or 0
        folder = fit.folder(seed)
        stored = read_checkpoint(folder)
        fitted = stored or fit.begin(seed)
        # A run under way knows its device, and what is already held for its job in flight.
        under_way = folder if stored and not stored.finished else None
        usage, evaluator, trainer = _left_to_spend(fit, fitted, predict_rows, under_way)
        total += usage
        judge = evaluator if under_way or judge is None else judge
    if len(work) == 1:
        admit(evaluator, total, fitted, trainer)
    elif judge:
        judge.admit(total)


def _left_to_spend(
    fit: Fit, fitted: Fitted, predict_rows: int, folder: Path | None = None
) -> tuple[Usage, Evaluator, Trainer]:
    predictor = make_predictor(fitted, fit.keywords, fit.backend, folder)
    evaluator = predictor.evaluator
    usage = evaluator.estimate(predictor.requests(predict_rows))
    evaluator.recall(fitted.memory)
    trainer = make_trainer(fitted, fit.data, evaluator)
    if not fitted.finished:
        usage += evaluator.estimate(list(trainer.requests(fitted.state)))
    return usage, evaluator, trainer
