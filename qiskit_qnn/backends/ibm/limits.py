"""A job's ``max_execution_time``, in whole seconds.

A job that is cut off is paid for and gives nothing, so its limit should be generous. But it counts
at that limit until its bill is final, which keeps the money from the jobs after it.
"""

import math


def time_limit(expected: float, free: float) -> int:
    """A generous limit. It takes at most half of the rest, which others may need meanwhile."""
    least = math.ceil(expected)
    return least + math.floor(min(max(2 * expected, 10), (free - least) / 2))


def safe_limit(expected: float, free: float) -> int:
    """The limit that is worth waiting for, where ``free`` will be left once the bills are in."""
    least = math.ceil(expected)
    return least + math.floor(min(max(expected / 2, 2), max(free - least, 0) / 2))


def shared_limit(expected: float, free: float, planned: float) -> int:
    """The job's share of what is free, if ``planned`` seconds of jobs must run with no bill in."""
    return math.floor(free * expected / max(planned, expected))
