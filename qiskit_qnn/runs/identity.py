"""A run's identity: all that decides its result as plain JSON data, and the id hashed from that.

Two runs that could give different results never share an id. The same run has the same id in every
process and every release, so that it finds its stored work. What JSON can't hold is written in
angle brackets, such as ``"<circuit 5f1c…>"``. Describing a description changes nothing.
"""

import dataclasses
import datetime
import hashlib
import json
import math
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from qiskit_qnn.digests import STORED_FORMS, stored_fields, without_later_defaults
from qiskit_qnn.errors import CircuitError

# Qiskit is imported only where a value may be one of its objects, so that listing runs is quick.
if TYPE_CHECKING:
    from qiskit import QuantumCircuit

# A larger array is described by its hash.
_MAX_LISTED = 32
_UNIDENTIFIED = "<unidentified "


@dataclass(frozen=True, eq=False)
class Description:
    """Everything that decides a run's result, as plain data that can be stored and printed.

    Parameters
    ----------
    kind
        What the run does, such as ``"fit"``.
    rows
        A hash of the data.
    settings
        Plain JSON data by name, from :func:`settings_of`.

    Examples
    --------
    >>> here = Description("fit", "5f1c", settings_of(alpha=1.0, shots=None))
    >>> here.differences(Description("fit", "5f1c", settings_of(alpha=2)))
    ['alpha is 1 here and 2 there']
    """

    kind: str
    rows: str
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        # A copy, so that the id stays true if the caller's dict changes.
        object.__setattr__(self, "settings", describe(self.settings))

    @cached_property
    def id(self) -> str:
        """A short hash of the kind, the rows and the settings."""
        return _short_hash([self.kind, self.rows, self.settings])

    def with_seed(self, seed: int | None) -> "Description":
        """Add the user's seed, if there is one, so that two seeds never share a run."""
        if seed is None:
            return self
        return Description(self.kind, self.rows, {**self.settings, "random_state": seed})

    def differences(self, other: "Description") -> list[str]:
        """Say what differs from ``other``, one phrase for each setting. Empty if nothing does."""
        found = []
        if self.kind != other.kind:
            found.append(f"this is a {self.kind} and that is a {other.kind}")
        if self.rows != other.rows:
            found.append("the rows differ")
        for name in sorted({*self.settings, *other.settings}):
            # Compared as text, because Python holds that True equals 1.
            here, there = _shown(self.settings, name), _shown(other.settings, name)
            if here != there and is_unidentified(self.settings.get(name)):
                found.append(f"{name} holds an object that can't be compared from run to run")
            elif here != there:
                found.append(f"{name} is {here} here and {there} there")
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        lines = [f"  {name} = {_shown(self.settings, name)}" for name in sorted(self.settings)]
        return "\n".join([f"{self.kind} {self.id} on rows {self.rows}", *lines])


def settings_of(**named: object) -> dict[str, Any]:
    """Describe each value, as the settings of a :class:`Description`.

    None is left out. A dict given as ``backend`` becomes one setting for each key, so that a
    difference is named exactly.

    Examples
    --------
    >>> settings_of(alpha=1.0, shots=None, backend={"kind": "ibm", "device": "ibm_fez"})
    {'alpha': 1, 'backend.kind': 'ibm', 'backend.device': 'ibm_fez'}
    """
    backend = named.get("backend")
    if isinstance(backend, Mapping):
        del named["backend"]
        named.update({f"backend.{key}": value for key, value in backend.items()})
    return {name: describe(value) for name, value in named.items() if value is not None}


def describe(value: object) -> Any:
    """Convert a value to plain JSON data that identifies its content.

    Values that act alike are described alike: 1 and 1.0, a tuple and a list, a circuit that is
    built twice. A value of any kind that isn't known here gets a random token, so it never matches
    a stored run.

    Examples
    --------
    >>> describe({"range": (0.0, 0.5), "layers": np.int64(3)})
    {'range': [0, 0.5], 'layers': 3}
    >>> describe(lambda x: x) == describe(lambda x: x)
    False
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            return f"<{float(value)}>"
        return int(value) if value.is_integer() else float(value)
    if not STORED_FORMS.keys().isdisjoint(type(value).__mro__):
        return _declared(value)
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if isinstance(value, Mapping):
        return _mapping(value)
    if isinstance(value, np.ndarray | np.generic):
        return _array(value)
    return _other(value)


def unidentified(value: object) -> str:
    """Make a random token for a value that can't be described, so that it matches nothing."""
    return f"{_UNIDENTIFIED}{type(value).__name__} {secrets.token_hex(8)}>"


def is_unidentified(plain: object) -> bool:
    """Whether a description holds such a token, and so can never match a stored run."""
    return _UNIDENTIFIED in _text(plain)


