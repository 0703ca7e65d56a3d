"""The ``native`` kind without noise: choosing how to simulate a program, or refusing it."""

from functools import lru_cache

from qiskit_qnn.backends.config import AerEntry, NativeEntry
from qiskit_qnn.backends.memory import AMPLITUDE_BYTES, require_memory, usable_bytes
from qiskit_qnn.backends.native.cpu.kernel import CpuKernel
from qiskit_qnn.backends.native.exact import AdjointEvaluator, ConeEvaluator, cone_programs
from qiskit_qnn.backends.native.kernel import NARROW_QUBITS, Kernel, fits
from qiskit_qnn.backends.native.schedule import state_bits
from qiskit_qnn.backends.native.shots import NativeSampler, streamed
from qiskit_qnn.backends.protocol import Backend, Evaluator
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.bonds import best_order, bond_bits, links_of
from qiskit_qnn.circuits.cones import letters_of, light_cones
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.shifts import measure_in_z
from qiskit_qnn.runs.run import Run

# What cones must save on a row, to pay for more calls and for the loss of a compiled fit.
_CYCLES_TO_SPLIT = 6000
# A smaller state is simulated sooner than Aer has read a circuit.
_LEAST_BITS_FOR_AER = 20
# A gate on a bond of dimension χ costs as much as one on this many times χ³ amplitudes.
_DECOMPOSITION_COST = 100


class NativeBackend(Backend):
    """Exact values with adjoint gradients, as on ``exact``, or shots, as on ``sampled``."""

    entry: NativeEntry
    loads_states = True

    def __init__(
        self, name: str, entry: NativeEntry, kernel_type: type[Kernel] = CpuKernel
    ) -> None:
        self.name, self.entry, self._kernel_type = name, entry, kernel_type
        self.shots = entry.shots
        self.has_shot_noise = self.is_costly = entry.sampling

    def compile(self, program: Program, run: Run) -> Evaluator:
        threads, kernel_type = self.entry.threads, self._kernel_type
        if program.loaded:
            needed = 2 * kernel_type.amplitude_bytes << state_bits(program)
            require_memory(needed, program.n_qubits, self.name, room=kernel_type.room())
        elif not self.has_shot_noise:
            require = _require_state_fits if program.bins else _require_cones_fit
            require(program, self.name, kernel_type)
        if not self.has_shot_noise:
            return _compile_exact(program, threads, kernel_type)
        if not program.loaded and _needs_matrix_products(program, threads, self.name):
            from qiskit_qnn.backends.aer import AerBackend

            options = {"method": "matrix_product_state", "max_parallel_threads": threads or 0}
            return AerBackend(self.name, AerEntry(options=options)).compile(program, run)
        return _compile_sampled(program, threads, kernel_type)


# Evaluators hold nothing that changes, so the fits of a grid share them.
@lru_cache(maxsize=128)
def _compile_sampled(program: Program, threads: int | None, kernel_type: type[Kernel]) -> Evaluator:
    return ShiftEvaluator(program, lambda in_z: NativeSampler(in_z, threads, kernel_type))


@lru_cache(maxsize=128)
def _compile_exact(program: Program, threads: int | None, kernel_type: type[Kernel]) -> Evaluator:
    """Build an evaluator of the whole circuit or of its light cones, whichever is less work."""
    # A bin depends on all of an outcome's bits together, and a loaded state links its qubits,
    # so their cones can't be taken apart.
    if program.n_qubits <= NARROW_QUBITS or program.bins or program.loaded:
        return AdjointEvaluator(program, threads, kernel_type)
    cones, bits = ConeEvaluator(program, threads, kernel_type), state_bits(program)
    most_cycles = cones.cycles + _CYCLES_TO_SPLIT + len(cones.cones) * kernel_type.call_cycles
    if 1 << bits > most_cycles or not fits(bits, _exact_vectors(program), kernel_type):
        return cones
    whole = AdjointEvaluator(program, threads, kernel_type)
    return whole if whole.cycles <= most_cycles else cones


def _exact_vectors(program: Program) -> int:
    """Count the vectors that ``exact`` holds: the state, and its adjoint if it differentiates."""
    return 2 if program.trainable else 1


def _require_cones_fit(program: Program, backend: str, kernel_type: type[Kernel]) -> None:
    """Raise ``TooWideError`` unless every light cone fits in memory."""
    if not fits(program.n_qubits, _exact_vectors(program), kernel_type):
        needs = {
            _exact_vectors(cone) * kernel_type.amplitude_bytes << state_bits(cone): cone.n_qubits
            for cone in cone_programs(program)
        }
        require_memory(*max(needs.items()), backend, _widest_cone(program), kernel_type.room())


def _require_state_fits(program: Program, backend: str, kernel_type: type[Kernel]) -> None:
    """Raise ``TooWideError`` unless the whole state fits in memory, with a bin for each outcome."""
    needed = (_exact_vectors(program) + 1) * kernel_type.amplitude_bytes << state_bits(program)
    cause = (
        "Exact probabilities need the joint state of all the qubits that are read. "
        "backend='sampled' takes shots of far wider circuits, if they are shallow."
    )
    require_memory(needed, program.n_qubits, backend, cause, kernel_type.room())


def _needs_matrix_products(program: Program, threads: int | None, backend: str) -> bool:
    """Say whether Aer's matrix product states should take this program's shots.

    Raises ``TooWideError`` if neither they, the whole state nor a streamed one fit in memory.
    """
    if program.n_qubits < _LEAST_BITS_FOR_AER and fits(program.n_qubits, 2):
        return False
    in_z = measure_in_z(program).program
    # The whole state comes with its probabilities.
    whole, wide = 2 << state_bits(in_z), streamed(in_z, threads).simulator
    needed = min(AMPLITUDE_BYTES * whole, wide.needed_bytes)
    links = links_of(program)
    bond = 1 << bond_bits(best_order(program.n_qubits, links), links)
    if program.n_qubits * 2 * bond**2 * AMPLITUDE_BYTES <= usable_bytes():
        aers_work = max(1 << _LEAST_BITS_FOR_AER, _DECOMPOSITION_COST * bond**3)
        if min(whole, 1 << wide.width) > aers_work or needed > usable_bytes():
            return True
    if needed > usable_bytes():
        require_memory(needed, program.n_qubits, backend, _widest_cone(program))
    return False


def _widest_cone(program: Program) -> str:
    """Write an error's two sentences that name the widest light cone and how to narrow it."""
    widths = [len(cone.qubits) for cone in light_cones(program)]
    wires = program.wires or range(program.n_qubits)
    term = program.terms[widths.index(max(widths))]
    names = [f"{letter}{wires[qubit]}" for qubit, letter in letters_of(term)]
    name = " ".join(names if len(names) <= 4 else [*names[:2], "…", names[-1]])
    return (
        f"The widest light cone is that of the term {name}, which sees {max(widths)} qubits. Fewer "
        "layers, gates between neighbours only (ansatz='linear') and observables on few qubits "
        "keep the cones narrow."
    )
