"""Chooses the replica that answers a request."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class Router:
    """A group goes to the least loaded replica, and its later turns follow it there, to its cached prefix."""

    def __init__(self, replicas: int) -> None:
        self._tokens = [0] * replicas
        self._groups = [0] * replicas
        self._homes: dict[Hashable, int] = {}

    @contextmanager
    def route(self, group: Hashable, tokens: int) -> Iterator[int]:
        """Yield the index of the group's replica, whose load is higher by `tokens` during the block."""
        if group not in self._homes:
            home = min(range(len(self._tokens)), key=lambda each: (self._tokens[each], self._groups[each]))
            self._homes[group] = home
            self._groups[home] += 1
        home = self._homes[group]
        self._tokens[home] += tokens
        try:
            yield home
        finally:
            self._tokens[home] -= tokens

    def release(self, group: Hashable) -> None:
        """Forget a group that will make no more requests."""
        if group in self._homes:
            self._groups[self._homes.pop(group)] -= 1
