"""Defines the agent that runs a user's code written against OpenAI's API."""

import asyncio
import inspect
import secrets
import ssl
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from rlcore import Episode, Policy, Prompt, RunError, UsageError
from rlcore.config import Config
from rlcore.contracts import AgentCapability
from rlcore.model import Model
from rlcore.runtime import copy_containers, resolved
from rlcore_algos.agents.chat_server import MODEL, ChatServer
from rlcore_algos.agents.chatting import Calling
from rlcore_algos.agents.completions import ChatRequest, Completions, Refusal
from rlcore_algos.calling import asked_for, call, detach, load_callable

_ARGUMENTS = ("client", "base_url", "api_key", "model", "messages", "row", "add_reward")
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Without this unused context, each client would load all certificates.
_MOST_REFUSALS = 16  # After this many in a row, the function is taken to be retrying for ever.


@dataclass
class OpenAiAgent(Calling):
    """Runs your function against a local OpenAI-compatible endpoint, and trains on the replies that it gets."""

    function: Any  # This callable or file.py:name plays one episode, and may return the text that rewards judge.

    def __post_init__(self) -> None:
        self._server: ChatServer | None = None

    def prepare(self, config: Config, model: Model) -> None:
        """Load the function, and check that its parameters give it a way to reach the model."""
        super().prepare(config, model)
        self._function = load_callable(self.function, "agent.function")
        self._names = asked_for(self._function, _ARGUMENTS, "agent.function")
        if "client" in self._names and not find_spec("openai"):
            raise UsageError("agent.function takes `client`, which needs the package openai. Install it.")
        if "client" not in self._names and not {"base_url", "api_key"} <= {*self._names}:
            raise UsageError("agent.function must take `client`, or `base_url` and `api_key`, to reach the model.")
        if "add_reward" in self._names:
            self.supports |= {AgentCapability.TURN_REWARDS}

    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode:
        """Run the function once, with an API key that is valid for this episode only."""
        self._server = self._server or ChatServer()
        server = self._server
        await asyncio.shield(server.started)
        completions = Completions(prompt, policy, lambda: self._format, self.history, self.max_tokens_per_turn)
        key = f"sk-{secrets.token_hex(16)}"
        play = _Play(completions)
        row = copy_containers(prompt.row)
        given: dict[str, Any] = {"base_url": server.url, "api_key": key, "model": MODEL, "row": row}
        given |= {"messages": completions.prompt_messages(), "add_reward": completions.add_reward}
        if "client" in self._names:
            given["client"] = _client(server.url, key, inspect.iscoroutinefunction(self._function))
        server.episodes[key] = play.complete
        try:
            response = await play.run(call(self._function, **{name: given[name] for name in self._names}))
        finally:
            del server.episodes[key]
            if "client" in given:
                await resolved(given["client"].close())
        if not isinstance(response, str | None):
            raise UsageError(f"agent.function must return its answer as text, or None, not {response!r:.80}.")
        return completions.episode(response)

    async def close(self) -> None:
        """Stop the endpoint, if an episode has started it."""
        if self._server:
            await self._server.close()


class _Play:
    """Ties a function and its requests together, so that neither outlives the other."""

    def __init__(self, completions: Completions) -> None:
        self._completions = completions
        self._refusals = 0
        self._is_over = False
        self._requests: set[asyncio.Task[Any]] = set()
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    async def run(self, function: Any) -> Any:
        task = detach(function)
        try:
            await asyncio.wait([task, self._failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._is_over = True
            for each in (task, *self._requests):
                each.cancel()
        if self._failure.done() and not isinstance(self._failure.result(), Refusal):
            raise self._failure.result()  # The rollout failed, even if the function caught the error.
        if self._failure.done():
            error: BaseException | None = self._failure.result()
        else:
            error = RuntimeError("agent.function cancelled itself.") if task.cancelled() else task.exception()
        if error and (isinstance(error, RunError | UsageError) or not self._completions.ran_out):
            raise error
        return None if error else task.result()

    async def complete(self, request: ChatRequest) -> dict[str, Any]:
        if not self._is_over:
            task = detach(self._completions.complete(request))
            self._requests.add(task)
            await asyncio.wait([task])
            self._requests.discard(task)
        if self._is_over or task.cancelled():
            raise Refusal("This episode has ended.")
        if not (error := task.exception()):
            self._refusals = 0
            return task.result()
        self._refusals += 1
        if not self._failure.done() and (not isinstance(error, Refusal) or self._refusals >= _MOST_REFUSALS):
            self._failure.set_result(error)
        raise error if isinstance(error, Refusal) else Refusal("This episode has failed.")


def _client(url: str, key: str, is_async: bool) -> Any:
    """Build a client with no proxy and no retries. A repeated request would be sampled and trained on twice."""
    import openai

    options: dict[str, Any] = {"base_url": url, "api_key": key, "timeout": None, "max_retries": 0}
    if is_async:
        return openai.AsyncOpenAI(**options, http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=_TLS))
    return openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(trust_env=False, verify=_TLS))
