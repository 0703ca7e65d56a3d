"""The ``ibm`` kind of entry."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
from qiskit_ibm_runtime import IBMBackend

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.entries import IbmEntry
from qiskit_qnn.backends.hardware.backend import DeviceBackend
from qiskit_qnn.backends.hardware.sampler import PackedSampler
from qiskit_qnn.backends.ibm.bills import SECONDS
from qiskit_qnn.backends.ibm.device import IbmDevice
from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import MODES
from qiskit_qnn.backends.ibm.snapshot import pinned_snapshot, take_snapshot
from qiskit_qnn.backends.protocol import Evaluation, Evaluator, Request, Usage
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs import calls
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.delivery import until_delivered
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import Ledger
from qiskit_qnn.runs.run import Run
from qiskit_qnn.runs.workers import refuse_remote_worker


class IbmBackend(DeviceBackend):
    """Spends from the ledger called ``name``. ``device_object`` brings its own credentials."""

    is_paid = True
    entry: IbmEntry

    def __init__(self, name: str, entry: IbmEntry, device_object: IBMBackend | None = None) -> None:
        super().__init__(name, entry)
        self._device_object = device_object

    def identity(self) -> dict[str, object]:
        keys = {"kind", "device", "shots", "max_copies", "readout_correction"}
        return self.entry.model_dump(include=keys)

    def connect(self, program: Program, run: Run) -> IbmDevice:
        refuse_remote_worker(self.name)
        pinned = pinned_snapshot(run.folder) if run.folder else None
        login = Login(self.entry.account, self._device_object)
        service = login.paying_service(self.entry.instance)
        snapshot = pinned or take_snapshot(service, self.entry.device, program.n_qubits)
        how_to_raise = f"raise max_qpu_seconds under [backends.{self.name}] in backends.toml"
        budget = Budget(Ledger(self.name), self.entry.max_qpu_seconds, SECONDS, how_to_raise)
        mode = MODES[self.entry.mode](service, snapshot.name, budget)
        return IbmDevice(snapshot, login, mode, run)

    def compile(self, program: Program, run: Run) -> Evaluator:
        return _JournalledEvaluator(self, program, run)


class _JournalledEvaluator(ShiftEvaluator):
    """The hardware path, with a folder of its own for each call that a fit doesn't name."""

    def __init__(self, backend: IbmBackend, program: Program, run: Run) -> None:
        self._backend, self._program, self._run = backend, program, run
        self._device = device = backend.connect(program, run)
        super().__init__(program, lambda in_z: PackedSampler(in_z, device, backend.entry))
        # Callers aren't to split their rows: a crash in a later piece would pay again for the
        # earlier ones, already delivered. One call is split into jobs under one journal.
        self.chunk_rows = 2**20
        self._setting = repr((backend.identity(), program)).encode()
        self._one_call_at_a_time = threading.Lock()

    @property
    def gradient_chunk_rows(self) -> int:
        return self.chunk_rows

    def admit(self, usage: Usage) -> None:
        if self._run.folder is None:
            # This may be a call that was cut short. If not, it is refused before its first job.
            folders = calls.unfinished_calls(calls.call_name(self._setting))
            paid = max((Journal(folder).latest_call_seconds() for folder in folders), default=0.0)
            usage = replace(usage, qpu_seconds=usage.qpu_seconds - paid)
        super().admit(usage)

    def evaluate(
        self, angles: Floats, request: Request, rng: np.random.Generator, key: str | None = None
    ) -> Evaluation:
        if key is not None and self._run.folder is not None:
            return super().evaluate(angles, request, rng, key)
        content = repr(tuple(map(int, request))).encode() + angles.tobytes()
        name = calls.call_name(self._setting, content)
        with self._one_call_at_a_time, until_delivered(calls.call_folder(name)) as folder:
            evaluator = self
            if pinned_snapshot(folder) is None:
                calls.save_memory(folder, self.remember())
            else:
                # The device, its calibration and the readout pool may all have moved on since.
                run = replace(self._run, folder=folder)
                evaluator = _JournalledEvaluator(self._backend, self._program, run)
                evaluator.recall(calls.load_memory(folder))
            return evaluator._evaluate_in(folder, angles, request, rng)

    def _evaluate_in(
        self, folder: Path, angles: Floats, request: Request, rng: np.random.Generator
    ) -> Evaluation:
        self._device.folder = folder
        try:
            return super().evaluate(angles, request, rng, folder.name)
        finally:
            self._device.folder = self._run.folder
            # The call's journal is about to go, and with it the only record of its session.
            self.close()
