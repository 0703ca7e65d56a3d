"""Backends that cost money. A call outside a fit, such as a prediction, is a run of its own."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.hardware.sampler import DeviceBackend, PackedSampler
from qiskit_qnn.backends.paid import calls, migrations
from qiskit_qnn.backends.paid.calls import CallResult
from qiskit_qnn.backends.paid.device import ONLY_CALL, PaidDevice
from qiskit_qnn.backends.paid.service import Service
from qiskit_qnn.backends.protocol import Evaluation, Evaluator, Group, Request, Samples, Usage
from qiskit_qnn.backends.shift import ShiftEvaluator
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.circuits.shifts import Shifts
from qiskit_qnn.circuits.written import with_pauses
from qiskit_qnn.errors import BudgetError
from qiskit_qnn.runs.folders import work_in
from qiskit_qnn.runs.journal import Journal
from qiskit_qnn.runs.ledger import refuse_remote_worker
from qiskit_qnn.runs.repeats import note_refusal, notice_uncaught_error
from qiskit_qnn.runs.run import Run, unclaimed_calls


class PaidBackend(DeviceBackend):
    """A backend that spends from the ledger called ``name``."""

    is_paid = True
    #: The rows that callers should send at a time, where that isn't left to the packing.
    chunk_rows: int | None = None

    @abstractmethod
    def service(self, program: Program, run: Run) -> Service:
        """Reach the service that runs this program. A run that has begun keeps its device."""

    def connect(self, program: Program, run: Run) -> PaidDevice:
        refuse_remote_worker(self.name)
        return PaidDevice(self.service(program, run), run)

    def compile(self, program: Program, run: Run) -> Evaluator:
        return _PaidEvaluator(self, with_pauses(program), run)


class _PaidEvaluator(ShiftEvaluator):
    """An evaluator that pays for no call twice.

    A fit's calls are journalled in the fit's run. Any other call gets a run of its own, which is
    found again by the call's content.
    """

    def __init__(self, backend: PaidBackend, program: Program, run: Run) -> None:
        self._backend, self._run = backend, run
        self._device = device = backend.connect(program, run)
        super().__init__(program, lambda in_z: PackedSampler(in_z, device, backend.entry))
        self.chunk_rows = backend.chunk_rows or self.chunk_rows
        self.spare_seconds = device.spare_seconds
        self._one_call_at_a_time = threading.Lock()

    @property
    def gradient_chunk_rows(self) -> int:
        return self._backend.chunk_rows or super().gradient_chunk_rows

    def check_cap(self, usage: Usage) -> None:
        self._device.check_cap(usage)

    def keep_within(self, seconds: float | None, shots: int | None) -> None:
        self._device.keep_within(seconds, shots)

    def admit(self, usage: Usage) -> None:
        try:
            self._device.admit(usage)
        except BudgetError:
            # Subtract the stored calls of this circuit. If they turn out to be other calls, the
            # work is checked again before its first job.
            jobs, cost = self._paid_calls()
            note_refusal()
            if not jobs:
                raise
            # If as many jobs are stored as this work needs, treat it as paid for. Their estimates
            # may add up to less, because prices drift with the calibration.
            self._device.admit(usage, self._device.cost(usage) if jobs >= usage.jobs else cost)

    def evaluate(
        self,
        angles: Floats,
        request: Request,
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Evaluation:
        is_in_fit = key is not None and self._run.folder is not None
        if is_in_fit or not any(group.rows for group in self._groups(request, self.shifts)):
            return super().evaluate(angles, request, rng, key)
        size = request._replace(keeps_shots=False)  # The jobs are the same either way.
        migrations.adopt_released_calls(self._backend.identity(), self._program, angles, size)
        is_unrounded = migrations.is_stored_unrounded(self._settings, angles, size)
        named = angles if is_unrounded else calls.rounded(angles)
        description = calls.describe_call(self._settings, named, size)
        with (
            self._one_call_at_a_time,
            self._backend.open_run(description, seed=None, checkpoint=None) as run,
        ):
            assert run.folder is not None
            run.show_status = self._run.show_status
            program = migrations.program_as_sent(run.folder, self._program)
            shifts = self.shifts if program is self._program else Shifts(program, self._bases)
            return self._evaluate(angles, request, shifts, partial(self._sample_call, run, rng))

    def _sample_call(
        self, run: Run, rng: np.random.Generator, circuits: Floats, groups: Sequence[Group]
    ) -> Samples:
        """Give the samples of a call outside a fit, from its stored result if it has one."""
        assert run.folder is not None
        if result := CallResult.in_folder(run.folder):
            # Later calls must find the generator where this one left it the first time.
            for _ in range(result.usage.jobs):
                self._device.draw_seed(rng)
            self._device.plan.strike(result.usage)
        else:
            try:
                result = self._finish_call(run, circuits, groups, rng)
            except BaseException:
                if calls.holds_nothing(run.folder):
                    run.discard()
                raise
        if result.device == self._device.name:
            self.recall(result.memory.unpacked())
        return result.samples

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return calls.call_settings(self._backend.identity(), self._program)

    def _finish_call(
        self, run: Run, circuits: Floats, groups: Sequence[Group], rng: np.random.Generator
    ) -> CallResult:
        """Run or resume the jobs of a call outside a fit, and store its result."""
        assert run.folder is not None
        evaluator = self
        if work_in(run.folder):
            # The device, its calibration and the readout pool may all have moved on since.
            evaluator = _PaidEvaluator(self._backend, self._program, run)
            evaluator.recall(calls.load_memory(run.folder))
        else:
            calls.save_memory(run.folder, self.remember())
        # The key decides how rows are shuffled, so a call keeps the one that its jobs were made by.
        latest = Journal(run.folder).latest()
        key = latest.key if latest and latest.key != ONLY_CALL else None
        device = evaluator._device
        device.owner = run
        try:
            samples = evaluator.sampler.sample(circuits, groups, rng, key)
        finally:
            device.owner = evaluator._run
            # The call's journal is about to go, and with it the only record of its session.
            evaluator.close()
        result = CallResult.of(samples, device.name, evaluator.remember())
        result.save(run.folder)
        if evaluator is not self:  # A device strikes the jobs that it runs from its own plan only.
            self._device.plan.strike(result.usage)
        return result

    def _paid_calls(self) -> tuple[int, float]:
        """Count the jobs and the cost of this circuit's stored calls that could be resumed."""
        notice_uncaught_error()
        jobs, cost = 0, 0.0
        released = migrations.released_calls(self._backend.identity(), self._program)
        for folder in {*unclaimed_calls(self._settings, ignoring=Request._fields), *released}:
            if result := CallResult.in_folder(folder):
                jobs, cost = jobs + result.usage.jobs, cost + self._device.cost(result.usage)
            else:
                live = [r.estimate for r in Journal(folder).records() if r.state != "void"]
                jobs, cost = jobs + len(live), cost + sum(live)
        return jobs, cost
