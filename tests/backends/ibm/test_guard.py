"""The audit events are raised by hand: no test dials out, even to be refused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from qiskit_ibm_runtime.accounts import management


def events(host):
    address = (host, 443)
    return [
        ("socket.connect", None, address),
        ("socket.sendto", None, address),
        ("socket.sendmsg", None, address),
        ("socket.getnameinfo", address),
        ("socket.getaddrinfo", host, 443, 0, 0, 0),
        ("socket.gethostbyname", host),
        ("socket.gethostbyaddr", host),
    ]


@pytest.mark.parametrize("host", ["service.invalid", "192.0.2.1", "2001:db8::1", b"a.invalid"])
def test_other_hosts_are_refused(host):
    for event in events(host):
        # By its words: in a pytest-xdist worker, the guard loaded at start-up answers first.
        with pytest.raises(PermissionError, match="only this machine"):
            sys.audit(*event)


def test_this_machine_is_allowed():
    allowed = [*events("127.0.0.1"), *events("::1"), *events("localhost")]
    assert not any(sys.audit(*event) for event in [*allowed, ("socket.connect", None, "/a.sock")])


def test_child_processes_are_guarded():
    code = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 443))"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "OutsideAddressError" in child.stderr


def test_the_users_own_account_is_out_of_reach():
    assert not [name for name in os.environ if name.startswith("QISKIT_IBM_")]
    assert Path.home().name.startswith("qiskit-qnn-home-")
    assert Path(management._DEFAULT_ACCOUNT_CONFIG_JSON_FILE).is_relative_to(Path.home())
