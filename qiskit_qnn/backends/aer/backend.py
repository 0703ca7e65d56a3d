"""Choosing the fastest way to run a program on Aer that keeps its statistics right."""

from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error

from qiskit_qnn.backends.aer.samplers import ProbabilitySampler, ShotSampler
from qiskit_qnn.backends.aer.templates import fused, in_noisy_gates
from qiskit_qnn.backends.entries import AerEntry
from qiskit_qnn.backends.memory import require_memory
from qiskit_qnn.backends.protocol import Backend, Evaluator
from qiskit_qnn.backends.sampling import Sampler
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.run import Run

# Past these, real shots cost less than all the probabilities, or than a density matrix.
_MAX_SAVED_BITS = 10
_MAX_DENSITY_QUBITS = 8


class AerBackend(Backend):
    entry: AerEntry

    def __init__(self, name: str, entry: AerEntry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    def compile(self, program: Program, run: Run) -> Evaluator:
        return ShiftEvaluator(program, self.sampler)

    def sampler(self, program: Program) -> Sampler:
        entry, options = self.entry, dict(self.entry.options)
        method = options.pop("method", "automatic")
        own_noise = options.pop("noise_model", entry.noise_model)
        if method == "automatic" and own_noise is None:
            mixed = entry.depolarizing_error and program.n_qubits <= _MAX_DENSITY_QUBITS
            method = "density_matrix" if mixed else "statevector"

        amplitudes = 2**program.n_qubits
        if method == "density_matrix":
            amplitudes *= amplitudes
        if method in ("matrix_product_state", "tensor_network"):
            amplitudes = min(amplitudes, 2**12)  # Their size follows entanglement, not width.
        require_memory(16 * amplitudes, program.n_qubits, self.name)

        def simulator(noise: NoiseModel | None, *, bind_at_runtime: bool) -> AerSimulator:
            chosen = {**options, "runtime_parameter_bind_enable": bind_at_runtime}
            return AerSimulator(method=method, noise_model=noise, **chosen)

        if own_noise is not None:
            template = in_noisy_gates(program, own_noise)
            return ShotSampler(
                program, template, simulator(own_noise, bind_at_runtime=False), amplitudes
            )
        exact_methods = ["density_matrix"] + ["statevector"] * (not entry.depolarizing_error)
        if method in exact_methods and len(program.measured) <= _MAX_SAVED_BITS:
            saving = simulator(_simple_noise(entry.depolarizing_error, 0), bind_at_runtime=True)
            return ProbabilitySampler(
                program, fused(program), saving, amplitudes, entry.readout_error
            )
        noise = _simple_noise(entry.depolarizing_error, entry.readout_error)
        return ShotSampler(
            program, fused(program), simulator(noise, bind_at_runtime=False), amplitudes
        )


def _simple_noise(depolarizing: float, readout: float) -> NoiseModel | None:
    """Depolarising after each entangler, and a tenth of it after each run of one-qubit gates."""
    noise = NoiseModel(basis_gates=["u", "cx", "cz"])
    if depolarizing:
        noise.add_all_qubit_quantum_error(depolarizing_error(depolarizing, 2), ["cx", "cz"])
        noise.add_all_qubit_quantum_error(depolarizing_error(depolarizing / 10, 1), ["u"])
    if readout:
        flips = [[1 - readout, readout], [readout, 1 - readout]]
        noise.add_all_qubit_readout_error(ReadoutError(flips))
    return None if noise.is_ideal() else noise