def hashed(label: str, plain: object) -> str:
    """Shorten a long description to a label and a hash, unless it holds a token."""
    start = _UNIDENTIFIED if is_unidentified(plain) else "<"
    return f"{start}{label} {_short_hash(plain)}>"


def full_name(definition: Any) -> str:
    """Give the module and name of a class or a function, or the stored name of one of ours."""
    if definition in STORED_FORMS:
        return f"qiskit_qnn.{STORED_FORMS[definition].name}"
    if isinstance(definition, type) and definition.__module__.partition(".")[0] == "qiskit_qnn":
        raise TypeError(f"{definition.__name__} is part of a run's id, so it needs @stored_as.")
    # A worker process knows the user's script by another name.
    module = definition.__module__.replace("__mp_main__", "__main__")
    return f"{module}.{definition.__qualname__}"


def is_from_library(definition: Any) -> bool:
    """Whether a class or function is Python's or an installed package's, and not the user's."""
    module = getattr(definition, "__module__", None) or ""
    folders = PurePath(getattr(sys.modules.get(module), "__file__", None) or "").parts
    installed = "site-packages" in folders or "dist-packages" in folders
    return installed or module.partition(".")[0] in sys.stdlib_module_names


def _short_hash(plain: object) -> str:
    """Hash plain JSON data to sixteen hexadecimal digits."""
    return hashlib.sha256(_text(plain).encode()).hexdigest()[:16]


def _text(plain: object) -> str:
    return json.dumps(plain, sort_keys=True)


def _declared(value: Any) -> Any:
    """Describe an instance of one of our classes, or of a user's subclass of an estimator."""
    if _is_a(value, "sklearn.base", "BaseEstimator"):
        keywords = without_later_defaults(type(value), value.get_params(deep=False))
        return {f"<{full_name(type(value))}>": describe(keywords)}
    if type(value) not in STORED_FORMS:
        return _other(value)
    form, fields = STORED_FORMS[type(value)], describe(stored_fields(value))
    if form.name is not None:
        return {f"<{full_name(type(value))}>": fields}
    return [field if name in form.fields else {name: field} for name, field in fields.items()]


def _mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    pairs = [[describe(key), describe(item)] for key, item in mapping.items()]
    if all(isinstance(key, str) for key in mapping):
        return dict(pairs)
    return {"<items>": sorted(pairs, key=_text)}


def _array(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        return describe(value.tolist())
    array = np.asarray(value)
    kind = array.dtype.kind
    if array.dtype.char in "gG":  # Python has no number as precise as a long double.
        return unidentified(value)
    if kind in "mM":
        return {f"<{array.dtype}>": describe(array.astype(np.int64))}
    if 0 < array.size <= _MAX_LISTED:
        return describe(array.tolist())
    label = f"array {'x'.join(map(str, array.shape))}"
    if kind == "c":
        return hashed(label, [_array(array.real), _array(array.imag)])
    if kind in "biuf":
        numbers = array.astype(float, order="C")
        # Floats this large can't tell neighbouring integers apart.
        if not (np.isfinite(numbers) & (np.abs(numbers) >= 2**53)).any():
            numbers += 0.0  # Makes -0.0 into 0.0.
            numbers[np.isnan(numbers)] = np.nan
            return hashed(label, [kind == "b", hashlib.sha256(numbers.ravel().data).hexdigest()])
    return hashed(label, describe(array.tolist()))


def _other(value: Any) -> Any:
    if hasattr(type(value), "_described"):  # A user's loss or optimizer: see code.py.
        return value._described()
    if isinstance(value, Enum):
        return f"<{full_name(type(value))}.{value.name}>"
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, complex):
        return (
            {"<complex>": describe([value.real, value.imag])}
            if value.imag
            else describe(value.real)
        )
    if isinstance(value, bytes):
        return hashed("bytes", value.hex())
    if isinstance(value, set | frozenset):
        return {"<set>": sorted(map(describe, value), key=_text)}
    if isinstance(value, slice):
        return {"<slice>": describe([value.start, value.stop, value.step])}
    if isinstance(value, datetime.date | datetime.time):
        return f"<{value.isoformat()}>"
    if isinstance(value, np.random.RandomState):
        return hashed("generator", describe(value.get_state(legacy=False)))
    if isinstance(value, np.random.Generator):
        return hashed("generator", describe(value.bit_generator.state))
    if _is_library_definition(value):
        return f"<{full_name(value)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {f"<{full_name(type(value))}>": describe(fields)}
    return _library_object(value)


def _is_library_definition(value: Any) -> bool:
    """Whether this is a library's own class or function, which its name identifies."""
    if not callable(value) or not is_from_library(value):
        return False
    # A closure or a bound method has a name too, but isn't what that name leads to.
    module = sys.modules.get(value.__module__)
    return getattr(module, getattr(value, "__qualname__", ""), None) is value


