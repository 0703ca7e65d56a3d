"""Asking one of Aer's noise models what it holds.

Aer has no public way to ask for one gate's error, or for the noise of a delay. This is the only
file that reads its private fields, and ``pyproject.toml`` bounds Aer's version for it.
"""

from typing import TYPE_CHECKING, Any

from qiskit import QuantumCircuit
from qiskit.circuit import Instruction

from qiskit_qnn.errors import ConfigError

if TYPE_CHECKING:
    from qiskit_aer.noise import NoiseModel, QuantumError, ReadoutError


class NoiseTables:
    """A noise model's errors, looked up as Aer does. A gate's key is its label or its name."""

    def __init__(self, model: "NoiseModel") -> None:
        self._model = model
        #: The errors of gates on any qubits, by key.
        self.everywhere: dict[str, QuantumError] = model._default_quantum_errors
        #: The errors of gates on certain qubits, by key and then by the qubits in order.
        self.local: dict[str, dict[tuple[int, ...], QuantumError]] = model._local_quantum_errors
        #: The readout errors of certain qubits.
        self.local_readout: dict[tuple[int, ...], ReadoutError] = model._local_readout_errors
        #: The transpiler passes in which a device's model keeps the noise of delays.
        self.passes: list[Any] = model._custom_noise_passes

    def error(self, key: str, qubits: tuple[int, ...]) -> "QuantumError | None":
        """Give a gate's error on these qubits, if it has one."""
        return self.local.get(key, {}).get(qubits, self.everywhere.get(key))

    def misreads(self, qubit: int) -> tuple[float, float]:
        """Give the chances that a qubit's 0 and its 1 are misread."""
        error = self.local_readout.get((qubit,), self._model._default_readout_error)
        return (error.probabilities[0, 1], error.probabilities[1, 0]) if error else (0.0, 0.0)

    def relaxations(self, delay: Instruction, qubit: int) -> list["QuantumError"]:
        """List the errors that the model's passes add to a delay."""
        from qiskit_aer.noise.noiseerror import NoiseError

        if not self.passes:
            return []
        waiting = QuantumCircuit(qubit + 1)
        waiting.append(delay, [qubit])
        try:
            added = [step.operation for step in self._model._pass_manager().run(waiting).data]
        except (NoiseError, IndexError) as error:
            raise ConfigError(f"The noise model can't time a delay on {qubit}: {error}") from error
        return [step._quantum_error for step in added if step.name == "quantum_channel"]


def relaxation_settings(noise_pass: Any) -> tuple[list[Any], list[type]] | None:
    """Give a relaxation pass's times and the gates that it follows, or None for another pass."""
    from qiskit_aer.noise import RelaxationNoisePass

    if type(noise_pass) is not RelaxationNoisePass:
        return None
    return [noise_pass._t1s, noise_pass._t2s, noise_pass._p1s, noise_pass._dt], noise_pass._ops
