"""Sends HTTP requests to one server, with errors that tell a bad request from a failed server."""

import asyncio
import json
import resource
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rlcore.errors import ReplicaFailed, RunError, UsageError


class Client:
    """Calls one server's routes. It raises ReplicaFailed if the server is at fault, so that it can be replaced."""

    def __init__(self, url: str, key: str, timeout_s: float) -> None:
        self.url = url.rstrip("/")
        self.timeout_s = timeout_s
        # Raise the limit on open files, since each running request holds a connection.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._session = aiohttp.ClientSession(
            # Connections are not reused, since one that the server has just closed would look like a failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )
        self._calls: set[asyncio.Task[tuple[int, bytes]]] = set()
        self._failure: str | None = None

    async def get(self, route: str, timeout_s: float | None = None) -> Any:
        """GET a route, and return its JSON or its text."""
        return await self._call("GET", route, None, timeout_s or self.timeout_s)

    async def post(self, route: str, /, **body: Any) -> Any:
        """POST `body` as JSON within the client's timeout, and return the answer's JSON or text."""
        return await self._call("POST", route, body, self.timeout_s)

    async def wait_for(self, route: str, /, **body: Any) -> Any:
        """POST as `post` does, but with no timeout, as generation needs."""
        return await self._call("POST", route, body, None)

    async def has_stopped_listening(self) -> bool:
        """Return whether the port refuses connections. A server whose engine has died can keep open calls hanging."""
        url = urlsplit(self.url)
        with suppress(OSError):
            try:
                port = url.port or (443 if url.scheme == "https" else 80)
                (await asyncio.wait_for(asyncio.open_connection(url.hostname, port), 5))[1].close()
            except ConnectionRefusedError:
                return True
        return False

    def fail(self, cause: str) -> None:
        """Make every running and future call raise ReplicaFailed with this cause."""
        self._failure = self._failure or cause
        for call in self._calls:
            call.cancel()

    async def close(self) -> None:
        """Fail the running calls, and close the HTTP session."""
        self.fail("was closed")
        await self._session.close()

    async def _call(self, method: str, route: str, body: Any, timeout_s: float | None) -> Any:
        if self._failure:
            raise ReplicaFailed(f"The server at {self.url} {self._failure}.")
        self._calls.add(call := asyncio.create_task(self._exchange(method, route, body, timeout_s)))
        call.add_done_callback(self._calls.discard)
        try:
            status, data = await call
        except asyncio.CancelledError:
            if not self._failure or (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise ReplicaFailed(f"The server at {self.url} {self._failure}.") from None
        except (aiohttp.ClientError, OSError) as error:
            cause = (
                f"did not answer {route} in {timeout_s} s" if isinstance(error, TimeoutError) else f"is gone: {error}"
            )
            raise ReplicaFailed(f"The server at {self.url} {cause}.") from None
        if status >= 400:
            answer = f"The server at {self.url} answers {route} with {status}: {data[:2000].decode(errors='replace')}"
            if status in (401, 403, 404):
                raise UsageError(f"{answer}\nStart it as docs/servers.md says, with the key in rollout.key_variable.")
            raise (ReplicaFailed if status >= 500 else RunError)(answer)
        return json.loads(data) if data[:1] in (b"{", b"[") else data.decode()

    async def _exchange(self, method: str, route: str, body: Any, timeout_s: float | None) -> tuple[int, bytes]:
        options = {"json": body, "timeout": aiohttp.ClientTimeout(total=timeout_s), "allow_redirects": False}
        async with self._session.request(method, self.url + route, **options) as response:
            return response.status, await response.read()
