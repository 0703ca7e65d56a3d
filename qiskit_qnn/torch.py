"""``QuantumLayer``: a network as a PyTorch module. It needs the extra ``torch``."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qiskit_qnn.backends.protocol import Backend, Usage
from qiskit_qnn.networks.base import BaseNetwork, By, Gradients

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    error.add_note("QuantumLayer needs PyTorch: pip install torch")
    raise

__all__ = ["QuantumLayer"]

_TensorGradients = tuple[Tensor | None, Tensor | None]
#: The axis of each argument that ``vmap`` maps over, if any.
_Axes = tuple[int | None, ...]


class QuantumLayer(torch.nn.Module):
    """A ``QNN`` or a ``ProbabilityQNN`` as a layer of a PyTorch model, on any backend.

    Like ``nn.Linear``, it maps inputs of the shape (*, num_inputs) to outputs of the shape
    (*, *output_shape), with the inputs' dtype and device. A forward and backward pass together
    take one backend call, which holds only the derivatives that autograd will ask for.

    Parameters
    ----------
    qnn : QNN or ProbabilityQNN
        The circuit and its backend. Its ``input_gradients`` and ``sparse`` are ignored.
    initial_weights : array-like or Tensor of shape (num_weights,), optional
        By default, PyTorch's generator draws them from -1 to 1. A floating-point tensor keeps its
        dtype and device, and anything else gets PyTorch's defaults.

    Attributes
    ----------
    weight : torch.nn.Parameter of shape (num_weights,)
        The circuit's weights, in the order of its ``weight_params``.
    qnn : QNN or ProbabilityQNN
        The network. Its ``usage`` counts what the layer has spent.

    Examples
    --------
    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> from qiskit_qnn import QNN
    >>> x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    >>> _ = circuit.rx(w * x, 0)
    >>> qnn = QNN(circuit=circuit, input_params=[x], weight_params=[w], backend="exact")
    >>> layer = QuantumLayer(qnn, initial_weights=[0.5])
    >>> layer(torch.tensor([[2.0]])).sum().backward()
    >>> layer.weight.grad  # the derivative of cos(wx) by w
    tensor([-1.6829])
    """

    def __init__(self, qnn: BaseNetwork, initial_weights: ArrayLike | Tensor | None = None) -> None:
        if not isinstance(qnn, BaseNetwork):
            raise TypeError(f"qnn must be a QNN or a ProbabilityQNN, not {type(qnn).__name__}.")
        super().__init__()
        self.qnn = qnn
        if initial_weights is None:
            self.weight = torch.nn.Parameter(torch.empty(qnn.num_weights))
            self.reset_parameters()
            return
        if isinstance(initial_weights, Tensor) and initial_weights.is_floating_point():
            weights = initial_weights.detach().clone()
        else:
            weights = torch.tensor(np.array(initial_weights), dtype=torch.get_default_dtype())
        if weights.numel() != qnn.num_weights:
            raise ValueError(f"The circuit takes {qnn.num_weights} weights, not {weights.numel()}.")
        self.weight = torch.nn.Parameter(weights.flatten())

    def reset_parameters(self) -> None:
        """Draw new weights from -1 to 1."""
        torch.nn.init.uniform_(self.weight, -1, 1)

    @torch.compiler.disable  # A job can't be traced, so compiled code stops before the layer.
    def forward(self, inputs: Tensor | None = None) -> Tensor:
        """Compute the outputs of (*, num_inputs) features. A circuit without any takes None."""
        return _Pass(self.qnn).begin(self._checked(inputs), self.weight)

    def estimate(self, inputs: Tensor | None = None) -> Usage:
        """Work out what ``layer(inputs)`` and its backward pass would spend. Nothing runs.

        Only the inputs' shape and dtype count, and whether they and the weights require gradients.
        Under ``torch.no_grad()``, this is the price of the outputs alone.
        """
        inputs = self._checked(inputs)
        by = _wanted(inputs, self.weight)._replace(is_complex=inputs.is_complex())
        return self.qnn._estimate(math.prod(inputs.shape[:-1]), by)

    def extra_repr(self) -> str:
        qnn = self.qnn
        return (
            f"num_inputs={qnn.num_inputs}, num_weights={qnn.num_weights}, "
            f"output_shape={qnn.output_shape}, backend={qnn.backend.name!r}"
        )

    def _checked(self, inputs: Tensor | None) -> Tensor:
        inputs = self.weight.new_empty(0) if inputs is None else inputs
        if not (isinstance(inputs, Tensor) and (inputs.is_floating_point() or inputs.is_complex())):
            kind = inputs.dtype if isinstance(inputs, Tensor) else type(inputs).__name__
            raise TypeError(f"The inputs must be a floating-point tensor, not {kind}.")
        if inputs.shape[-1:] != (self.qnn.num_inputs,):
            raise ValueError(
                f"The inputs must have the shape (*, {self.qnn.num_inputs}), "
                f"not {tuple(inputs.shape)}."
            )
        return inputs


def _wanted(inputs: Tensor, weights: Tensor) -> By:
    """Say which derivatives a backward pass may ask for."""
    records = torch.is_grad_enabled()
    return By(records and inputs.requires_grad, records and weights.requires_grad)


class _Pass:
    """One use of a layer, which keeps the pullback from the forward pass for the backward one.

    The inputs are (*, num_inputs). The weights are one vector, but each ``vmap`` around the layer
    puts an axis in front of both.
    """

    def __init__(self, qnn: BaseNetwork) -> None:
        self.qnn, self.by = qnn, By(inputs=False, weights=False)
        self.pullback: Callable[[Any], Gradients] | None = None

    def begin(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """Compute the outputs under autograd."""
        self.want(_wanted(inputs, weights))
        return _Forward.apply(inputs, weights, self)

    def want(self, by: By) -> None:
        """Add to the derivatives that are wanted, and forget a pullback that lacks any."""
        both = By(self.by.inputs or by.inputs, self.by.weights or by.weights)
        if both != self.by:
            self.by, self.pullback = both, None

    def outputs(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """Call the network, and keep its pullback if any derivative is wanted."""
        qnn, leading = self.qnn, inputs.shape[:-1]
        with _place_for(qnn, inputs) as place:
            X = place.array(inputs).reshape(math.prod(leading), qnn.num_inputs)
            w = place.array(weights)
            if w.ndim > 1:
                vectors, sharing, n = _grouping(inputs, weights)
                w = w.reshape(vectors, n).repeat(sharing, axis=0)
            if isinstance(place, _Gpu):
                by = self.by._replace(is_complex=inputs.is_complex())
                outputs, self.pullback = qnn._vjp_on_card(place.backend, place.card, X, w, by)
            elif any(self.by):
                outputs, self.pullback = qnn._vjp(X, w, self.by)
            else:
                outputs = BaseNetwork._forward(qnn, X, w)  # A subclass may make them sparse.
            return place.tensor(outputs.reshape((*leading, *qnn.output_shape)), like=inputs.real)

    def gradients(self, d_outputs: Tensor, inputs: Tensor, weights: Tensor) -> _TensorGradients:
        """Carry a loss's derivatives by the outputs back to the inputs and the weights."""
        if self.pullback is None:  # A transform of torch.func hid what the backward pass needs.
            self.outputs(inputs, weights)
        assert self.pullback is not None
        shape = math.prod(inputs.shape[:-1]), math.prod(self.qnn.output_shape)
        with _place_for(self.qnn, inputs) as place:
            d_X, d_w = self.pullback(place.array(d_outputs).reshape(shape))
            if d_w is not None and weights.ndim > 1:
                d_w = d_w.reshape(_grouping(inputs, weights)).sum(axis=1)
            return (
                None if d_X is None else place.tensor(d_X.reshape(inputs.shape), like=inputs),
                None if d_w is None else place.tensor(d_w.reshape(weights.shape), like=weights),
            )


