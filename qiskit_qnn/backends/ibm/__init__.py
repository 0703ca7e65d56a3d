"""IBM's devices, through qiskit-ibm-runtime, under a cap and with every job journalled."""

from qiskit_qnn.backends.ibm.backend import IbmBackend
from qiskit_qnn.backends.ibm.recovery import cancel_jobs

__all__ = ["IbmBackend", "cancel_jobs"]
