"""Our own state-vector simulator. docs/contributing/simulator.md explains how it works."""

from qiskit_qnn.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
