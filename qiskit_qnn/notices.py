"""What a user must be told whatever the verbosity: money, resumed runs, retries."""

import logging

# Python prints warnings to standard error even when logging isn't set up.
notify = logging.getLogger("qiskit_qnn").warning
