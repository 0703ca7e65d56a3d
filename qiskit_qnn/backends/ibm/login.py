"""Whose credentials are used, and which of their instances pays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qiskit_ibm_runtime import IBMBackend
from qiskit_ibm_runtime.accounts import Account, AccountManager, AccountNotFoundError
from qiskit_ibm_runtime.exceptions import IBMAccountError

from qiskit_qnn.backends.ibm.faults import HOW_TO_SAVE, ClientCaller, TransientError
from qiskit_qnn.backends.ibm.service import Service
from qiskit_qnn.errors import ConfigError, JobError

_CREDENTIALS = ("channel", "token", "url", "proxies", "verify", "private_endpoint")


@dataclass(repr=False)
class Login:
    """IBM credentials: the saved account of this name, the default one, or a backend object's."""

    name: str | None
    device_object: IBMBackend | None = None

    def __post_init__(self) -> None:
        self._account = self._find_account()
        self._caller = ClientCaller(self._account.token)
        self._services: dict[str, Service] = {}

    def paying_service(self, instance: str | None) -> Service:
        """Connect to the instance named here or in the account, or else to a free one."""
        named = instance or self._account.instance
        named = None if named == "auto" else named
        if self.device_object is not None:
            eligible = [i for i in self._instances if i["crn"] == self.device_object._instance]
            # Naming one instance is no leave to spend on another that the object fell to.
            names = {instance, self._account.instance}
            named = next((i["crn"] for i in eligible if names & {i["crn"], i["name"]}), None)
        elif named:
            eligible = [i for i in self._instances if named in (i["crn"], i["name"])]
        else:
            eligible = [i for i in self._instances if self._is_preferred(i)]
        if not named:
            eligible = [i for i in eligible if i["pricing_type"] == "free"]
        if eligible and (len(eligible) == 1 or not named):
            return self.service(eligible[0]["crn"])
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

    def service(self, crn: str) -> Service:
        """Connect to the instance with this CRN, or reuse the connection."""
        if crn not in self._services:
            if crn not in (instance["crn"] for instance in self._instances):
                raise JobError(
                    f"These credentials can't reach the instance {crn}, which holds this run's "
                    "job. Use the account that sent it."
                )
            self._services[crn] = self._caller.with_retries(
                "connect to IBM",
                lambda: Service(self._caller, crn, self.service, **self._credentials()),
            )
        return self._services[crn]

    @cached_property
    def _instances(self) -> list[dict[str, Any]]:
        def list_instances() -> list[dict[str, Any]]:
            instances: list[dict[str, Any]] = self._account.list_instances()
            plans = {instance["pricing_type"] for instance in instances}
            # The client hides a failure to read a plan, which may have been the free one.
            if "unknown" in plans and "free" not in plans and next(doubts, False):
                raise TransientError("IBM's catalogue of plans didn't answer.")
            return instances

        doubts = iter([True, True])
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
        raise ConfigError(f"{problem} {HOW_TO_SAVE}")
