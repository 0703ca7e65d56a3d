"""Getting a job to IBM's service exactly once, with any twirling and decoupling."""

from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit_ibm_runtime.executor_sampler import Sampler
from qiskit_ibm_runtime.executor_sampler.prepare import prepare
from qiskit_ibm_runtime.options_models.sampler import SamplerOptions
from qiskit_ibm_runtime.utils.default_session import get_cm_session

from qiskit_qnn.backends.config import IbmEntry
from qiskit_qnn.backends.hardware.device import Job
from qiskit_qnn.backends.ibm.client import RefusedError, TransientError
from qiskit_qnn.backends.ibm.jobs import TrackedJob
from qiskit_qnn.backends.ibm.modes import JobMode
from qiskit_qnn.errors import BudgetError, ConfigError, QNNError

# The client's own bounds: at most so many randomizations of a row, each of at least so many shots.
_MOST_RANDOMIZATIONS, _FEWEST_SHOTS = 32, 64


def send(
    tracked: TrackedJob, job: Job, mode: JobMode, entry: IbmEntry, forecast: float = 0.0
) -> None:
    """Journal a job, reserve its cost and send it.

    An attempt that may have reached the service is looked for before another is sent.
    ``forecast`` is the service's own estimate of the job's seconds, if it has given one.
    """
    runtime = tracked.runtime
    # Whether the latest try may have reached the service, and whether any before it may have.
    is_in_doubt, was_in_doubt = False, tracked.record.sends > 0

    def post() -> None:
        nonlocal is_in_doubt, was_in_doubt
        if is_in_doubt:
            if tracked.find():
                return
            tracked.mark_unseen()
            is_in_doubt, was_in_doubt = False, True
        runtime.check_quota()
        mode.drop_if_expired()
        tracked.note(session=mode.session_tag())
        # Reserving waits while an unseen try is in the way, and that try may turn up meanwhile.
        try:
            limit = mode.reserve(tracked.record, forecast)
        except BudgetError:
            if tracked.look():
                return
            raise
        if tracked.look():
            return
        options = {
            **_suppression(entry, job.shots),
            "max_execution_time": limit,
            "environment": {"job_tags": ["qiskit-qnn", tracked.record.tag]},
        }
        sampler = Sampler(mode.destination(), options)
        tracked.note(sends=tracked.record.sends + 1)
        is_in_doubt = True
        try:
            sent = runtime.caller.once(lambda: sampler.run(_pubs_of(job), shots=job.shots))
        except RefusedError as error:
            is_in_doubt = False
            runtime.check_offered(tracked.record.device)
            if mode.drop_if_expired():
                raise TransientError(str(error)) from None
            raise
        tracked.attach(sent)

    if get_cm_session() is not None:
        raise ConfigError(
            "A Session or Batch of your own is open, and the ledger can't see what it costs. "
            'Leave its `with` block, and set mode = "session" or "batch" in the entry.'
        )
    try:
        runtime.caller.with_retries(f"send a job to {tracked.record.device}", post)
    except QNNError:
        # After a try in doubt the record stays open, in case that job shows up late.
        if not (is_in_doubt or was_in_doubt):
            tracked.forget()
        raise


def twirled(circuit: QuantumCircuit) -> QuantumCircuit:
    """Build the longer circuit that the client sends when twirling, with room for random gates."""
    pub = (circuit, np.zeros((1, circuit.num_parameters)))
    program, _ = prepare([pub], SamplerOptions(twirling=_twirling(1)), shots=1)
    return program.items[0].circuit


def _pubs_of(job: Job) -> list[tuple[Any, ...]]:
    """Build the Sampler's input, which has one pub (a circuit with its values) for each circuit.

    A circuit with no parameters gets one for each row, or the Sampler would run it only once.
    """
    pubs: list[tuple[Any, ...]] = []
    for circuit, values in job.pubs:
        pubs += [(circuit, values)] if circuit.num_parameters else [(circuit,)] * len(values)
    return pubs


def _suppression(entry: IbmEntry, shots: int) -> dict[str, Any]:
    """Build the Sampler's twirling and decoupling options, for this many shots a row."""
    options: dict[str, Any] = {}
    if entry.twirling:
        options["twirling"] = _twirling(shots)
    if entry.dynamical_decoupling:
        # Otherwise the idle qubits that keep the tiles apart would be pulsed too.
        options["dynamical_decoupling"] = {"enable": True, "skip_reset_qubits": True}
    return options


def _twirling(shots: int) -> dict[str, Any]:
    """Choose twirling options that run exactly this many shots.

    Left to itself the client rounds shots up to a multiple of 64 or more, and they are billed.
    Every row is randomized on its own, so one randomization is enough for a row of few shots.
    """
    most = max(1, min(_MOST_RANDOMIZATIONS, shots // _FEWEST_SHOTS))
    randomizations = max(count for count in range(1, most + 1) if shots % count == 0)
    return {
        "enable_gates": True,
        "enable_measure": True,
        "num_randomizations": randomizations,
        "shots_per_randomization": shots // randomizations,
    }
