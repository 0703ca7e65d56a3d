"""How long to wait for IBM's service, in seconds, and how often to try."""

#: A request that is silent for this long has stalled.
STALL = 60.0
#: Pauses after a passing fault double from the first to the longest: five minutes in all.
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
#: Pauses between questions about a job grow from the first to the longest.
FIRST_POLL = 0.1
LONGEST_POLL = 10.0
POLLS_PER_QUOTA_CHECK = 30
