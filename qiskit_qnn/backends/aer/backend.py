"""Choosing the fastest way to run a program on Aer that keeps its statistics right."""

from functools import partial

from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error

from qiskit_qnn.backends.aer.runner import ProbabilitySampler, ShotSampler
from qiskit_qnn.backends.aer.templates import CircuitSize, fused
from qiskit_qnn.backends.config import AerEntry
from qiskit_qnn.backends.noise import Misreads, compile_with_noise
from qiskit_qnn.backends.protocol import Backend, Evaluator, Sampler
from qiskit_qnn.circuits.bonds import best_order, reordered
from qiskit_qnn.circuits.program import Channel, Program
from qiskit_qnn.runs.run import Run

# Past these, real shots cost less than all the probabilities, or than a density matrix.
_MAX_SAVED_BITS = 10
_MAX_DENSITY_QUBITS = 8
# So few qubits are never a matrix product state unless asked, and their order doesn't matter.
_MAX_NARROW_QUBITS = 12


class AerBackend(Backend):
    """The ``aer`` kind of backend: shots from Qiskit Aer, with or without noise."""

    entry: AerEntry

    def __init__(self, name: str, entry: AerEntry) -> None:
        self.name, self.entry, self.shots = name, entry, entry.shots

    def compile(self, program: Program, run: Run) -> Evaluator:
        return compile_with_noise(program, self.entry, self.sampler)

    def sampler(self, program: Program, misreads: Misreads) -> Sampler:
        """Build the sampler of a program in Z, into which any noise model has been written."""
        if program.n_qubits > _MAX_NARROW_QUBITS:
            program, misreads = _in_best_order(program, misreads)
        rate, options = self.entry.depolarizing_error, dict(self.entry.options)
        asked, template = options.pop("method", "automatic"), fused(program)
        options.pop("noise_model", None)
        size = CircuitSize.of(template.circuit)
        has_channels = any(isinstance(step, Channel) for step in program.steps)
        method = asked
        if asked == "automatic":
            is_small = size.n_qubits <= _MAX_DENSITY_QUBITS
            method = "density_matrix" if (rate or has_channels) and is_small else size.pure_method()
        size.require_fit(method, self.name, is_chosen=method == asked)
        seconds = partial(size.seconds, method, has_gate_noise=bool(rate or has_channels))

        exact_methods = ["density_matrix"] + ["statevector"] * (not (rate or has_channels))
        saves = method in exact_methods and len(program.measured) <= _MAX_SAVED_BITS
        noise = _noise(rate, {} if saves else dict(zip(program.measured, misreads, strict=True)))
        options["runtime_parameter_bind_enable"] = saves
        simulator = AerSimulator(method=method, noise_model=noise, **options)
        if saves:
            return ProbabilitySampler(program, template, simulator, seconds, misreads)
        return ShotSampler(program, template, simulator, seconds)


def _in_best_order(program: Program, misreads: Misreads) -> tuple[Program, Misreads]:
    """Renumber the qubits to keep a matrix product state small. Each keeps its readout error."""
    order, misreads_of = best_order(program), dict(zip(program.measured, misreads, strict=True))
    return reordered(program, order), [misreads_of[q] for q in order if q in misreads_of]


def _noise(depolarizing: float, misreads: dict[int, tuple[float, float]]) -> NoiseModel | None:
    """Aer's model of readout errors and of the entry's depolarising rate, or None if ideal.

    The rate follows each entangler, and a tenth of it each run of one-qubit gates.
    """
    noise = NoiseModel(basis_gates=["u", "cx", "cz"])
    if depolarizing:
        noise.add_all_qubit_quantum_error(depolarizing_error(depolarizing, 2), ["cx", "cz"])
        noise.add_all_qubit_quantum_error(depolarizing_error(depolarizing / 10, 1), ["u"])
    for qubit, (up, down) in misreads.items():
        noise.add_readout_error(ReadoutError([[1 - up, up], [down, 1 - down]]), [qubit])
    return None if noise.is_ideal() else noise
