"""Applying an entry's error rates or noise model, in the same way on both simulators."""

from collections.abc import Callable, Sequence

from qiskit_qnn.backends.entries import SimulatorEntry
from qiskit_qnn.backends.protocol import Backend
from qiskit_qnn.backends.sampling import Sampler
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.lowering import Lowered
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.written import with_pauses

#: For each qubit that is measured, the chances that a 0 and a 1 are misread.
Misreads = Sequence[tuple[float, float]]


def lowered_for(backend: Backend, lowered: Lowered) -> Lowered:
    """Choose the pruned or the unpruned lowering of a circuit for this backend.

    Noise can make a rotation matter that no ideal output depends on. So none is pruned under a
    noise model, or on a device if the circuit has barriers or delays, during which a qubit may
    relax.
    """
    entry = getattr(backend, "entry", None)
    has_model = isinstance(entry, SimulatorEntry) and entry.given_noise_model is not None
    source = lowered.program.source
    pauses_on_device = backend.is_device and source is not None and source.has_pauses
    return lowered.unpruned if has_model or pauses_on_device else lowered


def compile_with_noise(
    program: Program, entry: SimulatorEntry, sampler: Callable[[Program, Misreads], Sampler]
) -> ShiftEvaluator:
    """Compile a program under the entry's noise.

    ``sampler`` gets the program in Z with any noise model written in, and adds depolarising itself.
    """
    if entry.given_noise_model is None:
        misreads = [(entry.readout_error, entry.readout_error)] * len(program.measured)
        program = with_pauses(program) if entry.depolarizing_error else program
        return ShiftEvaluator(program, lambda in_z: sampler(in_z, misreads))

    from qiskit_qnn.backends.noise_models import ModelNoise

    noise = ModelNoise(entry.given_noise_model)
    written = noise.written_into(program)
    return ShiftEvaluator(
        written, lambda in_z: sampler(noise.with_readout(written, in_z), noise.misreads(in_z))
    )
