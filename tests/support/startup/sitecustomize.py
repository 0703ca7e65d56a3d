"""With this folder on PYTHONPATH, every Python process starts behind the guard."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# Not imported as tests.support.guard: that would need the repository on the path, and a test of
# the installed package must not find it there.
_spec = spec_from_file_location("guard", Path(__file__).parents[1] / "guard.py")
guard = module_from_spec(_spec)
_spec.loader.exec_module(guard)
guard.install()
