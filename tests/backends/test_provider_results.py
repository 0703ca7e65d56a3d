"""Other providers' results come in many forms, and their devices have limits."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from qiskit.result import Result
from qiskit_aer import AerSimulator

from qiskit_qnn.backends.protocol import Request
from qiskit_qnn.backends.providers.device import (
    ReadingError,
    known_states,
    read_shots,
    require_states,
)
from qiskit_qnn.errors import JobError
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.run import Run
from tests.backends.test_provider import Vendor, provider
from tests.support.paid import PROGRAM, estimate, train

FORMS = {
    "hexadecimal": lambda words: {"memory": [hex(int(word, 2)) for word in words]},
    "binary": lambda words: {"memory": words},
    "registers": lambda words: {"memory": [f"{word[:1]} {word[1:]}" for word in words]},
    "unpadded": lambda words: {"memory": [bin(int(word, 2)) for word in words]},
    "binary counts": lambda words: {"counts": Counter(words), "memory": None},
    "hexadecimal counts": lambda words: {"counts": Counter(hex(int(w, 2)) for w in words)},
}
WRONG_FORMS = {
    "reversed": lambda words: {"memory": [word[::-1] for word in words]},
    "zeros": lambda words: {"memory": ["0x0"] * len(words)},
    "inverted": lambda words: {"memory": [w.translate({48: 49, 49: 48}) for w in words]},
    "nothing": lambda words: {},
    "too wide": lambda words: {"memory": ["1" + word for word in words]},
    "not bits": lambda words: {"memory": ["up"] * len(words)},
}


class Speaking(Vendor):
    """It gives its results in the form that it is told to, and keeps the size of each job."""

    def __init__(self, form, max_circuits=None):
        super().__init__()
        self.form, self.max_circuits, self.sizes = form, max_circuits, []

    def run(self, circuits, shots, **options):
        self.sizes.append((len(circuits), shots))
        true = AerSimulator().run(circuits, shots=shots, memory=True).result()
        data = [(FORMS | WRONG_FORMS)[self.form](true.get_memory(i)) for i in range(len(circuits))]
        results = [{"shots": shots, "success": True, "data": own} for own in data]
        result = Result.from_dict({**true.to_dict(), "results": results})
        return SimpleNamespace(result=lambda: result)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [2, 9, 70])
def test_every_form_is_read_at_any_width(form, width):
    rng = np.random.default_rng(0)
    bits = rng.random((20, width)) < 0.5
    words = ["".join(str(int(bit)) for bit in shot[::-1]) for shot in bits]
    read = read_shots(FORMS[form](words), 20, width, rng)
    order = sorted if "counts" in form else list
    assert order(read.tolist()) == order(bits.tolist())


@pytest.mark.parametrize("total", [996, 1000, 1004])
def test_counts_are_shuffled_and_need_not_add_up(total):
    counts = {"counts": {"0": total // 2, "1": total // 2}}
    bits = read_shots(counts, 1000, 1, np.random.default_rng(0))
    assert bits.shape == (1000, 1)
    assert bits[:400].mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 15])
def test_the_known_states_show_any_two_bits_swapped_and_any_bit_stuck(width):
    states = known_states(width, 8)
    assert len(np.unique(states, axis=1).T) == width
    assert states.any(axis=0).all()
    assert not states.all(axis=0).any()
    bits = states[:, None].repeat(8, axis=1)
    require_states(bits ^ (np.random.default_rng(0).random(bits.shape) < 0.3), states)
    with pytest.raises(ReadingError, match="known state"):
        require_states(~bits, states)


@pytest.mark.parametrize("form", ["binary", "binary counts"])
def test_values_are_right_and_the_check_is_in_the_first_job_and_the_estimate(form):
    device = Speaking(form)
    backend = provider(device, readout_correction=False)
    planned = estimate(backend, 2)
    train(backend, range(2))
    (first, shots), (second, _) = device.sizes
    assert first > second
    assert (planned.jobs, planned.circuits) == (2, first + second)
    assert planned.shots == (first + second) * shots == Ledger("vendor").spent()


@pytest.mark.parametrize("form", WRONG_FORMS)
def test_a_wrong_reading_stops_the_first_job(form):
    device = Speaking(form)
    with pytest.raises(JobError, match="results of vendor can't be trusted"):
        train(provider(device, readout_correction=False), range(2))
    assert len(device.sizes) == 1


@pytest.mark.parametrize(("most", "zne"), [(1, None), (5, None), (5, [1, 3])])
def test_limits_on_circuits_and_shots_are_kept_and_estimated(most, zne):
    device = Speaking("binary", most)
    device.options.set_validator("shots", (20, 50))
    evaluator = provider(device, readout_correction=False, zne=zne).compile(PROGRAM, Run())
    requests = [Request(3, 1, 4, 120), Request(2, 0, 0, 4)]
    planned = evaluator.estimate(requests)
    for request in requests:
        evaluator.evaluate(np.ones((request.rows, 2)), request, np.random.default_rng(0))
    assert all(circuits <= most and 20 <= shots <= 50 for circuits, shots in device.sizes)
    assert (planned.jobs, planned.shots) == (len(device.sizes), np.prod(device.sizes, 1).sum())


def test_a_result_is_kept_when_the_calibration_drifts_and_a_dead_coupler_is_left(caplog):
    device = Speaking("binary")
    backend = provider(device, readout_correction=False, max_copies=1)
    (tile,) = backend.compile(PROGRAM, Run()).sampler.tiles
    train(backend, [0])
    for pair in (tile, tile[::-1]):
        device.target["cx"][pair].error = 1.0
        device.target.update_instruction_properties("cx", pair, device.target["cx"][pair])
    train(backend, [0, 1])
    train(backend, [0, 1])
    assert len(device.sizes) == 2
    assert caplog.text.count(f"coupler {min(tile)}-{max(tile)} has gone bad") == 1
