"""The compiled loop against the plain one, and against itself with its calls cut elsewhere."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp

from qiskit_qnn import QNNClassifier, QNNRegressor, textbook_classifier
from qiskit_qnn.backends.native.backend import NativeBackend
from qiskit_qnn.backends.native.exact import AdjointEvaluator
from qiskit_qnn.errors import DivergedError
from qiskit_qnn.runs.run import Run
from qiskit_qnn.training.loop import Trainer, train

RNG = np.random.default_rng(0)
# Unequal classes give one-against-one models unequal numbers of steps, so some of them idle.
LABELS = np.repeat([0, 1, 2], [9, 17, 35])
X = RNG.normal(size=(len(LABELS), 6)) + LABELS[:, None] / 2
ROW_WEIGHTS = RNG.uniform(0.2, 3, len(LABELS))
SUMS = ["XZY", SparsePauliOp(["YIZ", "IZI", "III"], [0.5, 2, -0.3])]
SMALL = {"n_qubits": 3, "n_layers": 2}

CASES = {
    "softmax": (QNNClassifier(**SMALL), X, LABELS),
    "binary": (QNNClassifier(observables=SUMS, validation_fraction=0.4, **SMALL), X, LABELS > 1),
    "idle": (QNNClassifier(multiclass="ovo", validation_fraction=0.45, **SMALL), X, LABELS),
    "offset": (textbook_classifier(multiclass="ovo"), X[:, :3], LABELS),
    "regression": (QNNRegressor(validation_fraction=0.2, **SMALL), X[:, :4], X[:, 4:]),
    "own circuits": (
        QNNClassifier(encoding=zz_feature_map(2), ansatz=real_amplitudes(2)),
        X[:, :2],
        LABELS,
    ),
}


@pytest.fixture(autouse=True)
def no_light_cones(monkeypatch):
    def compile_whole(backend, program, run):
        return AdjointEvaluator(program, backend.entry.threads)

    monkeypatch.setattr(NativeBackend, "compile", compile_whole)


def begin(estimator, X, y, **keywords):
    defaults = {"backend": "exact", "batch_size": 7, "epochs": 3}
    estimator = type(estimator)(**estimator.get_params(deep=False) | defaults | keywords)
    return estimator._plan_fit(X, y, sample_weight=ROW_WEIGHTS).begin(seed=0)


def plain(problem, state):
    trainer, state = Trainer(problem, problem.compile(Run())), state._replace(history=[])
    while state.steps_left:
        state = trainer.step(state)
    return state


def compiled(problem, state, most_steps=10_000):
    trainer, state = Trainer(problem, problem.compile(Run())), state._replace(history=[])
    assert trainer._compiled is not None
    while state.steps_left:
        (state,) = trainer.advance(state, most_steps)
    return state


def step_by_step(problem, state):
    return list(train(problem, state, problem.compile(Run()), every_step=True))


def assert_alike(actual, expected):
    for name in ("step", "updates", "positions", "planned", "remaining", "unscored", "usage"):
        assert_equal(getattr(actual, name), getattr(expected, name))
    assert actual.optimizer.keys() == expected.optimizer.keys()
    for ours, theirs in zip(
        [actual.weights, *actual.best, *actual.optimizer.values()],
        [expected.weights, *expected.best, *expected.optimizer.values()],
        strict=True,
    ):
        # Adam divides a gradient that is 0 but for rounding by its ε of 1e-8.
        assert_allclose(ours, theirs, rtol=0, atol=1e-8)
    assert actual.history == [pytest.approx(record, abs=1e-10) for record in expected.history]


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adam", "adagrad"])
@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_plain_loops_steps_wherever_it_is_cut(case, optimizer):
    problem, state = begin(*CASES[case], optimizer=optimizer)
    whole = compiled(problem, state)
    assert_alike(whole, plain(problem, state))
    for most_steps in (1, 4):
        assert_equal(compiled(problem, state, most_steps), whole)


@pytest.mark.parametrize("case", ["idle", "offset", "regression"])
def test_patience_ends_each_model_at_the_same_step(case):
    problem, state = begin(*CASES[case], patience=1, epochs=40, learning_rate=0.05)
    whole = compiled(problem, state)
    assert (whole.updates < whole.planned).all()
    assert_alike(whole, plain(problem, state))
    assert_equal(compiled(problem, state, 3), whole)


@pytest.mark.parametrize("case", ["softmax", "idle", "regression"])
def test_the_states_between_are_those_of_calls_that_end_there(case):
    problem, state = begin(*CASES[case], patience=1, epochs=12, learning_rate=0.05)
    trainer, single = Trainer(problem, problem.compile(Run())), state._replace(history=[])
    _, *between, _ = (
        each._replace(history=each.records)
        for each in train(problem, state, problem.compile(Run()), every_step=True)
    )
    for logged in between:
        (single,) = trainer.advance(single, 1)
        assert_equal(logged, single)
        assert (logged.remaining.dtype, logged.unscored.dtype) == (np.int64, bool)
    assert not single.steps_left


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adam", "adagrad"])
@pytest.mark.parametrize("frozen", ["circuit", "head", ["w[1]", "w[6]", "w[30]"]])
def test_frozen_weights_stay_although_they_have_momentum(frozen, optimizer):
    problem, state = begin(*CASES["idle"], optimizer=optimizer, frozen=frozen)
    state = state._replace(optimizer={name: a + 0.1 for name, a in state.optimizer.items()})
    end, is_frozen = compiled(problem, state), problem.model.frozen
    assert_alike(end, plain(problem, state))
    assert_equal(end.weights[:, is_frozen], state.weights[:, is_frozen])


@pytest.mark.parametrize("case", ["softmax", "idle"])
def test_a_function_gives_each_steps_rate(case):
    problem, state = begin(*CASES[case], learning_rate=lambda step: 0.1 / (1 + step % 5))
    assert_alike(compiled(problem, state, 7), plain(problem, state))


def test_a_callback_can_steer_the_very_next_rate():
    rate, seen = [0.1], []

    def halt(so_far):
        seen.append(so_far.weights_)
        rate[0] *= so_far.n_iter_ < 3

    model = QNNClassifier(learning_rate=lambda _: rate[0], max_steps=6, backend="exact", **SMALL)
    model.set_callbacks(halt).fit(X, LABELS)
    assert [(weights == seen[-1]).all() for weights in seen] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("n_qubits", [7, 12])
def test_threads_change_no_bit(n_qubits):
    ends = []
    for threads in (1, 2, 3):
        backend = {"kind": "native", "threads": threads}
        keywords = {"n_qubits": n_qubits, "n_layers": 3, "batch_size": 21, "epochs": 2}
        problem, state = begin(*CASES["idle"], backend=backend, **keywords)
        settings = replace(problem.setup.settings, feature_noise=0.3)
        problem = replace(problem, setup=replace(problem.setup, settings=settings))
        assert Trainer(problem, problem.compile(Run()))._compiled.runner.n_threads == threads
        ends.append(compiled(problem, state))
    assert_equal(ends[1], ends[0])
    assert_equal(ends[2], ends[0])
    assert_alike(ends[0], plain(problem, state))


def test_threads_that_divide_the_models_change_no_bit():
    ends = []
    for threads in (1, 1, 2, 3):  # A process's first call takes one thread.
        keywords = {"backend": {"kind": "native", "threads": threads}, "epochs": 60, "patience": 9}
        ends.append(compiled(*begin(*CASES["offset"], **keywords)))
    assert_equal(ends[2], ends[0])
    assert_equal(ends[3], ends[0])


def test_a_state_of_the_wrong_shape_is_refused():
    problem, state = begin(*CASES["softmax"], optimizer="sgd")
    with pytest.raises(ValueError, match="shape"):
        compiled(problem, state._replace(weights=state.weights[:, 1:]))


def test_a_circuit_with_no_weights_trains_its_head():
    keywords = {"encoding": "angle", "ansatz": QuantumCircuit(2)}
    problem, state = begin(QNNClassifier(**keywords), X[:, :2], LABELS)
    assert_alike(compiled(problem, state), plain(problem, state))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_is_reported_at_the_same_step():
    problem, state = begin(*CASES["regression"], optimizer="sgd", learning_rate=1e30)
    messages = []
    for loop in (plain, compiled, step_by_step):
        with pytest.raises(DivergedError) as raised:
            loop(problem, state)
        messages.append(str(raised.value))
    assert messages[0] == messages[1] == messages[2]


def nonlinear_ansatz():
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("a") * Parameter("b"), 0)
    return circuit


@pytest.mark.parametrize(
    "keywords", [{"optimizer": "spsa"}, {"encoding": "angle", "ansatz": nonlinear_ansatz()}]
)
def test_other_fits_take_the_plain_loop(keywords):
    problem, state = begin(QNNClassifier(**keywords), X[:, :2], LABELS, epochs=1)
    steps = [each.step for each in train(problem, state, problem.compile(Run()))]
    assert steps == [*range(state.steps_left + 1), state.steps_left]


def test_train_yields_after_many_steps_unless_asked_and_leaves_earlier_states_alone():
    problem, state = begin(*CASES["softmax"])
    weights, n_steps = state.weights.copy(), state.steps_left
    assert [each.step for each in train(problem, state, problem.compile(Run()))] == [
        0,
        n_steps,
        n_steps,
    ]
    each_step = train(problem, state, problem.compile(Run()), every_step=True)
    assert [each.step for each in each_step] == [*range(n_steps + 1), n_steps]
    assert_equal(state.weights, weights)