class _Forward(torch.autograd.Function):
    """The outputs, as a step in autograd's graph."""

    @staticmethod
    def forward(inputs: Tensor, weights: Tensor, use: _Pass) -> Tensor:
        return use.outputs(inputs, weights)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.use = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.use.want(By(*ctx.needs_input_grad[:2]))
        gradients = _Backward.apply(d_outputs, *ctx.saved_tensors, ctx.use)
        # A pullback may hold megabytes of states, and a loss that is kept would keep them all.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.use.pullback = None
        return *gradients, None

    @staticmethod
    def vmap(info: Any, axes: _Axes, inputs: Tensor, weights: Tensor, use: _Pass) -> Any:
        return use.begin(*_mapped_first(info.batch_size, axes, inputs, weights)), 0


class _Backward(torch.autograd.Function):
    """The gradients, as a step of their own, so that differentiating them raises.

    ``once_differentiable`` would take them for constants wherever ``d_outputs`` is one.
    """

    @staticmethod
    def forward(d_outputs: Tensor, inputs: Tensor, weights: Tensor, use: _Pass) -> _TensorGradients:
        return use.gradients(d_outputs, inputs, weights)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: _TensorGradients) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("QuantumLayer has first derivatives only.")

    @staticmethod
    def vmap(
        info: Any, axes: _Axes, d_outputs: Tensor, inputs: Tensor, weights: Tensor, use: _Pass
    ) -> Any:
        apply = _Backward.apply
        if axes[1:3] != (None, None):  # The forward pass had this axis too.
            return apply(*_mapped_first(info.batch_size, axes, d_outputs, inputs, weights), use), 0
        # Only the loss differs, as in a Jacobian, so one pullback serves all.
        each = [apply(own, inputs, weights, use) for own in d_outputs.unbind(axes[0])]
        by_kind = zip(*each, strict=True)
        return tuple(None if own[0] is None else torch.stack(own) for own in by_kind), 0


