"""What a job's status means. IBM's client passes on, in capitals, any that it doesn't know."""

#: How far a job has come, for the statuses of one that may yet give a result.
PROGRESS = {"DONE": 3, "RUNNING": 2, "QUEUED": 1, "INITIALIZING": 1}


def has_ended(status: str) -> bool:
    return status == "DONE" or status.startswith(("ERROR", "FAILED", "CANCELLED"))


def ran_too_long(status: str) -> bool:
    return "RAN TOO LONG" in status


def was_cancelled(status: str) -> bool:
    return status.startswith("CANCELLED") and not ran_too_long(status)
