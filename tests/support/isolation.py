"""Cuts a process, and those it starts, off from the network and the user's IBM account."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import guard

_IBM_VARIABLES = ("QISKIT_IBM_", "QISKIT_FUNCTIONS_", "IAM_", "GLOBAL_SEARCH_", "GLOBAL_CATALOG_")


def isolate():
    """Returns the new, empty home folder.

    Call it before importing IBM's client, which decides on import where accounts are saved.
    """
    assert "qiskit_ibm_runtime" not in sys.modules
    guard.install()
    for name in list(os.environ):
        if name.startswith(_IBM_VARIABLES):
            del os.environ[name]
    home = tempfile.mkdtemp(prefix="qiskit-qnn-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Caches stay where they are, or Matplotlib would index the fonts again in every run.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ.update(
        HOME=home,
        USERPROFILE=home,
        PYTHONPATH=os.pathsep.join(filter(None, paths)),
        # A proxy on this machine would be a way out.
        no_proxy="*",
        # Or IBM's client reads the whole call stack, with its source, at every request.
        USAGE_DATA_OPT_OUT="True",
    )
    return Path(home)
