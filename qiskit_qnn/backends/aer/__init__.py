"""Shots and parameter shift on Qiskit Aer."""

from qiskit_qnn.backends.aer.backend import AerBackend

__all__ = ["AerBackend"]
