"""Chooses the address at which a copy listens."""

import contextlib
import ipaddress
import os
import socket
from urllib.parse import urlsplit

import psutil

from tilewright.core.errors import RefusedError

NETWORK_VARIABLE = "TILEWRIGHT_HEAD_IP"
_ANY_PORT = 9
_CONNECT_SECONDS = 3.0


def own_address() -> str:
    """This machine's address on the network of TILEWRIGHT_HEAD_IP.

    Without that, it is the one that the machine's name stands for, or else that of the first interface which is up.
    """
    if chosen := os.environ.get(NETWORK_VARIABLE):
        try:
            return _address_towards(_any_host_of(chosen))
        except (OSError, ValueError) as error:
            raise RefusedError(
                f"{NETWORK_VARIABLE} is {chosen}, and this machine has no address there ({error}). "
                "Set it to an address on the network that the copies share, or to that network, as in 10.1.0.0/16."
            ) from None
    states = psutil.net_if_stats()
    addresses: list[str] = [
        each.address
        for name, interface in psutil.net_if_addrs().items()
        for each in interface
        if each.family == socket.AF_INET and name in states and states[name].isup
        if not ipaddress.ip_address(each.address).is_loopback
    ]
    if len(addresses) > 1:
        with contextlib.suppress(OSError):
            if (named := socket.gethostbyname(socket.gethostname())) in addresses:
                return named
    return addresses[0] if addresses else "127.0.0.1"


def _any_host_of(text: str) -> str:
    """A host's name or address as it is, or the first address of a network such as 10.1.0.0/16."""
    return str(next(iter(ipaddress.ip_network(text, strict=False).hosts()))) if "/" in text else text


def _address_towards(host: str) -> str:
    """The address from which this machine would send to a host. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def address_seen_by(head: str) -> str:
    """Connects to HOST:PORT, and returns this machine's address in that connection. Raises OSError if it cannot."""
    parts = urlsplit(f"//{head}")
    with socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS) as connection:
        return str(connection.getsockname()[0])
