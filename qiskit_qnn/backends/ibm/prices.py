"""What jobs on a device really cost, learnt from its latest bills, and the time limits they get.

A job's limit is its ``max_execution_time``, in whole seconds. A job that is cut off is paid for and
gives nothing, so its limit should be generous. But it counts at that limit until its bill is final,
which keeps the money from the jobs after it.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.hardware.packing import JOB_SECONDS
from qiskit_qnn.backends.paid.service import Prices
from qiskit_qnn.runs.ledger import Charge, Ledger

#: Until a session has been billed, this much time is expected on its clock between two jobs.
#: Users report 5 to 26 s on the clock for jobs of 3 to 4 s.
_USUAL_SESSION_GAP = 10.0

_RECENT_BILLS = 20
# Each bill counts this much less than the one after it.
_FADING = 0.7
# Bills are rounded to whole seconds, which scatters them by about 0.3 s.
_ROUNDING, _SCATTER = 1.0, 0.3
# How far the overhead, the rate and a parameter set's cost are likely to be from the formula's.
# So one bill's excess is put down to the overhead, unless the job ran for much more than 10 s or
# held many more than 1,500 sets.
_LIKELY_ERRORS = np.array([3.0, 0.3, 0.002])
# The most that published bills leave room for: 3 ms a set, and 3 s for each of the sub-jobs that
# the service splits a job into, of which one is known to hold 1,000 sets.
_DEAREST_SET = 0.003 + 3.0 / 1000


def learn_prices(ledger: Ledger, device: str, in_session: bool) -> Prices:
    """Fit prices to a device's latest bills. They are never below the formula's."""
    prices = _job_prices(_without_stale_guesses(ledger.latest_overruns(device, _RECENT_BILLS)))
    if not in_session:
        return prices
    sessions = ledger.latest_overruns(device, _RECENT_BILLS, of_sessions=True)
    if not sessions:
        return replace(prices, gap=_USUAL_SESSION_GAP)
    gaps = [(_cost(s) - prices.job_seconds(s.estimate, s.sets, s.jobs)) / s.jobs for s in sessions]
    weights = _weights(len(sessions)) * [session.jobs for session in sessions]
    return replace(prices, gap=max(float(np.average(gaps, weights=weights)), 0.0))


def seconds_in_doubt(sets: int, prices: Prices) -> int:
    """Give what a job may cost beyond its estimate, for holding more sets than any before it."""
    return math.floor(_DEAREST_SET * max(sets - prices.most_sets, 0))


def time_limit(expected: float, free: float, doubt: int = 0) -> int:
    """Give a generous limit, whose margin takes at most half of what is free, so others can run.

    The seconds in ``doubt`` come on top of that, as far as any are free.
    """
    least = math.ceil(expected)
    margin = math.floor(min(max(2 * expected, 10), (free - least) / 2))
    return min(least + margin + doubt, math.floor(free))


def safe_limit(expected: float, free: float) -> int:
    """Give the lowest limit with a safe margin, if ``free`` will be left once the bills are in."""
    least = math.ceil(expected)
    return least + math.floor(min(max(expected / 2, 2), max(free - least, 0) / 2))


def shared_limit(expected: float, free: float, planned: float) -> int:
    """Give the job's share of what is free, if ``planned`` seconds must run before a bill comes."""
    return math.floor(free * expected / max(planned, expected))


def _job_prices(charges: list[Charge]) -> Prices:
    if not charges:
        return Prices()
    # What each job has of the three things that are priced: itself, execution seconds and sets.
    sizes = np.array([(1, max(c.estimate - JOB_SECONDS, 0.0), c.sets) for c in charges])
    excess = np.array([_cost(charge) - charge.estimate for charge in charges])
    errors = _explain(sizes, excess)
    # Prices fall slowly, but rise at once: a job whose time limit is too short is lost.
    surprise = excess[-1] - errors @ sizes[-1]
    if surprise > _ROUNDING:
        errors += _explain(sizes[-1:], np.array([surprise]))
    overhead, rate, per_set = errors.round(9).tolist()
    most_sets = max((charge.sets for charge in charges if not _is_guess(charge)), default=0)
    return Prices(round(overhead, 6), 1 + round(rate, 6), per_set=per_set, most_sets=most_sets)


def _explain(sizes: Floats, excess: Floats) -> Floats:
    """Fit an extra price for each column of ``sizes``, none negative, to the excess seconds."""
    weights = _weights(len(excess))
    scale = np.sqrt(weights) / _SCATTER
    # Ridge regression, since bills of one size can't tell the three apart.
    ridge = np.vstack([scale[:, None] * sizes * _LIKELY_ERRORS, np.eye(3)])
    errors: Floats = nnls(ridge, np.append(scale * excess, np.zeros(3)))[0] * _LIKELY_ERRORS
    # A price that explains no more than rounding does would be wrong for much larger jobs.
    errors[errors * sizes.max(axis=0) < _ROUNDING] = 0.0
    errors[0] = max(np.average(excess - sizes[:, 1:] @ errors[1:], weights=weights), 0.0)
    return errors


def _without_stale_guesses(charges: list[Charge]) -> list[Charge]:
    """Leave out the guess for a job that was cut off, once one as long has been billed."""
    kept, longest_billed = [], 0.0
    for charge in reversed(charges):
        if not _is_guess(charge):
            longest_billed = max(longest_billed, charge.estimate)
        if not _is_guess(charge) or charge.estimate > longest_billed:
            kept.append(charge)
    return kept[::-1]


def _is_guess(charge: Charge) -> bool:
    return _cost(charge) > charge.amount + _ROUNDING


def _cost(charge: Charge) -> float:
    """Give a charge's seconds as billed or timed, or as guessed for a job that was cut off."""
    return charge.estimate * (charge.overrun or 0.0)


def _weights(count: int) -> Floats:
    return _FADING ** np.arange(count, dtype=float)[::-1]
