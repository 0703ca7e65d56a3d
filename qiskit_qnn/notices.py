"""Notices that a user must see whatever the verbosity: money, resumed runs and retries."""

import logging

# Python prints warnings to standard error even when logging isn't set up.
notify = logging.getLogger("qiskit_qnn").warning
