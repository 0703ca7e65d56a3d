"""Telling transient faults of IBM's service from lasting ones, and retrying the former."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ibm_cloud_sdk_core import ApiException
from qiskit.exceptions import QiskitError
from qiskit.providers.exceptions import QiskitBackendNotFoundError
from requests import RequestException, Response
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.errors import JobError, OneJobError, QNNError
from qiskit_qnn.notices import notify

T = TypeVar("T")

HOW_TO_SAVE = (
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


class RejectedError(RefusedError, OneJobError):
    """The service refused a request because of its content."""


def pause_after(tries: int) -> float:
    """Give the seconds to wait after this many failures, with exponential backoff."""
    return min(pace.FIRST_PAUSE * 2.0 ** (tries - 1), pace.LONGEST_PAUSE)


@dataclass(frozen=True)
class ClientCaller:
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

        def pause(state: RetryCallState) -> float:
            return max(pause_after(state.attempt_number), _fault(state).retry_after)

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
            return RefusedError(f"IBM refused the credentials with {answer}. {HOW_TO_SAVE}")
        kinds = {404: NotFoundError, **dict.fromkeys([400, 413, 422], RejectedError)}
        kind = kinds.get(status, RefusedError)
        return kind(f"IBM refused the request with {answer}.")


def _fault(state: RetryCallState) -> TransientError:
    fault = state.outcome and state.outcome.exception()
    assert isinstance(fault, TransientError)
    return fault


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes, including those that the client hides with ``from None``."""
    while error is not None and not isinstance(error, QNNError):
        yield error
        error = error.__cause__ or error.__context__
