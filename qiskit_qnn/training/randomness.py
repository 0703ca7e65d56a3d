"""Random generators, each derived from a run's seed and from the place where it is used.

So the seed and the step number are all the random state that a checkpoint needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, cast

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

# SeedSequence's constants. Each of its two hashes runs through start × factor ** 0, 1, 2 and so on.
_ENTROPY_HASH, _STATE_HASH = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)
_POOL_FACTOR, _WORD_FACTOR = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)
_POOL_WORDS = 4
# Fewer generators than this are made sooner one by one.
_FEWEST_AT_ONCE = 4


class Stream(IntEnum):
    """What random numbers are for. Each purpose has generators of its own."""

    WEIGHTS = 0
    VALIDATION = 1
    SHUFFLE = 2
    STEP = 3
    CLOSING = 4
    PREDICTION = 5
    TEST = 6
    FEATURE_NOISE = 7
    PERTURBATION = 8
    SURROGATE = 9


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """A generator that is independent of those for any other stream or position."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def generators(
    seed: int, stream: Stream, number: int, positions: range
) -> Iterator[np.random.Generator]:
    """``generator(seed, stream, number, position)`` for each position, several times as fast.

    Seeding a generator takes half as long as a small compiled step, and a step may need two. So
    this repeats the last part of ``SeedSequence``'s hash, which mixes in the position, for all
    positions at once. A test checks the result against NumPy's.
    """
    if len(positions) < _FEWEST_AT_ONCE or positions.stop > 2**32:
        return (generator(seed, stream, number, position) for position in positions)
    pool = np.random.SeedSequence(seed, spawn_key=(stream, number)).pool
    words_in_pool = max(_POOL_WORDS, -(-int(seed).bit_length() // 32)) + 2
    words = np.arange(positions.start, positions.stop, dtype=np.uint32)[:, None]
    hashed = _hash(words, *_ENTROPY_HASH, _POOL_WORDS * words_in_pool, _POOL_WORDS)
    pools = _fold(_POOL_FACTOR * pool - _WORD_FACTOR * hashed)
    states = _hash(np.hstack([pools, pools]), *_STATE_HASH, 0, 2 * _POOL_WORDS)
    states = states.astype("<u4").view("<u8").astype(np.uint64)
    return (np.random.Generator(np.random.PCG64(cast(Any, _Seeded(s)))) for s in states)


def _hash(words: NDArray[Any], start: int, factor: int, first: int, count: int) -> NDArray[Any]:
    """Hash ``count`` columns, where ``first`` words have been hashed before them."""
    powers = range(first, first + count + 1)
    constants = np.array([start * pow(factor, k, 2**32) % 2**32 for k in powers], np.uint32)
    return _fold((words ^ constants[:-1]) * constants[1:])


def _fold(words: NDArray[Any]) -> NDArray[Any]:
    folded: NDArray[Any] = words ^ (words >> 16)
    return folded


@dataclass
class _Seeded(ISeedSequence):
    """Hands ``PCG64`` the four words that it would have asked a ``SeedSequence`` for."""

    state: NDArray[np.uint64]

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        return self.state
