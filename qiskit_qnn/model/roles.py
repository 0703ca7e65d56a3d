"""Which parameters of a user's circuits are features, and which are weights.

A feature is known by its name, so it stays one in a copy of a circuit, in a second circuit from
the same function, and in a model file.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter

from qiskit_qnn.arrays import Floats
from qiskit_qnn.circuits.amplitudes import preparations_in, require_nonzero
from qiskit_qnn.errors import CircuitError, ConfigError

_NUMBER = re.compile(r"\d+")
_MOST_NAMED = 8


@dataclass(frozen=True)
class Roles:
    """Which parameters of one circuit are features, and which are weights."""

    #: By name: the column of each feature, and the place of each weight among the circuit's own.
    features: dict[str, int]
    weights: dict[str, int]

    @classmethod
    def of(cls, part: object, columns: dict[str, int], not_its_own: Sequence[str] = ()) -> Self:
        """Sort a circuit's parameters by role. A built-in encoding or ansatz has none."""
        parameters = _parameters(part)
        features = {p.name: columns[p.name] for p in parameters if p.name in columns}
        taken = {*features, *not_its_own}
        others = [parameter.name for parameter in parameters if parameter.name not in taken]
        return cls(features, {name: place for place, name in enumerate(others)})

    def values(self, x: Sequence[Any], w: Sequence[Any]) -> dict[str, Any]:
        """Each parameter's value, from a row and the circuit's own weights."""
        features = {name: x[column] for name, column in self.features.items()}
        return features | {name: w[place] for name, place in self.weights.items()}


def feature_columns(
    encoding: object, ansatz: object, input_params: Sequence[str] | None, n_features: int
) -> dict[str, int]:
    """The column of each feature, by its parameter's name."""
    if input_params is not None:
        return _declared(input_params, _parameters(encoding) + _parameters(ansatz), n_features)
    if not isinstance(encoding, QuantumCircuit):
        return {}
    return _numbered(_parameters(encoding), n_features)


def columns_in_ansatz(ansatz: object, columns: dict[str, int], n_features: int) -> dict[str, int]:
    """Those of the encoding's features that the ansatz uploads again.

    A vector that is longer than a row holds weights, even if it has the features' name.
    """
    too_long = {p.name for p in _parameters(ansatz) if len(getattr(p, "vector", ())) > n_features}
    return {name: column for name, column in columns.items() if name not in too_long}


def tied_weights(
    encoding: object, ansatz: object, input_params: Sequence[str] | None
) -> tuple[str, ...]:
    """The names of the weights that are in both circuits.

    Parameters are compared as objects, since unrelated ansätze all have a θ[0], a θ[1] and so on.
    """
    if input_params is None:
        return ()
    shared = set(_parameters(encoding)).intersection(_parameters(ansatz))
    return tuple(sorted({parameter.name for parameter in shared}.difference(input_params)))


def amplitude_loadings(encoding: object, ansatz: object) -> list[Instruction]:
    """The instructions in the user's circuits that make parameters into amplitudes."""
    circuits = [part for part in (encoding, ansatz) if isinstance(part, QuantumCircuit)]
    preparations = (found for circuit in circuits for found in preparations_in(circuit))
    return [preparation for preparation in preparations if preparation.is_parameterized()]


def loads_amplitudes(encoding: object, ansatz: object) -> bool:
    """Whether a row is made into a state's amplitudes."""
    return encoding == "amplitude" or bool(amplitude_loadings(encoding, ansatz))


def require_states(
    encoding: object, ansatz: object, input_params: Sequence[str] | None, X: Floats
) -> None:
    """Refuse, before any work is done, a row that amplitude encoding can't make into a state."""
    if encoding == "amplitude":
        require_nonzero(X)
    for loading in amplitude_loadings(encoding, ansatz):
        columns = feature_columns(encoding, ansatz, input_params, X.shape[1])
        entries = [entry for entry in loading.params if entry != 0]
        if all(isinstance(entry, Parameter) and entry.name in columns for entry in entries):
            require_nonzero(X[:, [columns[entry.name] for entry in entries]])


def _parameters(part: object) -> list[Parameter]:
    return list(part.parameters) if isinstance(part, QuantumCircuit) else []


def _declared(names: Sequence[str], found: list[Parameter], n_features: int) -> dict[str, int]:
    """The columns that ``input_params`` gives, checked against the circuits' parameters."""
    if len(names) != n_features:
        raise ConfigError(
            f"input_params names {len(names)} features, but the data has {n_features}."
        )
    columns = {name: column for column, name in enumerate(names)}
    # A circuit may leave out some of a numbered series. Any other missing name is a mistake.
    present = {_series(parameter.name) for parameter in found if parameter.name in columns}
    if missing := [name for name in names if _series(name) not in present]:
        raise ConfigError(
            f"input_params names {missing[0]!r}, which is in neither the encoding nor the ansatz. "
            f"Their parameters are: {_listed(found)}."
        )
    return columns


def _numbered(parameters: list[Parameter], n_features: int) -> dict[str, int]:
    """The columns without ``input_params``: all the encoding's parameters, in numerical order."""
    if len({_series(parameter.name) for parameter in parameters}) != 1:
        raise CircuitError(
            f"The encoding's parameters are: {_listed(parameters)}. Their names don't say which "
            "column each takes, as x[0], x[1] or x0, x1 would. Pass input_params with the "
            "features' parameters in the order of the columns. All others are then weights."
        )
    vector = getattr(parameters[0], "vector", None)
    names = [parameter.name for parameter in parameters]
    if vector is not None and set(names) <= {element.name for element in vector}:
        names = [element.name for element in vector]
    else:
        names.sort(key=lambda name: [int(number) for number in _NUMBER.findall(name)])
    if len(names) != n_features:
        raise ConfigError(
            f"The encoding takes {len(names)} features, but the data has {n_features}. If only "
            "some of its parameters are features, list those in input_params."
        )
    return {name: column for column, name in enumerate(names)}


def _series(name: str) -> tuple[str, ...]:
    """A name without its numbers."""
    return tuple(_NUMBER.split(name))


def _listed(parameters: list[Parameter]) -> str:
    names = [parameter.name for parameter in parameters]
    return ", ".join(names[:_MOST_NAMED] + ["…"] * (len(names) > _MOST_NAMED)) or "none"
