"""Every kind of backend object, each as a function that builds it anew."""

from qiskit.providers import BackendV2, Options
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import InstructionProperties, QubitProperties
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error
from qiskit_ibm_runtime.fake_provider import FakeLimaV2, FakeManilaV2

LINE = [[a, b] for a in range(5) for b in range(5) if abs(a - b) == 1]


def noise(gate_error=0.0, readout_error=0.0, gate="cx"):
    model = NoiseModel(basis_gates=["rz", "sx", "cx", "cz"])
    if gate_error:
        model.add_all_qubit_quantum_error(depolarizing_error(gate_error, 2), [gate])
    if flip := readout_error:
        model.add_all_qubit_readout_error(ReadoutError([[1 - flip, flip], [flip, 1 - flip]]))
    return model


def generic(seed=0, **keywords):
    return GenericBackendV2(5, seed=seed, **{"coupling_map": LINE, **keywords})


def with_options(backend, **options):
    backend.set_options(**options)
    return backend


def with_gate(backend, duration=3e-8, error=0.2):
    backend.target.update_instruction_properties("x", (0,), InstructionProperties(duration, error))
    return backend


def with_short_lived_qubits(backend):
    backend.target.qubit_properties = [QubitProperties(1e-6, 1e-6, 5e9)] * backend.num_qubits
    return backend


class Vendor(BackendV2):
    """A provider's device: its calibration drifts from day to day, and it counts its jobs."""

    max_circuits = None

    def __init__(self, name="vendor", token="secret", day=0, **target):
        super().__init__(name=name)
        self._target = generic(seed=day, **target).target
        self._token, self.jobs = token, 0

    @property
    def target(self):
        return self._target

    @classmethod
    def _default_options(cls):
        return Options(shots=100, debias=False, api_token=None, compiler=None)

    def run(self, circuits, shots, **options):
        self.jobs += 1
        return AerSimulator().run(circuits, shots=shots, memory=True)


class Flipping(Vendor):
    """A user's own simulator, whose noise is in no option and no target."""

    def __init__(self, flip):
        super().__init__()
        self._flip = flip

    def run(self, circuits, shots, **options):
        simulator = AerSimulator(noise_model=noise(readout_error=self._flip))
        return simulator.run(circuits, shots=shots, memory=True)


class Wrapping(Vendor):
    """A user's own backend around a simulator."""

    def __init__(self, flip):
        super().__init__()
        self.simulator = AerSimulator(noise_model=noise(readout_error=flip))

    def run(self, circuits, shots, **options):
        return self.simulator.run(circuits, shots=shots, memory=True)


class NoiselessGeneric(GenericBackendV2):
    def run(self, circuits, **options):
        return AerSimulator().run(circuits, **options)


class NoisyAer(AerSimulator):
    def run(self, circuits, **options):
        return super().run(circuits, **options, noise_model=noise(readout_error=0.3))


#: No two of these give the same results.
OBJECTS = {
    "aer": AerSimulator,
    "aer, gate noise": lambda: AerSimulator(noise_model=noise(0.1)),
    "aer, more gate noise": lambda: AerSimulator(noise_model=noise(0.2)),
    "aer, noise on another gate": lambda: AerSimulator(noise_model=noise(0.1, gate="cz")),
    "aer, readout noise": lambda: AerSimulator(noise_model=noise(readout_error=0.1)),
    "aer, noise set later": lambda: with_options(AerSimulator(), noise_model=noise(0.3)),
    "aer, precision": lambda: AerSimulator(precision="single"),
    "aer, method": lambda: AerSimulator(method="density_matrix"),
    "aer, method set later": lambda: with_options(AerSimulator(), method="statevector"),
    "aer, gates": lambda: AerSimulator(basis_gates=["rz", "sx", "cz"]),
    "aer, couplers": lambda: AerSimulator(coupling_map=LINE),
    "aer, target": lambda: AerSimulator(target=generic().target),
    "aer, another target": lambda: AerSimulator(target=generic(1).target),
    "aer, from a device": lambda: AerSimulator.from_backend(generic()),
    "aer, from another device": lambda: AerSimulator.from_backend(generic(1)),
    "generic": generic,
    "generic, calibration": lambda: generic(1),
    "generic, no noise": lambda: generic(noise_info=False),
    "generic, couplers": lambda: generic(coupling_map=None),
    "generic, own run": lambda: NoiselessGeneric(5, coupling_map=LINE, seed=0),
    "snapshot": FakeManilaV2,
    "another snapshot": FakeLimaV2,
    "snapshot, edited": lambda: with_gate(FakeManilaV2()),
    "snapshot, edited error": lambda: with_gate(FakeManilaV2(), error=0.3),
    "snapshot, edited duration": lambda: with_gate(FakeManilaV2(), duration=1e-5),
    "snapshot, edited qubits": lambda: with_short_lived_qubits(FakeManilaV2()),
    "vendor": Vendor,
    "vendor, name": lambda: Vendor("another"),
    "vendor, option": lambda: with_options(Vendor(), debias=True),
    "vendor, object as an option": lambda: with_options(Vendor(), compiler=object()),
    "vendor, gates": lambda: Vendor(basis_gates=["rz", "sx", "cz"]),
    "vendor, couplers": lambda: Vendor(coupling_map=None),
    "own simulator": lambda: Flipping(0.1),
    "own simulator, more noise": lambda: Flipping(0.2),
    "own wrapper": lambda: Wrapping(0.1),
    "own wrapper, more noise": lambda: Wrapping(0.2),
}
