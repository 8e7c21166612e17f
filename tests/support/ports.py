"""Ports for servers that cannot pick their own."""

import socket

_held = []


def reserved_port():
    """Nothing listens on it. It stays bound, so a server may take it, but the kernel gives it to nobody."""
    _held.append(held := socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held.getsockname()[1]