def _library_object(value: Any) -> Any:
    if _is_a(value, "pandas", "DataFrame"):
        columns = [[name, column.to_numpy()] for name, column in value.items()]
        return hashed("table", describe([columns, value.index]))
    if _is_a(value, "pandas", "Series"):
        return hashed("series", describe([value.to_numpy(), value.index]))
    if _is_a(value, "pandas", "Index") or _is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return describe(value.to_numpy())
    if _is_a(value, "pandas.api.typing", "NAType"):
        return "<nan>"
    # A frozen estimator acts by what it has learnt, which its parameters don't show.
    is_frozen = _is_a(value, "sklearn.frozen", "FrozenEstimator")
    if _is_a(value, "sklearn.base", "BaseEstimator") and not is_frozen:
        return {f"<{full_name(type(value))}>": describe(value.get_params(deep=False))}
    return _qiskit_object(value) if "qiskit" in sys.modules else unidentified(value)


def _is_a(value: object, module: str, name: str) -> bool:
    """Test ``isinstance`` without importing: a class that isn't loaded has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _qiskit_object(value: Any) -> Any:
    """Describe one of Qiskit's objects, and give a token for anything else."""
    from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
    from qiskit.circuit.parametertable import ParameterView
    from qiskit.quantum_info import Operator, Pauli, PauliList, SparseObservable, SparsePauliOp

    from qiskit_qnn.circuits.outputs import as_operators

    if isinstance(value, QuantumCircuit):
        return _circuit(value)
    if isinstance(value, Parameter):
        return f"<parameter {value.name}>"
    if isinstance(value, ParameterVector | ParameterView | PauliList):
        return describe(list(value))
    if isinstance(value, Pauli | SparsePauliOp | SparseObservable):
        terms = describe(as_operators(value)[0].to_list())
        is_plain_label = len(terms) == 1 and terms[0][1] == 1
        return terms[0][0] if is_plain_label else {"<paulis>": terms}
    if isinstance(value, Operator):
        return describe(value.data)
    if _is_a(value, "qiskit_aer.noise", "NoiseModel"):
        return _noise_model(value)
    return unidentified(value)


def _circuit(circuit: "QuantumCircuit") -> str:
    from qiskit_qnn.circuits.amplitudes import with_preparations_as_gates
    from qiskit_qnn.circuits.decomposition import circuit_digest

    try:
        unitary = circuit_digest(circuit)
    except CircuitError:
        return unidentified(circuit)
    # Weights go by the parameters' order, and features by their place in a vector. A parameter
    # that no gate uses still takes up a place.
    parameters = [
        [parameter.name, len(getattr(parameter, "vector", ()))] for parameter in circuit.parameters
    ]
    instructions = list(
        _instructions(with_preparations_as_gates(circuit)[0], range(circuit.num_qubits))
    )
    return hashed("circuit", [unitary, parameters, instructions])


def _instructions(circuit: "QuantumCircuit", wires: Sequence[int]) -> Iterator[list[Any]]:
    """List the gates as written, with barriers and delays: under noise, these matter too."""
    for instruction in circuit.data:
        qubits = [wires[circuit.find_bit(qubit).index] for qubit in instruction.qubits]
        operation = instruction.operation
        if instruction.is_standard_gate():
            yield [instruction.name, qubits]
        elif (definition := getattr(operation, "definition", None)) is not None:
            yield from _instructions(definition, qubits)
        elif instruction.name == "delay":
            yield ["delay", qubits, str(operation.duration), operation.unit]
        else:
            yield [instruction.name, qubits]


def _noise_model(model: Any) -> str:
    from qiskit_qnn.circuits.aer_noise import NoiseTables

    # Aer gives each error a random id, and lists them in the order in which they were added.
    errors = [describe({**error, "id": None}) for error in model.to_dict()["errors"]]
    passes = [_noise_pass(noise_pass) for noise_pass in NoiseTables(model).passes]
    return hashed(
        "noise model", [sorted(errors, key=_short_hash), sorted(model.basis_gates), passes]
    )


def _noise_pass(noise_pass: Any) -> Any:
    """Describe the pass in which a device's model keeps its delay noise. ``to_dict`` omits it."""
    from qiskit_qnn.circuits.aer_noise import relaxation_settings

    if (found := relaxation_settings(noise_pass)) is None:
        return unidentified(noise_pass)
    times, gates = found
    return describe([*times, [full_name(gate) for gate in gates]])


def _shown(settings: Mapping[str, Any], name: str) -> str:
    if name not in settings:
        return "not set"
    return json.dumps(settings[name], sort_keys=True, ensure_ascii=False)
