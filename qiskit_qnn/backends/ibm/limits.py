"""Choosing a job's ``max_execution_time``, in whole seconds.

A job that is cut off is paid for and gives nothing, so its limit should be generous. But it counts
at that limit until its bill is final, which keeps the money from the jobs after it.
"""

import math


def time_limit(expected: float, free: float) -> int:
    """Give a generous limit, whose margin takes at most half of what is free, so others can run."""
    least = math.ceil(expected)
    return least + math.floor(min(max(2 * expected, 10), (free - least) / 2))


def safe_limit(expected: float, free: float) -> int:
    """Give the lowest limit with a safe margin, if ``free`` will be left once the bills are in."""
    least = math.ceil(expected)
    return least + math.floor(min(max(expected / 2, 2), max(free - least, 0) / 2))


def shared_limit(expected: float, free: float, planned: float) -> int:
    """Give the job's share of what is free, if ``planned`` seconds must run before a bill comes."""
    return math.floor(free * expected / max(planned, expected))
