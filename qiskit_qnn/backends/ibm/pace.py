"""How long to wait for IBM's service, in seconds, and how often to try."""

from collections.abc import Iterator

#: A request that is silent for this long has stalled.
STALL = 60.0
#: A large job is slow to be accepted, so sending one gets this many times as long: IBM's own 900 s.
SUBMISSION_FACTOR = 15
#: Pauses after a transient fault double from the first to the longest: five minutes in all.
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0
TRIES = 11
#: The longest Retry-After that is obeyed.
LONGEST_RETRY_AFTER = 300.0
#: A job that fails may still be billed, so it gets far fewer tries than a request.
JOB_TRIES = 3
#: A job whose sending was cut short may be slow to show in the list. These are the pauses
#: before each look for it.
LOOKS = (0.0, 2.0, 6.0)
#: If those don't find it: how long its cost stays reserved, and how long the search goes on.
UNSEEN_HOLD = 30.0
UNSEEN_SEARCH = 1800.0
#: Pauses between questions about a job grow from the first to the longest. In a session, whose
#: clock is billed, they stay at the first.
FIRST_POLL = 0.1
LONGEST_POLL = 10.0
POLLS_PER_QUOTA_CHECK = 30
#: A job that is waited for this long is mentioned again, and then each time the wait has doubled.
FIRST_REMINDER = 60.0
#: How often to ask for bills that are in the way, and after a job whose status we don't know,
#: before giving up. Each takes about ten minutes.
POLLS_FOR_BILLS = 70
POLLS_OF_UNKNOWN_STATUS = 70


def polls() -> Iterator[float]:
    """Yield the pauses between one poll and the next, without end."""
    pause = FIRST_POLL
    while True:
        yield pause
        pause = min(1.5 * pause, LONGEST_POLL)
