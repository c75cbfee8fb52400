"""Answers one episode's requests in the form of OpenAI's chat completions, and keeps their exact tokens."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic

from rlcore import Conversation, Episode, Media, Policy, Prompt
from rlcore.agents import History
from rlcore.episodes import Call, Message
from rlcore_algos.agents.call_format import CallFormat, Turn, add_after

_Count = Annotated[int, pydantic.Field(ge=1)]
_Stop = Annotated[str, pydantic.Field(min_length=1)]


class Refusal(Exception):
    """A request cannot be served. The client gets it as an API error with this code."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class _Function(pydantic.BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(pydantic.BaseModel):
    id: str | None = None
    function: _Function


class _Message(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(pydantic.BaseModel):
    """Validates the fields of a chat completion request that have an effect here."""

    messages: Annotated[list[_Message], pydantic.Field(min_length=1)]
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: _Stop | list[_Stop] | None = None
    n: Annotated[int, pydantic.Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Completions:
    """Samples the replies of one episode, and extends an earlier trajectory where a request continues it."""

    def __init__(
        self, prompt: Prompt, policy: Policy, format: Callable[[], CallFormat], history: History, limit: int | None
    ) -> None:
        self.ran_out = False  # The latest request used up the episode's tokens or the context.
        self._prompt = prompt
        self._policy = policy
        self._format = format
        self._history = history
        self._limit = limit
        self._chats: list[Conversation] = []
        self._last: Conversation | None = None
        # These chats can be continued. The key is the history that a request must repeat to do so.
        self._open: dict[str, list[tuple[Conversation, Turn]]] = defaultdict(list)
        self._sampled: dict[str, Turn] = {}  # This finds the turn behind each message that the client got.
        self._latest: tuple[list[Message], Turn] | None = None  # a request's messages, and the reply to them
        self._asked: Counter[str] = Counter()
        self._media: dict[str, Media] = {}
        self._turns = 0
        self._calls = 0
        self._malformed = 0
        self._lock = asyncio.Lock()  # A request's token budget depends on what the one before has spent.

    def prompt_messages(self) -> list[Message]:
        """Return the prompt's messages as JSON data, with a URL that only this endpoint knows for each image."""

        def linked(media: Media) -> dict[str, str]:
            url = f"rlcore:{media.key}"
            self._media[url] = media
            return {"url": url}

        messages = json.loads(json.dumps(self._prompt.messages, default=linked))
        for part in (part for each in messages if isinstance(each["content"], list) for part in each["content"]):
            if (kind := part.get("type")) in ("image", "video"):
                part |= {"type": f"{kind}_url", f"{kind}_url": part.pop(kind)}
        return messages

    async def complete(self, request: ChatRequest) -> dict[str, Any]:
        """Sample the request's choices, and return the response's body. Raise Refusal if it cannot be served."""
        async with self._lock:
            choices = []
            spent_before = self._policy.spent
            context = 0
            for index in range(request.n or 1):
                choice, context = await self._choice(request)
                choices.append({"index": index, **choice, "logprobs": None})
            spent = self._policy.spent - spent_before
        usage = {"prompt_tokens": context, "completion_tokens": spent, "total_tokens": context + spent}
        return {"id": f"chatcmpl-{self._turns}", "model": request.model, "choices": choices, "usage": usage}

    def add_reward(self, reward: float) -> None:
        """Add a turn reward to the reply that was sampled last."""
        if self._last is None:
            raise ValueError("add_reward is for the latest reply, and there has been none.")
        self._last.trajectory.add_reward(reward)

    def episode(self, response: str | None) -> Episode:
        """Build the episode from all sampled turns. Rewards judge `response`, or the last reply if it is None."""
        if self._last is None or self._latest is None:
            cause = "was too long for the model" if self.ran_out else "never reached base_url"
            raise ValueError(f"agent.function got no reply: its request {cause}.")
        messages, turn = self._latest
        reading = turn.reading
        episode = self._last.episode(reading.response if response is None else response)
        is_sampled = episode.response.strip() == reading.response.strip()
        last = reading.message() if is_sampled else {"role": "assistant", "content": episode.response}
        return replace(
            episode,
            reply=reading.reply if is_sampled else None,
            completion=[*self._since_first_reply(messages), last],
            trajectories=[t for chat in self._chats for t in chat.trajectories if t.trained.any() or t.turn_rewards],
            finish_reason="length" if self.ran_out else episode.finish_reason,
            metrics={"turns": self._turns, "tool_calls": self._calls, "malformed_calls": self._malformed},
        )

    def _since_first_reply(self, messages: list[Message]) -> list[Message]:
        first = next((index for index, each in enumerate(messages) if _key(each) in self._sampled), len(messages))
        return messages[first:]

    async def _choice(self, request: ChatRequest) -> tuple[dict[str, Any], int]:
        """Sample one choice, and return it with the number of tokens in its context."""
        policy = self._policy
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        try:
            messages = list(map(_plain, request.messages))
            tools = request.tools or []
            schemas = {tool["function"]["name"]: tool for tool in tools}
            setting = json.dumps([tools, request.chat_template_kwargs], sort_keys=True)
            keys = [setting, *map(_key, messages)]
            chat = self._extended(keys, messages) or self._begun(request, messages, tools)
        except (ValueError, TypeError, LookupError) as error:
            raise Refusal(f"The messages or tools cannot be used: {error!r}") from error
        context = len(chat.trajectory)
        asked = "".join(keys)
        limit = min(filter(None, (request.max_tokens, request.max_completion_tokens, self._limit)), default=None)
        self._asked[asked] += 1
        text = await chat.reply(limit, stops, branch=self._asked[asked] - 1)
        self._last = chat
        self._turns += 1
        is_full = policy.spent >= policy.sampling.max_new_tokens or len(chat.trajectory) >= policy.context_length
        self.ran_out = is_full and chat.finish_reason != "stop"
        whole = text
        for stop in stops:  # The API leaves the stop string out, and so does the next context.
            text = text.partition(stop)[0]
            chat.messages[-1]["content"] = text
        reply = self._read(chat, context, schemas if request.tool_choice != "none" else {}, messages)
        message = self._message(reply)
        key = _key(_plain(_Message(**message)))
        # A reply that lost its stop string no longer matches the sampled tokens, so the template cannot continue it.
        if self._history == "append" or text.strip() == whole.strip():
            self._open[asked + key].append((chat, reply))
        self._sampled[key] = reply
        self._latest = (messages, reply)
        reason = "tool_calls" if "tool_calls" in message else chat.finish_reason
        return {"message": message, "finish_reason": reason}, context

    def _read(self, chat: Conversation, start: int, schemas: dict[str, Any], history: list[Message]) -> Turn:
        """Parse the latest reply. One with a malformed call becomes plain text, as inference servers return it."""
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in history)
        reply = self._format().read(chat, start, schemas, earlier_calls)
        faults = sum(bool(call.fault) for call in reply.calls)
        self._calls += len(reply.calls)
        self._malformed += faults
        return self._format().read(chat, start, {}, earlier_calls) if faults else reply

    def _message(self, reply: Turn) -> Message:
        """Write a reply for the client, with call ids that are unique in the episode."""
        if not reply.calls:
            return {"role": "assistant", "content": reply.reading.response}
        first = self._calls - len(reply.calls)
        functions = [{"name": each.name, "arguments": json.dumps(each.arguments)} for each in reply.calls]
        listed = [{"id": f"call_{i}", "type": "function", "function": f} for i, f in enumerate(functions, first)]
        return {"role": "assistant", "content": reply.reading.preamble.strip() or None, "tool_calls": listed}

    def _extended(self, keys: list[str], messages: list[Message]) -> Conversation | None:
        """Continue the chat that these messages extend, if any. Each is continued once, so no token trains twice."""
        known = max((index + 1 for index, each in enumerate(messages) if each["role"] == "assistant"), default=0)
        if known == len(messages) or not (waiting := self._open.get("".join(keys[: known + 1]))):
            return None
        chat, reply = waiting[0]
        added = self._shown(messages[known - 1 :], {keys[known]: reply})[1:]
        if not add_after(chat, reply, added):
            raise self._out_of_room()
        del waiting[0]
        return chat

    def _begun(self, request: ChatRequest, messages: list[Message], tools: list[Any]) -> Conversation:
        policy = self._policy
        own = self._prompt.row.get("chat_template_kwargs")
        shown, listed = self._format().frame(self._shown(messages, self._sampled), tools)
        if tools:
            self._format().stop_after_calls(policy)
        options = (json.loads(own) if isinstance(own, str) else own or {}) | (request.chat_template_kwargs or {})
        chat = Conversation(policy, shown, listed, options, self._history)
        if chat.finish_reason != "stop":
            raise self._out_of_room()
        self._chats.append(chat)
        return chat

    def _shown(self, messages: list[Message], sampled: dict[str, Turn]) -> list[Message]:
        def reply_behind(message: Message) -> tuple[Message, list[Call]] | None:
            is_text = message["role"] == "assistant" and isinstance(message["content"], str)
            turn = sampled.get(_key(message)) if is_text else None
            return (turn.message, turn.calls) if turn else None

        unlinked = [
            each | {"content": list(map(self._unlinked, each["content"]))}
            if isinstance(each["content"], list)
            else each
            for each in messages
        ]
        return self._format().translate(unlinked, reply_behind)

    def _unlinked(self, part: dict[str, Any]) -> dict[str, Any]:
        if (kind := part["type"]) not in ("text", "image_url", "video_url"):
            raise ValueError(f"a content part is of the type {kind}")
        media = kind != "text" and self._media.get(part[kind]["url"])
        return {"type": media.kind, media.kind: media} if media else part

    def _out_of_room(self) -> Refusal:
        self.ran_out = True
        return Refusal("This episode has spent its tokens, or its context is full.", "context_length_exceeded")


def _plain(given: _Message) -> Message:
    """Normalise a message, so that it is the same however a client repeats it."""
    content: Any = given.content or ""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "".join(part["text"] for part in content)
    message: Message = {"role": "system" if given.role == "developer" else given.role, "content": content}
    for call in given.tool_calls or ():
        function = call.function.model_dump()
        with suppress(ValueError, TypeError):
            function["arguments"] = json.loads(function["arguments"])
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    if given.role == "tool":
        message["tool_call_id"] = given.tool_call_id
    return message


def _key(message: Message) -> str:
    """Identify a message without the ids of its calls, which some clients replace with their own."""
    message = {key: value for key, value in message.items() if key != "tool_call_id"}
    if "tool_calls" in message:
        message["tool_calls"] = [call["function"] for call in message["tool_calls"]]
    is_reply = message["role"] == "assistant" and isinstance(message["content"], str)
    return json.dumps(message | {"content": message["content"].strip()} if is_reply else message, sort_keys=True)
