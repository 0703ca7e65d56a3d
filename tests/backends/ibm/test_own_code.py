"""A script with its own loss and optimizer is killed while it pays for jobs, and is run again."""

import signal
from textwrap import dedent

import pytest

from tests.support.paid import assert_paid_once
from tests.support.scripts import Script, when_waiting_for_job

SOURCE = dedent("""
    from dataclasses import dataclass

    from qiskit_qnn.losses import Loss
    from qiskit_qnn.optimizers import Optimizer, Update

    class Quartic(Loss):
        def __init__(self, scale):
            self.scale = scale

        def with_gradient(self, scores, targets):
            errors = scores - targets
            return self.scale * (errors**4).sum(axis=-1), 4 * self.scale * errors**3

    @dataclass
    class Lion(Optimizer):
        decay: float

        def init(self, weights, seed):
            return {"trend": np.zeros_like(weights)}

        def update(self, state, measurements, context):
            trend = self.decay * state.optimizer["trend"] + measurements[0].gradient
            weights = state.weights - context.learning_rates(state) * np.tanh(trend)
            return Update(weights, {"trend": trend})

    model = classifier().set_params(loss=Quartic(0.5), optimizer=Lion(0.9), max_steps=3)
    model.set_params(learning_rate=lambda step: 0.1 / (1 + step), frozen="head")
    planned = model.estimate(X, y).jobs
    report(planned, [step["job_id"] for step in model.fit(X, y).history_])
""")


@pytest.mark.slow
def test_the_same_code_resumes_with_no_job_paid_twice_and_changed_code_takes_nothing(ibm_server):
    script = Script(SOURCE)
    when_waiting_for_job(ibm_server, 2, lambda: script.send(signal.SIGKILL))
    assert script.wait().status == -signal.SIGKILL
    assert len(ibm_server.jobs) == 2

    changed = Script(SOURCE.replace("np.tanh", "np.sign")).wait()
    assert changed.reports == [[4, ["job2", "job3", "job4"]]], changed.printed
    resumed = Script("# A comment was added, which moved every line.\n" + SOURCE).wait()
    assert resumed.reports == [[4, ["job0", "job1", "job6"]]], resumed.printed
    assert_paid_once(ibm_server, 8)
