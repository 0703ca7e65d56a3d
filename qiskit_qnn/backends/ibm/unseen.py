"""Accounting for a job that may have reached the service, but isn't in its list of jobs.

Such a job gets a charge of its own, which costs nothing. For a short time that charge holds room
under the cap for the job. For a longer time it makes every run on the ledger look for the job.
"""

import time
from functools import partial

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.service import Service, cancel_job
from qiskit_qnn.notices import notify
from qiskit_qnn.runs.ledger import SECONDS, Charge, Ledger

_SUFFIX = "/unseen"


def copy_tag(tag: str, job_id: str) -> str:
    """Give the ledger's tag for a duplicate job, which the service has under the same ``tag``."""
    return f"{tag}/{job_id}"


def mark_unseen(ledger: Ledger, tag: str, is_abandoned: bool = False) -> None:
    """Turn the reservation of a job that was sent and not found into an unseen charge."""
    if not ledger.starting_with(tag):
        return
    with ledger.editing(SECONDS) as charges:
        reserved, unseen = charges.pop(tag, None), charges.get(tag + _SUFFIX)
        if reserved:
            unseen = reserved.replace(
                amount=0.0,
                limit=max(reserved.limit, unseen.limit if unseen else 0.0),
                unseen_since=time.time(),
                unseen_hold=reserved.limit + (unseen.unseen_hold if unseen else 0.0),
            )
        if unseen:
            charges[tag + _SUFFIX] = unseen.replace(is_abandoned=is_abandoned)


def mark_seen(ledger: Ledger, tag: str, job_id: str, sends: int) -> None:
    """Remove the stand-in charges of a job that has been found and has the charge ``tag``."""
    ledger.release(copy_tag(tag, job_id), SECONDS)
    if sends == 1:
        ledger.release(tag + _SUFFIX, SECONDS)


def highest_limit(ledger: Ledger, tag: str) -> float:
    """Give the highest time limit that any attempt at a job was sent with."""
    return max((charge.limit for charge in ledger.starting_with(tag).values()), default=0.0)


def look_for_unseen(
    service: Service, ledger: Ledger, unseen_tag: str, unseen: Charge, waited: float
) -> None:
    """Charge for any unseen job that has turned up, and cancel it unless its run needs it.

    The caller has already been looking for ``waited`` seconds.
    """
    tag, once = unseen_tag.removesuffix(_SUFFIX), service.caller.once
    age = max(time.time() - (unseen.unseen_since or 0.0), waited)
    jobs = once(lambda: service.jobs_tagged(tag))
    found = unseen.replace(amount=unseen.estimate, unseen_since=None, unseen_hold=0.0)
    with ledger.editing(SECONDS) as charges:
        own = charges.get(tag)
        # While the run is sending again, a job with this tag may be the new one.
        is_sending = own is not None and own.remote_id is None
        others = [] if is_sending else [j for j in jobs if not own or j.job_id() != own.remote_id]
        for job in others:
            if copy_tag(tag, job.job_id()) not in charges:
                charges[copy_tag(tag, job.job_id())] = found.replace(remote_id=job.job_id())
        if charges.get(unseen_tag) == unseen:
            if age >= pace.UNSEEN_SEARCH and not is_sending:
                del charges[unseen_tag]
            elif age >= pace.UNSEEN_HOLD and unseen.unseen_hold:
                charges[unseen_tag] = unseen.replace(unseen_hold=0.0)
    # While the run's own job is in flight, the run chooses which of the two to keep.
    is_needless = own.stage != "open" if own else unseen.is_abandoned
    for job in others if is_needless else ():
        if once(partial(cancel_job, job)):
            notify(f"Cancelled the job {job.job_id()}, which IBM listed too late to be of use.")
