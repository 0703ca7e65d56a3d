"""The ``native`` kind with ``processor = "cuda"``. This module imports without the extra."""

from qiskit_qnn.backends.config import NativeEntry
from qiskit_qnn.backends.native.backend import NativeBackend
from qiskit_qnn.backends.native.cuda.card import current_card
from qiskit_qnn.backends.protocol import Backend, Evaluator
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.run import Run


class CudaBackend(NativeBackend):
    """Exact values with adjoint gradients on a GPU, as on ``gpu``."""

    def compile(self, program: Program, run: Run) -> Evaluator:
        current_card()  # Its error says what is missing, which that of the import would not.
        from qiskit_qnn.backends.native.cuda.kernel import CudaKernel, SingleCudaKernel

        kernel_type = CudaKernel if self.entry.precision == "double" else SingleCudaKernel
        return NativeBackend(self.name, self.entry, kernel_type).compile(program, run)


def for_cuda_tensors(backend: Backend) -> CudaBackend | None:
    """Give the backend on which CUDA tensors stay on their card, or None if they must leave it.

    An exact entry follows them there, unless it names the CPU as its processor.
    """
    entry = backend.entry
    if not isinstance(entry, NativeEntry) or entry.sampling:
        return None
    if entry.processor == "cpu" and "processor" in entry.model_fields_set:
        return None
    return CudaBackend(backend.name, entry)
