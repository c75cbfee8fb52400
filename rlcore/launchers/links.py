"""Opens authenticated TCP connections between torchrun's first rank and the others."""

import ipaddress
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge


class Link:
    """Holds one connection, and the addresses at its two ends."""

    def __init__(self, connected: socket.socket, key: bytes, *handshake: Callable[[Connection, bytes], None]) -> None:
        self.own: str = connected.getsockname()[0]
        self.peer: str = connected.getpeername()[0]
        connected.setblocking(True)
        self.connection = Connection(connected.detach())
        for step in handshake:
            step(self.connection, key)

    @property
    def is_remote(self) -> bool:
        """True if the other end is on another machine."""
        return self.own != self.peer and not ipaddress.ip_address(self.peer).is_loopback


class Host:
    """Listens on the first rank for the ranks that have read its `invitation` from torch's store."""

    def __init__(self, address: str, size: int) -> None:
        self._key = secrets.token_hex(32).encode()
        self._listener = socket.create_server((address, 0), backlog=size)
        self._listener.settimeout(1)
        self.invitation = f"{self._listener.getsockname()[1]} {self._key.decode()}"

    def accept(self) -> tuple[int, Link] | None:
        """Return the next rank and its link, or None if no rank with the key has connected within a second."""
        with suppress(OSError, EOFError, AuthenticationError):
            link = Link(self._listener.accept()[0], self._key, deliver_challenge, answer_challenge)
            return link.connection.recv(), link
        return None

    def close(self) -> None:
        """Stop listening. The links stay open."""
        self._listener.close()


def dial(address: str, invitation: bytes, rank: int) -> Link:
    """Connect to the Host that wrote `invitation`, or raise OSError or EOFError."""
    port, key = invitation.split()
    connected = socket.create_connection((address, int(port)), timeout=60)
    link = Link(connected, key, answer_challenge, deliver_challenge)
    link.connection.send(rank)
    return link
