"""What the stand-in service knows and does: accounts, jobs, sessions and bills."""

import math
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from zlib import crc32

import jwt
import numpy as np

from tests.support.ibm_bills import Billing
from tests.support.ibm_device import RejectedError, ServedDevice, run_program

API_KEY = "key-for-the-local-stand-in-0123456789"
FREE = "crn:v1:bluemix:public:quantum-computing:us-east:a/1:free::"
PAID = "crn:v1:bluemix:public:quantum-computing:us-east:a/1:paid::"
INTERNAL_ERROR = {"reason": "Internal error.", "reason_code": 9999}
_PLANS = {FREE: ("my-open", "Open", "Free"), PAID: ("my-paid", "Pay-As-You-Go", "Paygo")}


class HttpError(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class ServedJob:
    id: str
    device: str
    instance: str
    tags: list
    session: str | None
    limit: int | None
    program: object
    seconds: float
    #: How many more questions about it are answered with "Queued".
    polls_left: float
    status: str = "Queued"
    reason: dict = field(default_factory=dict)
    billed: float = 0.0
    result: str = ""
    #: How often its bill has been asked for since it ended.
    bill_polls: int = 0

    @property
    def content(self):
        return tuple(item.circuit_arguments.data for item in self.program.items)

    @property
    def sets(self):
        return sum(math.prod(item.circuit_arguments.shape[:-1]) for item in self.program.items)


@dataclass
class ServedSession:
    id: str
    mode: str
    device: str
    max_time: int | None
    accepting: bool = True
    elapsed: float = 0.0


class Cloud:
    """Time passes only when a job is asked after, so tests needn't wait. Attributes may be set."""

    def __init__(self):
        self.api_key = API_KEY
        # The paid one comes first, to catch a client that takes the first it sees.
        self.instances = [PAID, FREE]
        self.devices, self.jobs, self.sessions = {}, {}, {}
        self.add_device("ibm_small", "lagos", queue_length=5)
        self.queue_polls = 0
        #: The ids of jobs that are left out of the list of jobs, as a new one may be for a while.
        self.unlisted = set()
        self.billing = Billing()
        #: Seconds on a session's clock before each job, over and above its QPU time.
        self.session_gap = 1.0
        self.quota_is_spent = False
        #: How the next jobs end, instead of completing: "Failed", "Cancelled" or any other status.
        self.endings = []
        #: Why a job fails.
        self.failure = INTERNAL_ERROR
        #: What becomes of a queued job when its group expires. IBM's guides also say "Cancelled".
        self.expired_status = "Failed"
        #: The status of a job that is cut off. IBM's client also knows "Cancelled - Ran too long".
        self.cut_off_status = "Cancelled"

    def add_device(self, name, snapshot, queue_length=0):
        self.devices[name] = ServedDevice(name, snapshot, queue_length)

    @property
    def completed(self):
        return [job for job in self.jobs.values() if job.status == "Completed"]

    @property
    def billed(self):
        clocks = [s.elapsed for s in self.sessions.values() if s.mode == "dedicated"]
        return sum(job.billed for job in self._billed_alone()) + sum(clocks)

    def drain(self):
        """Run all that is still queued, as the real service would in the end."""
        for job in self.jobs.values():
            job.polls_left = 0
            self._advance(job)

    def expire_sessions(self):
        for session in self.sessions.values():
            self._expire(session)

    # One method for each route in ibm_server.ROUTES.

    def token(self, request):
        if request.form.get("apikey") != [self.api_key]:
            raise HttpError(400, f"Provided API key {request.form.get('apikey')} was not found.")
        now = int(time.time())
        claims = {"iat": now, "exp": now + 3600, "key": self.api_key[-4:]}
        return {"access_token": jwt.encode(claims, "the client checks no signature" * 2)}

    def search(self, request):
        plans = [(crn, *_PLANS[crn]) for crn in self.instances]
        doc = {"extensions": {"allocated": True}}
        items = [
            {"crn": crn, "name": name, "service_plan_unique_id": plan, "tags": [], "doc": doc}
            for crn, name, plan, _ in plans
        ]
        return {"items": items}

    def catalog(self, request, plan):
        pricing = next(pricing for _, name, pricing in _PLANS.values() if name == plan)
        overview = {"en": {"display_name": plan}}
        return {"overview_ui": overview, "metadata": {"pricing": {"type": pricing}}}

    def list_devices(self, request):
        devices = [
            {
                "name": device.name,
                "status": {"name": device.status},
                "qubits": device.configuration["n_qubits"],
                "queue_length": device.queue_length,
            }
            for device in self.devices.values()
        ]
        return {"devices": devices}

    def describe_device(self, request, name, part):
        device = _find(self.devices, name)
        return {"state": True, "status": "active"} if part == "status" else getattr(device, part)

    def usage(self, request):
        # A bill counts against the quota only once it is final.
        pending = sum(job.billed for job in self._billed_alone() if not self._is_final(job))
        consumed = self.billing.of_instance(self.billed - pending)
        return consumed | {"usage_limit_reached": self._has_no_quota()}

    def submit(self, request):
        body = request.json
        device = _find(self.devices, body["backend"])
        session, tags = body.get("session_id"), body.get("tags", [])
        if session and not _find(self.sessions, session).accepting:
            raise HttpError(400, "The session has been closed.")
        if len(tags) > 8 or any(len(tag) > 86 for tag in tags):
            raise HttpError(400, "Too many tags, or too long a tag.")
        try:
            program, seconds = device.accept(body["params"])
        except RejectedError as error:
            raise HttpError(400, str(error)) from None
        name, limit = f"job{len(self.jobs)}", body.get("cost")
        self.jobs[name] = ServedJob(
            name, device.name, request.crn, tags, session, limit, program, seconds, self.queue_polls
        )
        return {"id": name, "backend": device.name}

    def list_jobs(self, request):
        tags = set(request.query.get("tags", ()))
        jobs = [j for j in self.jobs.values() if j.instance == request.crn and tags <= set(j.tags)]
        jobs = [job for job in jobs if job.id not in self.unlisted]
        page = jobs[::-1][int(request.query.get("offset", [0])[0]) :]
        page = page[: int(request.query["limit"][0])]
        listed = [_describe(job) | {"usage": self._usage_of(job)} for job in page]
        return {"jobs": listed, "count": len(jobs)}

    def job(self, request, name):
        job = self._own_job(request, name)
        self._advance(job)
        factor, cost = self.billing.forecast_factor, self.billing.price(job.seconds, job.sets)
        return _describe(job) | {"estimated_running_time_seconds": factor and factor * cost}

    def results(self, request, name):
        return self._own_job(request, name).result

    def metrics(self, request, name):
        job = self._own_job(request, name)
        usage = self._usage_of(job)
        job.bill_polls += job.status != "Queued"
        return {"usage": usage}

    def cancel(self, request, name):
        job = self._own_job(request, name)
        if job.status != "Queued":
            raise HttpError(409, "The job has ended.")
        job.status = "Cancelled"
        return ""

    def open_session(self, request):
        body, name = request.json, f"session{len(self.sessions)}"
        if body["mode"] == "dedicated" and request.crn == FREE:
            raise HttpError(400, "You are not authorized to run a session on the open plan.")
        self.sessions[name] = ServedSession(
            name, body["mode"], body["backend"], body.get("max_ttl")
        )
        return {"id": name}

    def session(self, request, name):
        session = _find(self.sessions, name)
        is_busy = any(job.session == name and job.status == "Queued" for job in self.jobs.values())
        is_closed, now = not (session.accepting or is_busy), datetime.now(UTC)
        started = now - timedelta(seconds=session.elapsed)
        return self.billing.of_session(session.elapsed) | {
            "id": name,
            "mode": session.mode,
            "backend_name": session.device,
            "state": "closed" if is_closed else "active",
            "accepting_jobs": session.accepting,
            "started_at": started.isoformat() if session.elapsed else None,
            "closed_at": now.isoformat() if is_closed else None,
        }

    def close_session(self, request, name):
        _find(self.sessions, name).accepting = False
        return ""

    def _own_job(self, request, name):
        return _find({k: job for k, job in self.jobs.items() if job.instance == request.crn}, name)

    def _billed_alone(self):
        dedicated = {s.id for s in self.sessions.values() if s.mode == "dedicated"}
        return [job for job in self.jobs.values() if job.session not in dedicated]

    def _is_final(self, job):
        return job.status != "Queued" and job.bill_polls >= self.billing.pending_polls

    def _usage_of(self, job):
        return self.billing.of_job(job.billed, self._is_final(job))

    def _has_no_quota(self):
        return self.quota_is_spent or self.billed >= (self.billing.quota or math.inf)

    def _expire(self, session):
        session.accepting = False
        for job in self.jobs.values():
            if job.session == session.id and job.status == "Queued":
                job.status, job.reason = self.expired_status, {"reason": "The session has ended."}

    def _advance(self, job):
        job.polls_left -= 1
        if job.status != "Queued" or job.polls_left >= 0 or self._has_no_quota():
            return
        session = self.sessions.get(job.session)
        on_the_clock = session and session.mode == "dedicated"
        if on_the_clock:
            session.elapsed = min(session.elapsed + self.session_gap, session.max_time)
            if session.elapsed == session.max_time:
                self._expire(session)
                return
        # A job that has begun runs to its own limit, even past the end of its session.
        job.status = self.endings.pop(0) if self.endings else "Completed"
        cost, limit = self.billing.price(job.seconds, job.sets), job.limit or math.inf
        if job.status == "Failed":
            job.billed, job.reason = min(1.0, limit), self.failure
        elif job.status == "Completed" and cost > limit:
            job.status, job.billed = self.cut_off_status, limit
            if job.status == "Cancelled":
                job.reason = {"reason": "Ran too long.", "reason_code": 1305}
        elif job.status == "Completed":
            # Seeded by the job, so that an interrupted fit can be compared with a calm one.
            repeats = sum(other.content == job.content for other in self.completed)
            rng = np.random.default_rng([crc32(repr(job.content).encode()), repeats])
            ran = cost - 2 - self.billing.extra if self.billing.shows_timings else None
            job.billed, job.result = cost, run_program(job.program, rng, ran)
        if session:
            session.elapsed += job.billed
        if on_the_clock and session.elapsed >= session.max_time:
            self._expire(session)


def _describe(job):
    return {
        "id": job.id,
        "backend": job.device,
        "program": {"id": "executor"},
        "state": {"status": job.status, **job.reason},
        "tags": job.tags,
        "session_id": job.session,
    }


def _find(things, name):
    if name not in things:
        raise HttpError(404, f"{name} was not found.")
    return things[name]
