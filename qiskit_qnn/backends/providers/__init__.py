"""The devices of providers other than IBM, reached through Qiskit's ``BackendV2``."""
