"""What a fit and its predictions would spend, worked out without running anything."""

from collections.abc import Sequence

from qiskit_qnn.backends.protocol import DEFAULT_SHOTS, Backend, Evaluator, Usage, Workspace
from qiskit_qnn.digests import digest
from qiskit_qnn.estimators.fitted import Fitted
from qiskit_qnn.estimators.fitting import Fit, admit
from qiskit_qnn.estimators.keywords import Keywords
from qiskit_qnn.estimators.planning import make_trainer
from qiskit_qnn.estimators.saved import read_saved
from qiskit_qnn.training.loop import Trainer
from qiskit_qnn.training.model import Predictor
from qiskit_qnn.training.runs import CHECKPOINT


def make_predictor(fitted: Fitted, keywords: Keywords, backend: Backend) -> Predictor:
    architecture = fitted.architecture
    shots = keywords.predict_shots
    if shots is None and architecture.protocol == "textbook":
        shots = keywords.shots or backend.shots
    evaluator = backend.compile(architecture.model.lowered.program, Workspace())
    return Predictor(architecture.model, evaluator, architecture.n_models, shots or DEFAULT_SHOTS)


def estimate(fit: Fit, predict_rows: int) -> Usage:
    """The whole fit, and then predicting that many rows."""
    return _left_to_spend(fit, fit.begin(seed=0), predict_rows)[0]


def require_budget(work: Sequence[tuple[Fit, int]]) -> None:
    """Refuse seeded fits on one backend, each with its rows to predict, unless all is covered.

    What their checkpoints show to be done already doesn't count.
    """
    total = Usage()
    for fit, predict_rows in work:
        seed = fit.keywords.seed() or 0
        stored = fit.root and fit.root / digest(fit.identity(), seed) / CHECKPOINT
        fitted = read_saved(stored).fitted if stored and stored.exists() else fit.begin(seed)
        usage, evaluator, trainer = _left_to_spend(fit, fitted, predict_rows)
        total += usage
    if len(work) == 1:
        admit(evaluator, total, fitted, trainer)
    elif work:
        evaluator.admit(total)


def _left_to_spend(fit: Fit, fitted: Fitted, predict_rows: int) -> tuple[Usage, Evaluator, Trainer]:
    predictor = make_predictor(fitted, fit.keywords, fit.backend)
    evaluator = predictor.evaluator
    usage = evaluator.estimate(predictor.requests(predict_rows))
    evaluator.recall(fitted.memory)
    trainer = make_trainer(fitted, fit.data, evaluator)
    if not fitted.finished:
        usage += evaluator.estimate(list(trainer.requests(fitted.state)))
    return usage, evaluator, trainer
