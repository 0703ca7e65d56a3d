"""A stand-in for IBM's service on 127.0.0.1, which the real client talks to. It injects faults."""

import json
import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import jwt

from tests.support.ibm_cloud import Cloud, HttpError

# The client uses an account's URL as it stands, port included, only if it holds this word.
_API = "/experimental"
ROUTES = {
    "token": "POST /identity/token",
    "search": "POST /v3/resources/search",
    "catalog": "GET /catalog/([^/]+)",
    "list_devices": f"GET {_API}/backends",
    "describe_device": f"GET {_API}/backends/([^/]+)/(configuration|properties|status)",
    "usage": f"GET {_API}/instances/usage",
    "submit": f"POST {_API}/jobs",
    "list_jobs": f"GET {_API}/jobs",
    "job": f"GET {_API}/jobs/([^/]+)",
    "results": f"GET {_API}/jobs/([^/]+)/results",
    "metrics": f"GET {_API}/jobs/([^/]+)/metrics",
    "cancel": f"POST {_API}/jobs/([^/]+)/cancel",
    "open_session": f"POST {_API}/sessions",
    "session": f"GET {_API}/sessions/([^/]+)",
    "close_session": f"PATCH {_API}/sessions/([^/]+)",
}
#: Values for qiskit_qnn.backends.ibm.pace under which retries take no time worth waiting for.
QUICK_PACE = {
    "FIRST_PAUSE": 0.01,
    "LONGEST_PAUSE": 0.02,
    "LOOKS": (0.0, 0.02, 0.06),
    "UNSEEN_HOLD": 0.004,
    "FIRST_POLL": 0.001,
    "LONGEST_POLL": 0.01,
    "SUBMISSION_FACTOR": 1,
    "POLLS_FOR_BILLS": 3,
    "POLLS_OF_UNKNOWN_STATUS": 5,
}


class Request(NamedTuple):
    crn: str | None
    query: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def form(self):
        return parse_qs(self.body.decode())


@dataclass
class Fault:
    """What happens to ``times`` requests on a route, once ``skip`` of them have passed.

    ``answer`` is an HTTP status, "drop", "stall", "garble", or None for the right answer. With
    ``after_acting`` the service does what was asked first. ``then`` is called before answering.
    The service does nothing for the first ``delay`` seconds.
    """

    route: str
    answer: int | str | None = None
    times: float = 1
    skip: int = 0
    after_acting: bool = False
    retry_after: int | None = None
    then: Callable[[], object] | None = None
    delay: float = 0.0


class IbmServer(Cloud):
    def __init__(self):
        super().__init__()
        self.faults, self.requests = [], Counter()
        self.lock, self.stopped = threading.RLock(), threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.cloud = self
        self.address = f"http://127.0.0.1:{self._http.server_port}"
        #: What an account's ``url`` must be.
        self.url = self.address + _API

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self._http.shutdown()
        self._http.server_close()

    @property
    def environment(self):
        """The variables under which ``backend="ibm"`` comes here."""
        return {
            "QISKIT_IBM_TOKEN": self.api_key,
            "QISKIT_IBM_URL": self.url,
            "IAM_URL": self.address,
            "GLOBAL_SEARCH_URL": self.address,
            "GLOBAL_CATALOG_URL": f"{self.address}/catalog",
        }

    def inject(self, *arguments, **keywords):
        """Add a ``Fault``."""
        self.faults.append(Fault(*arguments, **keywords))
        assert self.faults[-1].route in ROUTES
        return self.faults[-1]

    def fault_for(self, route):
        self.requests[route] += 1
        for fault in self.faults:
            if fault.route == route and fault.times > 0:
                fault.skip -= 1
                if fault.skip < 0:
                    fault.times -= 1
                    return fault
        return Fault(route)


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        cloud, url = self.server.cloud, urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        request = Request(self.headers["Service-CRN"], parse_qs(url.query), self.rfile.read(length))
        if len(request.body) < length:
            return  # The client was killed while sending.
        line = f"{self.command} {url.path}"
        route, match = next((r, m) for r, p in ROUTES.items() if (m := re.fullmatch(p, line)))
        with cloud.lock:
            fault = cloud.fault_for(route)
        cloud.stopped.wait(fault.delay)
        with cloud.lock:
            if fault.answer is None or fault.after_acting:
                status, content = self._act(cloud, route, request, match.groups())
            if fault.then:
                fault.then()
        if fault.answer == "stall":
            cloud.stopped.wait()
        if fault.answer in ("drop", "stall"):
            return
        if fault.answer == "garble":
            status, content = 200, "<html>Sign in to this network</html>"
        elif fault.answer:
            status, content = fault.answer, {"errors": [{"message": "An injected fault."}]}
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            if fault.retry_after is not None:
                self.send_header("Retry-After", str(fault.retry_after))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PATCH = _serve

    def _act(self, cloud, route, request, names):
        try:
            if route != "token" and not self._is_signed_in(cloud):
                raise HttpError(401, "Unauthorized.")
            return 200, getattr(cloud, route)(request, *names)
        except HttpError as error:
            return error.status, {"errors": [{"message": error.message}]}

    def _is_signed_in(self, cloud):
        scheme, _, proof = self.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer":
            return proof == cloud.api_key
        return jwt.decode(proof, options={"verify_signature": False})["key"] == cloud.api_key[-4:]

    def log_message(self, *_):
        pass
