"""Lets several sessions of one process share something of which a process can have only one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Shared(Generic[T]):
    """Holds a context that its first user enters and its last user leaves, in whatever order they end."""

    def __init__(self) -> None:
        self._users = 0
        self._stack = ExitStack()

    @contextmanager
    def use(self, make: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """Yield the context's value. `make` is called only if nobody is using one."""
        if not self._users:
            self._value = self._stack.enter_context(make())
        self._users += 1
        try:
            yield self._value
        finally:
            self._users -= 1
            if not self._users:
                self._stack.close()
