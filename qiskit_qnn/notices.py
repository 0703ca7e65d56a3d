"""Notices that a user must see whatever the verbosity: money, resumed runs, retries and waits."""

import logging

# Python prints warnings to standard error even when logging isn't set up.
notify = logging.getLogger("qiskit_qnn").warning

#: The one notice that depends on the machine's cache, and not on what a program does.
COMPILING = "Compiling the simulator for this machine. Later runs load it from Numba's cache."
