"""Every random draw of a run comes from its seed and from where in the run it happens.

So the seed and the step number are all the random state that a checkpoint needs.
"""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 0
    VALIDATION = 1
    SHUFFLE = 2
    STEP = 3
    CLOSING = 4
    PREDICTION = 5
    TEST = 6
    FEATURE_NOISE = 7
    PERTURBATION = 8


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """A generator that is independent of those for any other stream or position."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
