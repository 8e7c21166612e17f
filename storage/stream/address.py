"""Where a stream goes, and the sockets that send or receive there."""

import contextlib
import re
import socket
import struct
import sys
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import RefusedError

ETHERTYPE = 0x88B5  # IEEE 802's first for local use.

_INTERNET = re.compile(r"(tcp|udp)://(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]*)):(\d{1,5})/?", re.A | re.I)
_ETHERNET = re.compile(r"eth://([\w.@-]{1,15})(?:/((?:[0-9a-f]{2}[:-]){5}[0-9a-f]{2})?)?", re.A | re.I)
_SIOCGIFMTU = 0x8921
# For each family: the option that gives a route's MTU, and the headers within that.
_ROUTES = {socket.AF_INET: (socket.IPPROTO_IP, 14, 28), socket.AF_INET6: (socket.IPPROTO_IPV6, 24, 48)}
_SO_RCVBUFFORCE = 33
_RECEIVE_BUFFER = 32 << 20


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str  # Or an interface.
    port: int = 0
    mac: bytes = b""

    @classmethod
    def parse(cls, url: object, *, listening: bool = False) -> "Address":
        """A listener may leave out the host for loopback, and the MAC. Its port 0 is any that is free."""
        text = str(url)
        if match := _INTERNET.fullmatch(text):
            host, port = match[2] or match[3], int(match[4])
            named = all(0 < len(part) < 64 for part in host.removesuffix(".").split("."))
            if port < 1 << 16 and (named or (listening and not host)) and (listening or port):
                return cls(match[1].lower(), host or "127.0.0.1", port)
        if (match := _ETHERNET.fullmatch(text)) and (listening or match[2]):
            if sys.platform != "linux":
                raise RefusedError("Raw Ethernet needs Linux. Use udp:// or tcp://.")
            return cls("eth", match[1], mac=bytes.fromhex(re.sub("[:-]", "", match[2] or "")))
        raise RefusedError(
            f"{text!r} is no address of a stream. Give tcp://HOST:PORT, udp://HOST:PORT or eth://INTERFACE/MAC, "
            "such as eth://eth1/02:00:00:00:00:01."
        )

    def __str__(self) -> str:
        if self.scheme == "eth":
            return f"eth://{self.host}/{self.mac.hex(':')}".rstrip("/")
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def reliable(self) -> bool:
        return self.scheme == "tcp"

    def explain(self, error: OSError) -> str:
        if self.scheme == "eth" and isinstance(error, PermissionError):
            return (
                "raw Ethernet needs the capability CAP_NET_RAW. Run as root, or grant it with "
                "`--cap-add NET_RAW` in a container or `AmbientCapabilities=CAP_NET_RAW` in systemd"
            )
        return error.strerror or str(error)

    def datagram_sender(self, most: int | None) -> tuple[socket.socket, Any, int]:
        """A socket, its destination, and the bytes that fit a datagram within the route's MTU and `most`."""
        opened, place = self._socket()
        with contextlib.ExitStack() as failing:
            failing.enter_context(opened)
            if self.scheme == "eth":
                import fcntl

                answer = fcntl.ioctl(opened, _SIOCGIFMTU, struct.pack("40s", self.host.encode()))
                mtu, headers = struct.unpack_from("i", answer, 16)[0], 0
            else:
                level, option, headers = _ROUTES[opened.family]
                # Only a connected socket knows its route, but it would also fail whenever nobody listens.
                with socket.socket(opened.family, opened.type) as probe:
                    probe.connect(place)
                    mtu = probe.getsockopt(level, option)
            failing.pop_all()
        return opened, place, min(mtu, most or mtu, 0xFFFF) - headers

    def listener(self) -> socket.socket:
        opened, place = self._socket()
        with contextlib.ExitStack() as failing:
            failing.enter_context(opened)
            if self.reliable:
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            else:
                for option in (socket.SO_RCVBUF, _SO_RCVBUFFORCE):  # The second passes the system's limit, if allowed.
                    with contextlib.suppress(OSError):
                        opened.setsockopt(socket.SOL_SOCKET, option, _RECEIVE_BUFFER)
            opened.bind(place)
            if self.reliable:
                opened.listen(socket.SOMAXCONN)
            failing.pop_all()
        return opened

    def _socket(self) -> tuple[socket.socket, Any]:
        if self.scheme == "eth":
            return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM), (self.host, ETHERTYPE, 0, 0, self.mac)
        kind = socket.SOCK_STREAM if self.reliable else socket.SOCK_DGRAM
        # IPv4 first, so that both ends take the same of a name that has both.
        family, *_, place = min(socket.getaddrinfo(self.host, self.port, type=kind), key=lambda found: found[0])
        return socket.socket(family, kind), place
