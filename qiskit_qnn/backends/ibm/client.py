"""IBM's client, made safe to send paid jobs through: its login, its faults and its retries.

As shipped it repeats ``POST /jobs`` after a 5xx, which can create the job several times; it waits
for ever on a silent connection; and it reports an outage as an account with no devices. It has
no setting for any of these, so this module reaches for its transport.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from ibm_cloud_sdk_core import ApiException
from qiskit.exceptions import QiskitError
from qiskit.providers.exceptions import QiskitBackendNotFoundError
from qiskit_ibm_runtime import IBMBackend, QiskitRuntimeService, RuntimeJobV2
from qiskit_ibm_runtime.accounts import Account, AccountManager, AccountNotFoundError
from qiskit_ibm_runtime.api.client import RuntimeClient
from qiskit_ibm_runtime.exceptions import IBMAccountError, RuntimeInvalidStateError
from requests import PreparedRequest, RequestException, Response
from requests.adapters import HTTPAdapter
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
)

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import ConfigError, JobError, OneJobError, QNNError
from qiskit_qnn.notices import notify

T = TypeVar("T")

#: How far a job has come, for the statuses of one that may yet give a result.
#: IBM's client passes on, in capitals, any status that it doesn't know.
PROGRESS = {"DONE": 3, "RUNNING": 2, "QUEUED": 1, "INITIALIZING": 1}
_PAGE = 20
_CREDENTIALS = ("channel", "token", "url", "proxies", "verify", "private_endpoint")
_HOW_TO_SAVE = (
    "Create an API key on IBM Quantum Platform, then save it with "
    "QiskitRuntimeService.save_account(token=...) or set QISKIT_IBM_TOKEN."
)


class TransientError(JobError):
    """A fault that may be gone at the next attempt."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RefusedError(JobError):
    """The service refused a request, and so did nothing."""


class NotFoundError(RefusedError):
    """The service has no such job, session or device."""


class _RejectedError(RefusedError, OneJobError):
    """The service refused a request because of its content."""


@dataclass(frozen=True)
class _Caller:
    """Calls IBM's client, and raises its errors as ours, with ``secret`` removed from them."""

    secret: str = field(repr=False)

    def once(self, call: Callable[[], T]) -> T:
        """Make a call with no retry."""
        try:
            return call()
        except QNNError:
            raise
        except (QiskitError, RequestException, ApiException, ValueError) as error:
            fault = self._translate(error)
        # Raised out here, so that it keeps no link to an error whose request holds the key.
        raise fault

    def with_retries(self, doing: str, call: Callable[[], T], tries: int | None = None) -> T:
        """Make a call, retrying transient faults. ``doing`` completes "Couldn't …" in messages."""
        tries = tries or pace.TRIES
        backoff = wait_exponential(multiplier=pace.FIRST_PAUSE, max=pace.LONGEST_PAUSE)

        def pause(state: RetryCallState) -> float:
            return max(backoff(state), _fault(state).retry_after)

        def announce(state: RetryCallState) -> None:
            notify(
                f"Couldn't {doing}: {_fault(state)} Trying again in {state.upcoming_sleep:.3g} s "
                f"(try {state.attempt_number + 1} of {tries})."
            )

        def give_up(state: RetryCallState) -> T:
            raise JobError(f"Couldn't {doing} in {tries} tries: {_fault(state)}")

        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(tries),
            wait=pause,
            before_sleep=announce,
            retry_error_callback=give_up,
        )
        return retrying(lambda: self.once(call))

    def redact(self, text: str) -> str:
        """Remove the API key from a text."""
        for piece in self.secret.split():
            text = text.replace(piece, "***")
        return text

    def _translate(self, error: Exception) -> JobError:
        for link in _chain(error):
            if isinstance(link, ApiException) and link.http_response is not None:
                return self._from_response(link.http_response)
            if isinstance(link, RequestException) and link.response is not None:
                return self._from_response(link.response)
            if isinstance(link, RequestException):
                return TransientError(f"the connection to IBM failed ({type(link).__name__}).")
        if isinstance(error, QiskitBackendNotFoundError):
            return NotFoundError("IBM doesn't offer the device.")
        return JobError(f"IBM's client failed: {self.redact(str(error))}")

    def _from_response(self, response: Response) -> JobError:
        status = response.status_code
        body = " ".join(self.redact(response.text).split())[:300]
        answer = f"{status} ({body})" if body else str(status)
        # Below 400, the answer couldn't be read: a network's sign-in page, say.
        if status < 400 or status >= 500 or status in (408, 429):
            asked = response.headers.get("Retry-After", "")
            wait = min(float(asked), pace.LONGEST_RETRY_AFTER) if asked.isdecimal() else 0.0
            return TransientError(f"IBM answered {answer}.", wait)
        if status == 401 or response.url.endswith("/identity/token"):
            return RefusedError(f"IBM refused the credentials with {answer}. {_HOW_TO_SAVE}")
        kinds = {404: NotFoundError, **dict.fromkeys([400, 413, 422], _RejectedError)}
        kind = kinds.get(status, RefusedError)
        return kind(f"IBM refused the request with {answer}.")


