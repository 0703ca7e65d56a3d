"""What is random in a shot: where its jumps fall, which they are, and how it is misread.

Each shot has a stream of random numbers of its own, made from the seed, its row and its number.
So no result depends on how the work was divided.
"""

import math

import numpy as np

from qiskit_qnn.backends.native.jit import inner
from qiskit_qnn.backends.native.noisy.passes import skipping, turned
from qiskit_qnn.backends.native.noisy.tables import CONSTANT
from qiskit_qnn.backends.native.pointers import Pointer, Record, advance, record_at
from qiskit_qnn.backends.native.tables import LANES

# The constants of Steele, Lea and Flood's generator SplitMix64.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@inner
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST
    bits = (bits ^ bits >> np.uint64(27)) * _SECOND
    return bits ^ bits >> np.uint64(31)


@inner
def stream_of(seed: int, row: int, shot: int) -> np.uint64:
    """The starting state of one shot's random stream."""
    return _mix(_mix(np.uint64(seed) + np.uint64(row) * _STEP) + np.uint64(shot) * _STEP)


@inner
def uniform(stream: Pointer) -> float:
    """The stream's next number, strictly between 0 and 1."""
    stream[0] += _STEP
    return (int(np.int64(_mix(stream[0]) >> np.uint64(12))) + 0.5) * 2.0**-52


@inner
def first_above(values: Pointer, stride: int, start: int, end: int, limit: float) -> int:
    """The first index whose value passes the limit, or ``end``. The values only grow."""
    count = end - start
    while count > 1:
        half = count >> 1
        start += half * (values[(start + half - 1) * stride] <= limit)
        count -= half
    return start + (count > 0 and values[start * stride] <= limit)


@inner
def next_site(hazards: Pointer, start: int, n_sites: int, chance: float) -> int:
    """Where the first jump from ``start`` on falls, for a uniform ``chance``, or ``n_sites``.

    ``hazards[k]`` is minus the logarithm of the chance that no jump falls before site k.
    """
    return first_above(advance(hazards, 1), 1, start, n_sites, hazards[start] - math.log(chance))


@inner
def misread(read: Record, is_one: bool, stream: Pointer) -> np.uint8:
    """Apply the readout error to a measured bit."""
    return np.uint8(is_one != (uniform(stream) < (read.misread_1 if is_one else read.misread_0)))


@inner
def _amplitude(lane: Pointer, index: int) -> complex:
    return complex(lane[2 * LANES * index], lane[(2 * index + 1) * LANES])


@inner
def _earlier_factors(
    site: Record, factors: Pointer, angles: Pointer
) -> tuple[float, float, float, float]:
    """The product of the gates that come before the jump, but haven't been applied yet."""
    ar, ai, br, bi = 1.0, 0.0, 0.0, 0.0
    for index in range(site.start, site.end):
        f = record_at(factors, index)
        cosine, sine = 0.0, 1.0
        if f.slot != CONSTANT:
            cosine, sine = math.cos(angles[f.slot] / 2), math.sin(angles[f.slot] / 2)
        factor = cosine + sine * f.a_real, sine * f.a_imag, sine * f.b_real, sine * f.b_imag
        ar, ai, br, bi = turned(factor, ar, ai, br, bi)
    return ar, ai, br, bi


@inner
def _turn_lane(lane: Pointer, site: Record, turn: tuple[float, float, float, float]) -> None:
    index = 0
    while index < site.size:
        x, y = advance(lane, 2 * LANES * index), advance(lane, 2 * LANES * (index + site.wires))
        x[0], x[LANES], y[0], y[LANES] = turned(turn, x[0], x[LANES], y[0], y[LANES])
        index = skipping(index, site.wires)


@inner
def _reduce(lane: Pointer, site: Record, offsets: Pointer, density: Pointer) -> None:
    """Write the reduced density matrix of the site's wires, or its diagonal if that will do."""
    n = site.dimension
    for row in range(n):
        for column in range(row + 1):
            total, index = 0j, 0
            while index < site.size and (row == column or site.sees_phases):
                bra = _amplitude(lane, index + offsets[column]).conjugate()
                total += _amplitude(lane, index + offsets[row]) * bra
                index = skipping(index, site.wires)
            density[row * n + column], density[column * n + row] = total, total.conjugate()


@inner
def _choose(site: Record, operators: Pointer, density: Pointer, chance: float) -> tuple[int, float]:
    """Draw a Kraus operator by its weight in this state. Give its place, and that weight."""
    n, chosen, chosen_weight = site.dimension, 0, 0.0
    for start in range(0, 2 * site.count * n * n, 2 * n * n):
        weight, effect = 0.0, advance(operators, start + n * n)
        for k in range(n * n):
            weight += effect[k].real * density[k].real + effect[k].imag * density[k].imag
        if weight > 0:
            chosen, chosen_weight = start, weight
        chance -= weight
        if chance < 0:
            break
    return chosen, chosen_weight


@inner
def _multiply(
    lane: Pointer, site: Record, offsets: Pointer, matrix: Pointer, scale: float, old: Pointer
) -> None:
    n, index = site.dimension, 0
    while index < site.size:
        for column in range(n):
            old[column] = _amplitude(lane, index + offsets[column])
        for row in range(n):
            total = 0j
            for column in range(n):
                if matrix[row * n + column] != 0:
                    total += matrix[row * n + column] * old[column]
            x = advance(lane, 2 * LANES * (index + offsets[row]))
            x[0], x[LANES] = scale * total.real, scale * total.imag
        index = skipping(index, site.wires)


@inner
def jump(
    lane: Pointer,
    site: Record,
    factors: Pointer,
    angles: Pointer,
    offsets: Pointer,
    operators: Pointer,
    chance: float,
    scratch: Pointer,
) -> None:
    """Apply one of the site's Kraus operators to the state whose first double is at ``lane``."""
    offsets, operators = advance(offsets, site.offsets), advance(operators, site.operators)
    ar, ai, br, bi = _earlier_factors(site, factors, angles)
    if site.start < site.end:
        _turn_lane(lane, site, (ar, ai, br, bi))
    _reduce(lane, site, offsets, scratch)
    chosen, weight = _choose(site, operators, scratch, chance)
    _multiply(lane, site, offsets, advance(operators, chosen), 1 / math.sqrt(weight), scratch)
    if site.start < site.end:  # The whole turn follows, so its first part is undone.
        _turn_lane(lane, site, (ar, -ai, -br, -bi))
