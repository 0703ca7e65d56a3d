"""Asking one of Aer's noise models what it holds, and storing it as plain data.

Aer has no public way to ask for one gate's error, or for the noise of a delay. This is the only
file that reads its private fields, and ``pyproject.toml`` bounds Aer's version for it.
"""

from typing import TYPE_CHECKING, Any

from qiskit import QuantumCircuit
from qiskit.circuit import Instruction
from qiskit.circuit.library import PauliGate, UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import Kraus

from qiskit_qnn.errors import ConfigError

if TYPE_CHECKING:
    from qiskit_aer.noise import NoiseModel, QuantumError, ReadoutError

_STANDARD = get_standard_gate_name_mapping()
_STORABLE = {*_STANDARD, "kraus", "pauli", "unitary"}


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


def as_plain(model: "NoiseModel") -> dict[str, Any]:
    """Convert a noise model to lists, numbers and arrays. Raise ``TypeError`` if it can't be."""
    tables, passes = NoiseTables(model), []
    for noise_pass in tables.passes:
        if (settings := relaxation_settings(noise_pass)) is None:
            raise TypeError(f"the noise model's {type(noise_pass).__name__} can't be stored.")
        names = [name for name, gate in _STANDARD.items() if gate.base_class in settings[1]]
        passes.append([*settings[0], names])
    errors: list[Any] = [(key, None, error) for key, error in tables.everywhere.items()]
    errors += [(key, *placed) for key, own in tables.local.items() for placed in own.items()]
    readouts = [(None, model._default_readout_error), *tables.local_readout.items()]
    return {
        "basis_gates": model.basis_gates,
        "errors": [[key, qubits, *_plain_error(error)] for key, qubits, error in errors],
        "readouts": [[qubits, error.probabilities] for qubits, error in readouts if error],
        "passes": passes,
    }


def from_plain(plain: dict[str, Any]) -> "NoiseModel":
    """Undo ``as_plain``. Aer's own ``from_dict`` is deprecated, and drops gates and passes."""
    from qiskit_aer.noise import NoiseModel, QuantumError, RelaxationNoisePass

    model = NoiseModel(plain["basis_gates"])
    for key, qubits, width, cases, chances in plain["errors"]:
        circuits = [_error_circuit(width, steps) for steps in cases]
        error = QuantumError(list(zip(circuits, chances, strict=True)))
        if qubits is None:
            model.add_all_qubit_quantum_error(error, key, warnings=False)
        else:
            model.add_quantum_error(error, key, qubits, warnings=False)
    for qubits, chances in plain["readouts"]:
        if qubits is None:
            model.add_all_qubit_readout_error(chances, warnings=False)
        else:
            model.add_readout_error(chances, qubits, warnings=False)
    for t1s, t2s, excited, dt, names in plain["passes"]:
        gates = [_STANDARD[name].base_class for name in names] or None
        relaxing = RelaxationNoisePass(list(t1s), list(t2s), dt, gates, list(excited))
        model._custom_noise_passes.append(relaxing)
    return model


def _plain_error(error: "QuantumError") -> list[Any]:
    """Give an error's width, the instructions of each of its cases, and their chances."""
    described, width = error.to_dict(), error.num_qubits
    if all(step["name"] in _STORABLE for case in described["instructions"] for step in case):
        return [width, described["instructions"], described["probabilities"]]
    operators = Kraus(error.to_quantumchannel()).data
    return [width, [[{"name": "kraus", "qubits": [*range(width)], "params": operators}]], [1.0]]


def _error_circuit(width: int, steps: list[dict[str, Any]]) -> QuantumCircuit:
    circuit = QuantumCircuit(width)
    for step in steps:
        name, qubits, params = step["name"], step["qubits"], step.get("params", [])
        if name == "kraus":
            circuit.append(Instruction(name, len(qubits), 0, params), qubits)
        else:
            other = {"pauli": PauliGate, "unitary": UnitaryGate}.get(name)
            circuit.append((other or _STANDARD[name].base_class)(*params), qubits)
    return circuit
