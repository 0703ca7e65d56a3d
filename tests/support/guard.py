"""Refuses every network address but this machine's own.

IBM's client calls IBM's real hosts unless told otherwise, so this is in place before any test.
"""

import ipaddress
import sys

_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}


class OutsideAddressError(PermissionError):
    pass


def install():
    sys.addaudithook(_check)


def _check(event, arguments):
    if event in _SENDS or event == "socket.getnameinfo":
        address = arguments[-1]
        # A Unix socket's address is a path, and a connected socket's is None.
        host = address[0] if isinstance(address, tuple) else None
    elif event in _LOOKUPS:
        host = arguments[0]
    else:
        return
    if host is not None and not _is_loopback(host):
        raise OutsideAddressError(f"Tests may reach only this machine, not {host!r}.")


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
