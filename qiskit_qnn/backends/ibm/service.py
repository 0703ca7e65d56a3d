"""IBM's client, made safe to send paid jobs through.

As shipped it repeats ``POST /jobs`` after a 5xx, which can create the job several times; it waits
for ever on a silent connection; and it reports an outage as an account with no devices. It has
no setting for any of these, so this module reaches for its transport.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qiskit_ibm_runtime import IBMBackend, QiskitRuntimeService, RuntimeJobV2
from qiskit_ibm_runtime.api.client import RuntimeClient
from qiskit_ibm_runtime.exceptions import RuntimeInvalidStateError
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from qiskit_qnn.backends.ibm import pace
from qiskit_qnn.backends.ibm.faults import ClientCaller, NotFoundError, RefusedError
from qiskit_qnn.backends.ibm.statuses import has_ended


class _OneTry(HTTPAdapter):
    """Sends each request once, and gives up on one that has stalled."""

    def send(self, request: PreparedRequest, *args: Any, **options: Any) -> Response:
        is_submission = request.method == "POST" and request.path_url.endswith("/jobs")
        timeout = pace.STALL * (pace.SUBMISSION_FACTOR if is_submission else 1)
        return super().send(request, *args, **{**options, "timeout": timeout})


class Service(QiskitRuntimeService):
    """The service of one instance. Make every request through ``caller``.

    ``of_instance`` gives the service of any of the account's instances, by its CRN.
    """

    def __init__(
        self,
        caller: ClientCaller,
        crn: str,
        of_instance: Callable[[str], "Service"],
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
        return list(self.jobs(job_tags=[tag], include_mocks=True))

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


def cancel_job(job: RuntimeJobV2) -> bool:
    """Cancel a job unless it has ended. Returns whether it was cancelled."""
    if has_ended(job.status()):
        return False
    # It may have ended in the meantime.
    with suppress(RuntimeInvalidStateError):
        job.cancel()
    return bool(job.cancelled())
