"""The ``ibm`` kind of entry."""

from qiskit_ibm_runtime import IBMBackend

from qiskit_qnn.backends.entries import IbmEntry
from qiskit_qnn.backends.ibm.device import IbmDevice
from qiskit_qnn.backends.ibm.login import Login
from qiskit_qnn.backends.ibm.modes import MODES
from qiskit_qnn.backends.ibm.snapshot import pinned_snapshot, take_snapshot
from qiskit_qnn.backends.paid.backend import PaidBackend
from qiskit_qnn.circuits.program import Program
from qiskit_qnn.runs.budget import Budget
from qiskit_qnn.runs.ledger import SECONDS, Ledger
from qiskit_qnn.runs.run import Run
from qiskit_qnn.runs.workers import refuse_remote_worker


class IbmBackend(PaidBackend):
    """IBM's devices, paid for from the ledger called ``name``.

    A ``device_object`` brings its own credentials.
    """

    entry: IbmEntry
    # Every job has a price of its own, so callers send all their rows and the packing splits them.
    chunk_rows = 2**20

    def __init__(self, name: str, entry: IbmEntry, device_object: IBMBackend | None = None) -> None:
        super().__init__(name, entry)
        self.device_object = device_object

    def connect(self, program: Program, run: Run) -> IbmDevice:
        refuse_remote_worker(self.name)
        pinned = pinned_snapshot(run.folder) if run.folder else None
        login = Login(self.entry.account, self.device_object)
        service = login.paying_service(self.entry.instance)
        snapshot = pinned or take_snapshot(service, self.entry.device, program.n_qubits)
        how_to_raise = f"raise max_qpu_seconds under [backends.{self.name}] in backends.toml"
        budget = Budget(Ledger(self.name), self.entry.max_qpu_seconds, SECONDS, how_to_raise)
        mode = MODES[self.entry.mode](service, snapshot.name, budget)
        return IbmDevice(snapshot, login, mode, run, self.entry)
