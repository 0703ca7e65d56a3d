import copy
import io
import weakref

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qiskit_qnn import QNN, ProbabilityQNN
from qiskit_qnn.errors import BudgetError
from tests.support.paid import assert_paid_once
from tests.support.reference import random_case, textbook_case

torch = pytest.importorskip("torch")
from torch import func  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from qiskit_qnn.torch import QuantumLayer  # noqa: E402

CASE = textbook_case(2, 1)._replace(observables=["IZ", "ZZ"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer_on(backend="exact", **options):
    return QuantumLayer(CASE.qnn(backend, **options)).double()


def draw(*shape):
    return torch.rand(shape, dtype=torch.float64).add(0.2).requires_grad_()


def as_function(layer):
    return lambda x, w: func.functional_call(layer, {"weight": w}, (x,))


def gradients(layer, x):
    return torch.autograd.grad(layer(x).square().sum(), (x, layer.weight))


def amplitudes(backend="exact"):
    encoding, ansatz = raw_feature_vector(4), real_amplitudes(2, reps=1)
    parts = {"input_params": encoding.parameters, "weight_params": ansatz.parameters}
    return QNN(circuit=encoding.compose(ansatz), **parts, backend=backend)


def probabilities():
    parts = {"circuit": CASE.circuit, "input_params": CASE.inputs, "weight_params": CASE.weights}
    return ProbabilityQNN(
        **parts, interpret=lambda n: divmod(n, 2), output_shape=(2, 2), sparse=True, backend="exact"
    )


def nonlinear():
    return random_case(np.random.default_rng(0), 3, ["u", "cu", "rzz", "u"]).qnn()


@pytest.mark.parametrize("network", [CASE.qnn, nonlinear, probabilities, amplitudes])
@pytest.mark.parametrize("leading", [(), (2, 2)])
def test_gradcheck(network, leading):
    qnn = network()
    x, w = draw(*leading, qnn.num_inputs), draw(qnn.num_weights)
    function = as_function(QuantumLayer(qnn))
    expected = qnn.vjp(x.detach().reshape(-1, qnn.num_inputs), w.detach())[0]
    assert_close(function(x, w), torch.tensor(expected).reshape(leading + qnn.output_shape))
    assert torch.autograd.gradcheck(function, (x, w))
    assert torch.autograd.gradcheck(function, (x.detach(), w))
    assert torch.autograd.gradcheck(function, (x, w.detach()))


def test_complex_amplitudes():
    x = torch.randn(2, 4, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(as_function(QuantumLayer(amplitudes())), (x, draw(4)))
    layer = QuantumLayer(amplitudes("sampled"))
    assert layer(x).dtype == torch.float64
    assert layer.qnn.usage == layer.estimate(x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_outputs_have_the_inputs_dtype(dtype):
    layer, x = QuantumLayer(CASE.qnn()), draw(3, 2).detach().to(dtype).requires_grad_()
    assert_close(layer(x), layer(x.double()).to(dtype))
    assert [g.dtype for g in gradients(layer, x)] == [dtype, torch.float32]


def test_under_autocast():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(3, 2), QuantumLayer(CASE.qnn())),
        torch.rand(4, 3),
    )
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with torch.autocast("cpu"):
        outputs = model(x)
    assert outputs.dtype == torch.bfloat16
    actual = torch.autograd.grad(outputs.sum(), list(model.parameters()))
    assert_close(actual, expected, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("backend", ["exact", "sampled"])
def test_an_empty_batch_takes_no_job(backend):
    layer, x = layer_on(backend), draw(3, 0, 2)
    assert layer(x).shape == (3, 0, 2)
    assert_close(gradients(layer, x), (x, 0 * layer.weight))
    assert layer.qnn.usage.jobs == 0


def test_a_circuit_without_inputs_or_without_weights():
    circuit = real_amplitudes(2, reps=1)
    state = QuantumLayer(QNN(circuit=circuit, weight_params=circuit.parameters, backend="exact"))
    assert torch.autograd.gradcheck(as_function(state), (None, draw(4)))
    fixed = QuantumLayer(QNN(circuit=circuit, input_params=circuit.parameters, backend="exact"))
    assert torch.autograd.gradcheck(fixed, draw(2, 4))


def test_only_the_derivatives_that_autograd_wants_are_paid_for():
    circuits, x, exact = {}, draw(3, 2), layer_on()
    for wanted in [(), (0,), (1,), (0, 1)]:
        layer = layer_on("sampled", shots=10**5, seed=0)
        layer.load_state_dict(exact.state_dict())
        leaves = x.detach().requires_grad_(0 in wanted), layer.weight.requires_grad_(1 in wanted)
        estimate, loss = layer.estimate(leaves[0]), layer(leaves[0]).square().sum()
        for leaf in wanted:
            (actual,) = torch.autograd.grad(loss, leaves[leaf], retain_graph=True)
            assert_close(actual, gradients(exact, x)[leaf], atol=0.04, rtol=0)
        assert layer.qnn.usage == estimate
        assert estimate.jobs == 1
        circuits[wanted] = estimate.circuits
    assert circuits[()] < circuits[(0,)] < circuits[(1,)] <= circuits[0, 1]
    for mode in (torch.no_grad, torch.inference_mode):
        layer = layer_on("sampled")
        with mode():
            assert not layer(x).requires_grad
            assert layer.qnn.usage == layer.estimate(x)
        assert layer.qnn.usage.circuits == circuits[()]


def test_one_layer_twice_in_a_graph_with_an_activation_in_place():
    function = as_function(layer_on())
    twice = lambda x, w: function(function(x, w).tanh_(), w) * function(2 * x, w)  # noqa: E731
    assert torch.autograd.gradcheck(twice, (draw(2, 2), draw(6)))


def test_a_change_in_place_or_a_freed_graph_raises_as_for_any_layer():
    layer, x = layer_on(), draw(3, 2)
    loss = layer(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    for changed in (x, layer.weight):
        loss = layer(x).sum()
        changed.detach().add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_a_loss_that_is_kept_holds_no_states():
    outputs = layer_on()(draw(3, 2))
    pullback = weakref.ref(outputs.grad_fn.use.pullback)
    outputs.sum().backward()
    assert pullback() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_second_derivative_raises():
    layer, x = layer_on(), draw(2)
    total = lambda x: layer(x).sum()  # noqa: E731
    (slope,) = torch.autograd.grad(total(x), x, create_graph=True)
    for second in (
        (total(x) + slope.square().sum()).backward,
        lambda: torch.autograd.functional.hessian(total, x),
        lambda: func.jacrev(func.grad(total))(x),
        lambda: func.hessian(total)(x),
    ):
        with pytest.raises(NotImplementedError):
            second()


def test_each_transform_of_torch_func_takes_one_job():
    layer, X, W = layer_on(), draw(3, 4, 2).detach(), draw(3, 6).detach()
    function = as_function(layer)
    slopes = func.grad(lambda x, w: function(x, w).square().sum(), (0, 1))
    jacobian = func.jacrev(function, (0, 1))
    assert_close(jacobian(X[0], W[0]), torch.autograd.functional.jacobian(function, (X[0], W[0])))
    assert_close(slopes(X, layer.weight), gradients(layer, X.clone().requires_grad_()))
    for own in (lambda x, w: (function(x, w),), slopes, jacobian, func.vmap(slopes, (0, None))):
        for axes, x, w in [((0, 0), X, W), ((1, None), X, W[0]), ((None, 1), X[0], W.T)]:
            parts = [
                [t] * 4 if a is None else t.unbind(a) for t, a in zip((x, w), axes, strict=True)
            ]
            expected = tuple(map(torch.stack, zip(*map(own, *parts), strict=True)))
            jobs = layer.qnn.usage.jobs
            assert_close(func.vmap(own, axes)(x, w), expected)
            assert layer.qnn.usage.jobs == jobs + 1


def test_autograd_through_a_transform():
    layer, x = layer_on(), draw(3, 2)
    expected = gradients(layer, x)
    assert_close(
        torch.autograd.grad(func.vmap(layer)(x).square().sum(), (x, layer.weight)), expected
    )
    # Inside, x seems to need no gradient.
    outputs, _ = func.vjp(lambda w: as_function(layer)(1 * x, w), layer.weight.detach())
    assert_close(torch.autograd.grad(outputs.square().sum(), x)[0], expected[0])


@pytest.mark.parametrize("backend", ["exact", pytest.param("fake_manila", marks=pytest.mark.slow)])
def test_copies_are_whole_and_apart(backend):
    entry = {"kind": "native", "sampling": True, "device": backend}
    layer, x, file = (
        layer_on(backend if backend == "exact" else entry, seed=0),
        draw(3, 2),
        io.BytesIO(),
    )
    gradients(layer, x)
    assert list(layer.state_dict()) == ["weight"]
    torch.save(layer, file)
    file.seek(0)
    twins = copy.deepcopy(layer), torch.load(file, weights_only=False)
    expected = gradients(layer, x)
    layer.reset_parameters()
    for twin in twins:
        assert_close(
            gradients(twin, x), expected, atol=1e-12 if backend == "exact" else 0.4, rtol=0
        )


def test_initial_weights_are_copied():
    for weights in (np.ones((2, 3)), torch.ones(6), [1] * 6):
        layer = QuantumLayer(CASE.qnn(), weights)
        assert_close(layer.weight.detach(), torch.ones(6))
        layer.reset_parameters()
        assert np.all(np.asarray(weights) == 1)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not QuantumCircuit"):
        QuantumLayer(QuantumCircuit(1))
    with pytest.raises(ValueError, match="6 weights, not 2"):
        QuantumLayer(CASE.qnn(), [1, 2])
    with pytest.raises(ValueError, match=r"\(\*, 2\), not \(2, 3\)"):
        layer_on()(draw(2, 3))
    for inputs in (np.ones(2), torch.tensor([1, 2])):
        with pytest.raises(TypeError, match="floating-point tensor"):
            layer_on()(inputs)


@pytest.mark.slow
def test_inside_torch_compile():
    layer, x = layer_on(), draw(3, 2)
    model = torch.nn.Sequential(torch.nn.Tanh(), layer, torch.nn.Softmax(-1))
    compiled = torch.compile(model, backend="aot_eager")
    actual, expected = (
        torch.autograd.grad(own(x).square().sum(), (x, layer.weight)) for own in (compiled, model)
    )
    assert_close(actual, expected)
    assert layer.qnn.usage.jobs == 2


@pytest.mark.slow
def test_a_step_on_a_device_is_one_job_under_the_cap(ibm_server):
    layer, x = layer_on({"kind": "ibm", "max_qpu_seconds": 30}, shots=32), draw(2, 2, 2)
    estimate = layer.estimate(x)
    assert (estimate.jobs, len(ibm_server.jobs)) == (1, 0)
    loss = layer(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert layer.qnn.usage.shots == estimate.shots
    assert_paid_once(ibm_server, 1)
    # The outputs of so many rows would fit under the cap, but their shifts wouldn't.
    many = draw(1500, 2)
    assert layer.qnn.estimate(len(many)).qpu_seconds < 20
    with pytest.raises(BudgetError):
        copy.deepcopy(layer)(many)
    assert len(ibm_server.jobs) == 1
