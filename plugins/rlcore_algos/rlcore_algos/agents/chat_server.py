"""Serves OpenAI's chat completions API on loopback. Each API key belongs to one running episode."""

import asyncio
import json
import logging
import resource
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

import pydantic
from aiohttp import web

from rlcore_algos.agents.completions import ChatRequest, Refusal

log = logging.getLogger("rlcore")

MODEL = "policy"
_HARMLESS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}


class ChatServer:
    """Listens on a free port from its creation, and routes each request to its episode by the API key."""

    def __init__(self) -> None:
        self.episodes: dict[str, Callable[[ChatRequest], Awaitable[dict[str, Any]]]] = {}  # by key
        with suppress(ValueError, OSError):  # each request holds both ends of a connection
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        self._warned: set[str] = set()
        app = web.Application(client_max_size=2**28)
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self.started = asyncio.ensure_future(self._start())

    async def close(self) -> None:
        """Stop listening, and give open requests a second to finish."""
        await self.started
        await self._runner.cleanup()

    async def _start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=4096).start()

    def _episode(self, http: web.Request) -> Any:
        if episode := self.episodes.get(http.headers.get("Authorization", "").removeprefix("Bearer ")):
            return episode
        refusal = Refusal("This key belongs to no running episode. Use the api_key given.", "invalid_api_key")
        raise web.HTTPUnauthorized(**_error(refusal))

    async def _models(self, http: web.Request) -> web.Response:
        self._episode(http)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlcore"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, http: web.Request) -> web.Response:
        complete = self._episode(http)
        try:
            body = await http.json()
            request = ChatRequest.model_validate(body)
        except ValueError as error:
            faults = error.errors() if isinstance(error, pydantic.ValidationError) else []
            text = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in faults) or str(error)
            raise web.HTTPBadRequest(**_error(Refusal(text))) from None
        self._warn_of_ignored(body)
        try:
            answer = await complete(request) | {"object": "chat.completion", "created": int(time.time())}
        except Refusal as refusal:
            raise web.HTTPBadRequest(**_error(refusal)) from None
        if not request.stream:
            return web.json_response(answer)
        chunks = _chunks(answer, bool((request.stream_options or {}).get("include_usage")))
        events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
        return web.Response(text=events, content_type="text/event-stream")

    def _warn_of_ignored(self, body: dict[str, Any]) -> None:
        ignored = {key for key, value in body.items() if value is not None} - {*ChatRequest.model_fields, *_HARMLESS}
        if body.get("tool_choice") not in (None, "auto", "none"):
            ignored.add("tool_choice")
        ignored -= self._warned
        if ignored:
            self._warned |= ignored
            log.warning(
                "agent.function's requests set %s, which the endpoint ignores: the trainer must know how each token "
                "was sampled, so rollout.* and val.* decide that.",
                ", ".join(sorted(ignored)),
            )


def _error(refusal: Refusal) -> dict[str, Any]:
    error = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
    return {"text": json.dumps({"error": error}), "content_type": "application/json"}


def _chunks(answer: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """Split a finished answer into stream chunks. There are few, since a rollout returns a whole turn at once."""
    common = answer | {"object": "chat.completion.chunk", "usage": None}
    for choice in answer["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        for each, reason in ((delta, None), ({}, choice["finish_reason"])):
            yield common | {"choices": [{"index": choice["index"], "delta": each, "finish_reason": reason}]}
    if with_usage:
        yield common | {"choices": [], "usage": answer["usage"]}
