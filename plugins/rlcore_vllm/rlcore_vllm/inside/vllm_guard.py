"""This middleware runs inside vLLM's server, whose own key check skips the routes that change weights or run code."""

import os
import secrets
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse


class Guard:
    """Requires the API key on every route."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Pass the request on if it has the key, and otherwise answer 401."""
        is_allowed = scope["type"] == "lifespan" or secrets.compare_digest(
            Headers(scope=scope).get("authorization", "").encode(), self._expected
        )
        await (self._app if is_allowed else PlainTextResponse("Unauthorized", 401))(scope, receive, send)