class Runtime(QiskitRuntimeService):
    """IBM's runtime service for one instance. Make every request through ``caller``.

    ``of_instance`` gives the runtime of any of the account's instances, by its CRN.
    """

    def __init__(
        self,
        caller: _Caller,
        crn: str,
        of_instance: Callable[[str], "Runtime"],
        **credentials: Any,
    ) -> None:
        self.caller, self.crn, self.of_instance = caller, crn, of_instance
        self._devices: dict[str, IBMBackend] = {}
        super().__init__(instance=crn, **credentials)

    @property
    def client(self) -> RuntimeClient:
        return self._active_api_client

    def listed_devices(self) -> dict[str, dict[str, Any]]:
        """Fetch each device's current size, status and queue length."""
        return {device["name"]: device for device in self.client.list_backends(True)}

    def device(self, name: str) -> IBMBackend:
        if name not in self._devices:
            self.check_offered(name)
            # Fetched first, because backend() would report a failure here as "no such device".
            self.client.backend_configuration(name)
            self._devices[name] = self.backend(name, use_fractional_gates=False)
        return self._devices[name]

    def check_offered(self, name: str) -> None:
        """Raise ``RefusedError`` if the instance no longer has this device."""
        if name not in self.listed_devices():
            raise RefusedError(
                f"The device {name} is retired, or no longer offered to this instance. A run "
                "stays on the device that it began on; `qiskit-qnn runs --export` saves a fit's "
                "best model so far."
            )

    def jobs_tagged(self, tag: str) -> list[RuntimeJobV2]:
        """List the jobs with this tag. ``jobs`` would ask for ever if IBM's count is too high."""
        listed: dict[str, dict[str, Any]] = {}
        while True:
            page = self.client.jobs_get(_PAGE, len(listed), job_tags=[tag], include_mocks=True)
            new = {job["id"]: job for job in page["jobs"] if job["id"] not in listed}
            listed |= new
            if not new or len(listed) == page.get("count"):
                return [self._decode_job(job) for job in listed.values()]

    def accepts_jobs(self, group_id: str) -> bool:
        """Whether a batch or a session is still open to new jobs."""
        try:
            details = self.caller.once(lambda: self.client.session_details(group_id))
        except NotFoundError:
            return False
        is_closed = details.get("state") in ("closed", "pending_closed")
        return bool(details.get("accepting_jobs")) and not is_closed

    def check_quota(self) -> None:
        """Raise if the quota is spent. The client only warns, and its job then never runs."""
        if self.usage().get("usage_limit_reached"):
            raise RefusedError(
                "The IBM instance has no quota left. Wait until it renews, or name another "
                "'instance' in the entry."
            )

    def _discover_backends_from_instance(self, instance: str) -> list[tuple[str, bool]]:
        # This is the first request that the constructor makes through the client.
        for scheme in ("http://", "https://"):
            self.client._session.mount(scheme, _OneTry())
        devices = self.listed_devices()
        return [(name, device.get("class") == "mock") for name, device in devices.items()]


