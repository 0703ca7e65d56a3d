"""Choosing how to simulate a wide program by the memory it needs, and refusing one too wide."""

from qiskit_qnn.backends.memory import require_memory, usable_bytes
from qiskit_qnn.backends.native.cones import AMPLITUDE_BYTES, cone_programs, state_bits
from qiskit_qnn.backends.native.window_plan import plan_window
from qiskit_qnn.circuits.bonds import best_order, bond_bits, links_of
from qiskit_qnn.circuits.cones import letters_of, light_cones
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.shifts import measure_in_z

# A smaller state is simulated sooner than Aer has read a circuit.
_LEAST_BITS_FOR_AER = 20
# A state with this many more bits than a window takes about as long as a row's shots from it.
_BITS_FOR_WINDOWS = 14
# A gate on a bond of dimension χ costs as much as one on this many times χ³ amplitudes.
_DECOMPOSITION_COST = 100


def fits(bits: int, vectors: int) -> bool:
    """Whether so many vectors of 2**bits amplitudes fit in memory."""
    return vectors * AMPLITUDE_BYTES << bits <= usable_bytes()


def exact_vectors(program: Program) -> int:
    """How many vectors ``exact`` holds: the state, and its adjoint if it differentiates."""
    return 2 if program.trainable else 1


def require_cones_fit(program: Program, backend: str) -> None:
    """Raise ``TooWideError`` unless every light cone fits in memory."""
    if not fits(program.n_qubits, exact_vectors(program)):
        needs = {
            exact_vectors(cone) * AMPLITUDE_BYTES << state_bits(cone): cone.n_qubits
            for cone in cone_programs(program)
        }
        require_memory(*max(needs.items()), backend, _widest_cone(program))


def require_state_fits(program: Program, backend: str) -> None:
    """Raise ``TooWideError`` unless the whole state fits in memory, with a bin for each outcome."""
    needed = (exact_vectors(program) + 1) * AMPLITUDE_BYTES << state_bits(program)
    cause = (
        "Exact probabilities need the joint state of all the qubits that are read. "
        "backend='sampled' takes shots of far wider circuits, if they are shallow."
    )
    require_memory(needed, program.n_qubits, backend, cause)


def suits_whole_state(program: Program) -> bool:
    """Whether the whole state gives a row's shots sooner than a sliding window for each would."""
    bits = state_bits(program)
    return fits(bits, 2) and bits <= plan_window(program).n_qubits + _BITS_FOR_WINDOWS


def needs_matrix_products(program: Program, backend: str) -> bool:
    """Whether Aer's matrix product states should take this program's shots.

    Raises ``TooWideError`` if neither they, the whole state nor a sliding window fit in memory.
    """
    if program.n_qubits < _LEAST_BITS_FOR_AER and fits(program.n_qubits, 2):
        return False
    in_z = measure_in_z(program).program
    # The whole state comes with its probabilities.
    needed = AMPLITUDE_BYTES * min(2 << state_bits(in_z), 1 << plan_window(in_z).n_qubits)
    links = links_of(program)
    bond = 1 << bond_bits(best_order(program.n_qubits, links), links)
    if program.n_qubits * 2 * bond**2 * AMPLITUDE_BYTES <= usable_bytes():
        aers_work = max(1 << _LEAST_BITS_FOR_AER, _DECOMPOSITION_COST * bond**3)
        if needed > min(AMPLITUDE_BYTES * aers_work, usable_bytes()):
            return True
    if needed > usable_bytes():
        require_memory(needed, program.n_qubits, backend, _widest_cone(program))
    return False


def _widest_cone(program: Program) -> str:
    """Two sentences for an error, which name the widest light cone and how to narrow it."""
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
