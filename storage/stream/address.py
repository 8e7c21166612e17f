"""Where a stream goes, and the sockets that send or receive there."""

import contextlib
import re
import socket
import struct
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.errors import RefusedError

ETHERTYPE = 0x88B5  # IEEE 802's first for local use.

_INTERNET_URL = re.compile(
    r"(?P<scheme>tcp|udp)://(?:\[(?P<ipv6>[0-9a-f:.]+(?:%[\w.-]+)?)\]|(?P<host>[\w.-]*)):(?P<port>\d{1,5})/?",
    re.ASCII | re.IGNORECASE,
)
_ETHERNET_URL = re.compile(
    r"eth://(?P<interface>[\w.@-]{1,15})(?:/(?P<mac>(?:[0-9a-f]{2}[:-]){5}[0-9a-f]{2})?)?", re.ASCII | re.IGNORECASE
)
_RECEIVE_BUFFER_BYTES = 32 << 20
_MAX_PACKET_BYTES = 0xFFFF

# Constants of Linux that Python's socket module lacks.
_SIOCGIFMTU = 0x8921
_SO_RCVBUFFORCE = 33
_IP_MTU = 14
_IPV6_MTU = 24

# The bytes of a packet that its IP and UDP headers take.
_UDP_HEADER_BYTES = {socket.AF_INET: 28, socket.AF_INET6: 48}


class DatagramSender(NamedTuple):
    """An open socket for sending datagrams to one place."""

    sock: socket.socket
    destination: Any  # The socket address, in the form of the socket's family.
    max_datagram_bytes: int


@dataclass(frozen=True)
class Address:
    """The parsed URL of a stream."""

    scheme: str  # "tcp", "udp" or "eth".
    host: str  # For raw Ethernet, the name of the interface.
    port: int = 0
    mac: bytes = b""  # For raw Ethernet, the receiver's MAC address.

    @classmethod
    def parse(cls, url: object, *, listening: bool = False) -> "Address":
        """Parses a stream's URL, or refuses it.

        A listener may leave out the host for loopback, and the MAC. Its port 0 is any that is free.
        """
        text = str(url)
        if match := _INTERNET_URL.fullmatch(text):
            host = match["ipv6"] or match["host"]
            port = int(match["port"])
            has_valid_labels = all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
            is_valid_host = has_valid_labels or (listening and not host)
            is_valid_port = 0 < port < 1 << 16 or (listening and port == 0)
            if is_valid_host and is_valid_port:
                return cls(match["scheme"].lower(), host or "127.0.0.1", port)
        match = _ETHERNET_URL.fullmatch(text)
        if match and (listening or match["mac"]):
            if sys.platform != "linux":
                raise RefusedError("Raw Ethernet needs Linux. Use udp:// or tcp://.")
            return cls("eth", match["interface"], mac=bytes.fromhex(re.sub("[:-]", "", match["mac"] or "")))
        raise RefusedError(
            f"{text!r} is no address of a stream. Give tcp://HOST:PORT, udp://HOST:PORT or eth://INTERFACE/MAC, "
            "such as eth://eth1/02:00:00:00:00:01."
        )

    def __str__(self) -> str:
        if self.scheme == "eth":
            return f"eth://{self.host}/{self.mac.hex(':')}".rstrip("/")
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def reliable(self) -> bool:
        """Whether frames are acknowledged, as over TCP. The other schemes send datagrams, which may be lost."""
        return self.scheme == "tcp"

    def explain(self, error: OSError) -> str:
        """The cause of a socket's error at this address, as part of a sentence."""
        if self.scheme == "eth" and isinstance(error, PermissionError):
            return (
                "raw Ethernet needs the capability CAP_NET_RAW. Run as root, or grant it with "
                "`--cap-add NET_RAW` in a container or `AmbientCapabilities=CAP_NET_RAW` in systemd"
            )
        return error.strerror or str(error)

    def open_datagram_sender(self, mtu_limit: int | None) -> DatagramSender:
        """Opens a socket for datagrams, whose size is to stay within both the route's MTU and `mtu_limit`."""
        sock, destination = self._open_socket()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock)
            if self.scheme == "eth":
                mtu = _interface_mtu(sock, self.host)
                header_bytes = 0
            else:
                mtu = _route_mtu(sock.family, destination)
                header_bytes = _UDP_HEADER_BYTES[sock.family]
            on_failure.pop_all()
        return DatagramSender(sock, destination, min(mtu, mtu_limit or mtu, _MAX_PACKET_BYTES) - header_bytes)

    def open_listening_socket(self) -> socket.socket:
        """Opens a socket that is bound to this address, and ready for connections or datagrams."""
        sock, socket_address = self._open_socket()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock)
            if self.reliable:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            else:
                for option in (socket.SO_RCVBUF, _SO_RCVBUFFORCE):  # The second passes the system's limit, if allowed.
                    with contextlib.suppress(OSError):
                        sock.setsockopt(socket.SOL_SOCKET, option, _RECEIVE_BUFFER_BYTES)
            sock.bind(socket_address)
            if self.reliable:
                sock.listen(socket.SOMAXCONN)
            on_failure.pop_all()
        return sock

    def _open_socket(self) -> tuple[socket.socket, Any]:
        """A new socket for this scheme, and this address in the form that the socket takes."""
        if self.scheme == "eth":
            return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM), (self.host, ETHERTYPE, 0, 0, self.mac)
        socket_type = socket.SOCK_STREAM if self.reliable else socket.SOCK_DGRAM
        candidates = socket.getaddrinfo(self.host, self.port, type=socket_type)
        # IPv4 first, so that both ends take the same of a name that has both.
        family, *_, socket_address = min(candidates, key=lambda candidate: candidate[0])
        return socket.socket(family, socket_type), socket_address


def _interface_mtu(sock: socket.socket, interface: str) -> int:
    import fcntl

    # A `struct ifreq` has 40 bytes: the interface's name in the first 16, and then the answer.
    ifreq = fcntl.ioctl(sock, _SIOCGIFMTU, struct.pack("40s", interface.encode()))
    return int(struct.unpack_from("i", ifreq, 16)[0])


def _route_mtu(family: socket.AddressFamily, destination: Any) -> int:
    """The MTU of the route to a destination.

    Only a connected socket knows its route. The sender's own is not connected, or it would fail whenever nobody
    listens.
    """
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(destination)
        if family == socket.AF_INET:
            return probe.getsockopt(socket.IPPROTO_IP, _IP_MTU)
        return probe.getsockopt(socket.IPPROTO_IPV6, _IPV6_MTU)
