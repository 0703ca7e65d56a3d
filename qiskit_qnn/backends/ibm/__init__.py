"""IBM's devices, through qiskit-ibm-runtime, under a cap and with every job journalled."""

from qiskit_qnn.backends.ibm.device import IbmBackend
from qiskit_qnn.backends.ibm.jobs import cancel_jobs

__all__ = ["IbmBackend", "cancel_jobs"]
