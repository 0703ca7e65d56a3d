"""Short names for contents, the same in every process."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """Return a short hash of plain data and arrays. Other objects are hashed by their ``repr``."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        numbers = np.ascontiguousarray(value, dtype=float)
        return [value.shape, hashlib.sha256(numbers.data).hexdigest()]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)
