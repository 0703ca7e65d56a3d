"""Checking an entry's ``options`` when the entry is read, not in the middle of a fit."""

from collections.abc import Mapping
from typing import Any

from qiskit import QuantumCircuit
from qiskit_aer import AerError, AerSimulator
from qiskit_aer.noise import NoiseModel

_METHODS = ("automatic", "density_matrix", "matrix_product_state", "statevector", "tensor_network")
_OURS = {
    "shots": "set 'shots' in the entry itself",
    "seed_simulator": "use random_state, since one fixed seed would repeat the noise every step",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Raise a ``ValueError`` that names the option at fault and what is accepted."""
    accepted = sorted(set(AerSimulator().options) - set(_OURS))
    for key, value in options.items():
        if key in _OURS:
            raise ValueError(f"the option {key!r} is refused: {_OURS[key]}")
        if key not in accepted:
            raise ValueError(f"unknown option {key!r}. Accepted: {', '.join(accepted)}")
        if key == "method" and value not in _METHODS:
            raise ValueError(f"the option method = {value!r} must be one of {', '.join(_METHODS)}")
        if key == "noise_model" and not isinstance(value, NoiseModel):
            raise ValueError("the option 'noise_model' must be a NoiseModel, in a backend dict")
    probe = QuantumCircuit(1)
    probe.measure_all()
    plain = {key: value for key, value in options.items() if key != "noise_model"}
    try:
        result = AerSimulator(**plain).run(probe, shots=1).result()
    except (AerError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"Aer refuses the options {plain}: {reason}") from error
    if not result.success:
        raise ValueError(f"Aer refuses the options {plain}: {result.status}")


def refuse_shot_branching(
    options: Mapping[str, Any], noise_model: NoiseModel | None, readout_error: float = 0.0
) -> None:
    """Raise a ``ValueError`` for a mix of options and noise that Aer gets wrong."""
    misreads = readout_error or (noise_model and "measure" in noise_model.noise_instructions)
    if misreads and options.get("shot_branching_enable"):
        raise ValueError(
            "the option 'shot_branching_enable' is refused with readout error, because Aer then "
            "gives wrong counts"
        )