# ``apply`` reads these at every call, which would otherwise be a quarter of a small step's time.
for _forward in (_Forward.forward, _Backward.forward):
    vars(_forward)["__signature__"] = inspect.signature(_forward)


def _mapped_first(size: int, axes: _Axes, *tensors: Tensor) -> list[Tensor]:
    """Move each tensor's ``vmap`` axis to the front, and give one to a tensor that has none."""
    return [
        tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=False)
    ]


def _grouping(inputs: Tensor, weights: Tensor) -> tuple[int, int, int]:
    """Count the vectors of weights, the rows of inputs that share each, and the weights in each."""
    *mapped, n_weights = weights.shape
    return math.prod(mapped), math.prod(inputs.shape[len(mapped) : -1]), n_weights


class _Host:
    """Exchanges tensors with NumPy's arrays of double precision."""

    def array(self, tensor: Tensor) -> NDArray[Any]:
        array: NDArray[Any] = tensor.cpu().to(_double(tensor)).numpy(force=True)
        return array

    def tensor(self, array: NDArray[Any], like: Tensor) -> Tensor:
        # The dtype comes first, because some devices have no double precision.
        return torch.from_numpy(array).to(like.dtype).to(like.device)


class _Gpu(NamedTuple):
    """Exchanges them with CuPy's arrays on one card. DLPack has each stream wait for the other."""

    backend: Backend
    card: Any
    device: torch.device

    def array(self, tensor: Tensor) -> Any:
        if not tensor.numel():  # It has no address to hand over.
            return self.card.xp.zeros(tuple(tensor.shape))
        # Kernels need contiguous numbers, and the pullback needs them unchanged.
        own = torch.empty(tensor.shape, dtype=_double(tensor), device=self.device)
        return self.card.xp.from_dlpack(own.copy_(tensor.detach()))

    def tensor(self, array: Any, like: Tensor) -> Tensor:
        return torch.from_dlpack(array).to(like) if array.size else like.new_zeros(array.shape)


@contextmanager
def _place_for(qnn: BaseNetwork, inputs: Tensor) -> Iterator[_Host | _Gpu]:
    """Choose the inputs' own GPU, if the backend can simulate there, and otherwise the host."""
    if _is_on_a_gpu(inputs):
        from qiskit_qnn.backends.native.cuda.backend import for_cuda_tensors  # It imports Numba.
        from qiskit_qnn.backends.native.cuda.card import using_card

        if backend := for_cuda_tensors(qnn.backend):
            with torch.cuda.device_of(inputs), using_card(inputs.device.index) as card:
                yield _Gpu(backend, card, inputs.device)
            return
    yield _Host()


def _is_on_a_gpu(tensor: Tensor) -> bool:
    """Say whether a tensor is on one of NVIDIA's. PyTorch calls AMD's "cuda" too."""
    return bool(tensor.is_cuda and torch.version.cuda)


def _double(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64