@dataclass(repr=False)
class Login:
    """IBM credentials: the saved account of this name, the default one, or a backend object's."""

    name: str | None
    device_object: IBMBackend | None = None

    def __post_init__(self) -> None:
        self._account = self._find_account()
        self._caller = _Caller(self._account.token)
        self._runtimes: dict[str, Runtime] = {}

    def paying_runtime(self, instance: str | None) -> Runtime:
        """Connect to the instance named here or in the account, or else to a free one."""
        named = instance or self._account.instance
        named = None if named == "auto" else named
        if self.device_object is not None:
            eligible = [i for i in self._instances if i["crn"] == self.device_object._instance]
            # Use the backend object's paid instance only if the user named that instance.
            names = {instance, self._account.instance}
            named = next((i["crn"] for i in eligible if names & {i["crn"], i["name"]}), None)
        elif named:
            eligible = [i for i in self._instances if named in (i["crn"], i["name"])]
        else:
            eligible = [i for i in self._instances if self._is_preferred(i)]
        if not named:
            eligible = [i for i in eligible if i["pricing_type"] == "free"]
        if eligible and (len(eligible) == 1 or not named):
            return self.runtime(eligible[0]["crn"])
        if eligible:
            listed = ", ".join(i["crn"] for i in eligible)
            raise ConfigError(f"Several IBM instances are called {named!r}. Give a CRN: {listed}.")
        listed = ", ".join(f"{i['name']!r} ({i['plan']})" for i in self._instances) or "none"
        problem = (
            f"This IBM account has no instance {named!r}."
            if named
            else "No named instance and no free one fits. A paid plan is used only when the "
            "entry's 'instance' or the saved account names it."
        )
        raise ConfigError(f"{problem} The account's instances: {listed}.")

    def runtime(self, crn: str) -> Runtime:
        """Connect to the instance with this CRN, or reuse the connection."""
        if crn not in self._runtimes:
            if crn not in (instance["crn"] for instance in self._instances):
                raise JobError(
                    f"These credentials can't reach the instance {crn}, which holds this run's "
                    "job. Use the account that sent it."
                )
            self._runtimes[crn] = self._caller.with_retries(
                "connect to IBM",
                lambda: Runtime(self._caller, crn, self.runtime, **self._credentials()),
            )
        return self._runtimes[crn]

    @cached_property
    def _instances(self) -> list[dict[str, Any]]:
        def list_instances() -> list[dict[str, Any]]:
            instances: list[dict[str, Any]] = self._account.list_instances()
            plans = {instance["pricing_type"] for instance in instances}
            # The client hides a failure to read a plan, which may have been the free one.
            if "unknown" in plans and "free" not in plans and next(doubts, False):
                raise TransientError("IBM's catalogue of plans didn't answer.")
            return instances

        doubts = iter([True, True])  # The third such answer is believed.
        return self._caller.with_retries("sign in to IBM", list_instances)

    def _is_preferred(self, instance: dict[str, Any]) -> bool:
        tags = {tag.lower() for tag in self._account.tags or ()}
        region = self._account.region or ""
        return region in instance["crn"] and tags <= set(instance["tags"] or ())

    def _credentials(self) -> dict[str, Any]:
        if self.device_object is None:
            return {"name": self.name}
        # A service of our own, so that the user's keeps its retries and time limits.
        saved = self._account.to_saved_format()
        resolver = self.device_object.service._url_resolver
        return {"url_resolver": resolver, **{key: saved.get(key) for key in _CREDENTIALS}}

    def _find_account(self) -> Account:
        if self.device_object is not None:
            return Account.from_saved_format(self.device_object.service.active_account())
        try:
            account = AccountManager.get(name=self.name).validate()
        except AccountNotFoundError:
            problem = (
                f"No IBM account is saved under the name {self.name!r} (save_account's name=)."
                if self.name
                else "No IBM credentials were found."
            )
        except (IBMAccountError, ValueError, OSError) as error:
            # The client's own message may quote the key.
            problem = f"The saved IBM account can't be read ({type(error).__name__})."
        else:
            if account.token.split() == [account.token]:
                return account
            problem = "The IBM API key holds a space or a line break."
        raise ConfigError(f"{problem} {_HOW_TO_SAVE}")


def cancel_job(job: RuntimeJobV2) -> bool:
    """Cancel a job unless it has ended. Returns whether it was cancelled."""
    if has_ended(job.status()):
        return False
    # It may have ended in the meantime.
    with suppress(RuntimeInvalidStateError):
        job.cancel()
    return bool(job.cancelled())


def has_ended(status: str) -> bool:
    return status == "DONE" or status.startswith(("ERROR", "FAILED", "CANCELLED"))


def ran_too_long(status: str) -> bool:
    return "RAN TOO LONG" in status


def was_cancelled(status: str) -> bool:
    return status.startswith("CANCELLED") and not ran_too_long(status)


def _fault(state: RetryCallState) -> TransientError:
    fault = state.outcome and state.outcome.exception()
    assert isinstance(fault, TransientError)
    return fault


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes, including those that the client hides with ``from None``."""
    while error is not None and not isinstance(error, QNNError):
        yield error
        error = error.__cause__ or error.__context__


class _OneTry(HTTPAdapter):
    """Sends each request once, and gives up on one that has stalled."""

    def send(self, request: PreparedRequest, *args: Any, **options: Any) -> Response:
        is_submission = request.method == "POST" and request.path_url.endswith("/jobs")
        timeout = pace.STALL * (pace.SUBMISSION_FACTOR if is_submission else 1)
        return super().send(request, *args, **{**options, "timeout": timeout})
