"""Finds the assistant's turns in what any chat template renders."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from rlcore.data.chat import Chat
from rlcore.data.columns import decoded
from rlcore.data.media import media_in
from rlcore.episodes import Media, Message

_MARK = "\0"  # stands for a message's content


@dataclass
class Text:
    text: str
    targets: list[tuple[int, int]]  # in characters
    rendered: bool = True
    flaws: list[str] = field(default_factory=list)  # what the template does to them that a user should know
    media: list[Media] = field(default_factory=list)


def assistant_turns(
    messages: list[Message], first: int, chat: Chat, options: dict[str, Any], endings: list[str]
) -> list[Text]:
    """Each assistant turn from `first` on, in the context that the template gives it when it is the last.

    That is one text, unless the template rewrites earlier turns, as those do that drop their reasoning.
    """
    template = _Template(chat, options, endings)
    try:
        return template.turns([with_arguments(message, as_text=False) for message in messages], first)
    except ValueError:  # most templates take a call's arguments as an object, and some as JSON text
        if not any(message.get("tool_calls") for message in messages):
            raise
        return template.turns([with_arguments(message, as_text=True) for message in messages], first)


@dataclass
class _Template:
    chat: Chat
    options: dict[str, Any]
    endings: list[str]

    def turns(self, messages: list[Message], first: int) -> list[Text]:
        texts: list[Text] = []
        for index in reversed(range(first, len(messages))):
            if (message := messages[index])["role"] != "assistant" or message.get("weight") == 0:
                continue
            text = self._render(messages[: index + 1])
            start = self._start(messages[:index], text)
            if (end := self._end(text, start)) is None:
                text += self._borrowed_ending(messages[: index + 1])
                end = self._end(text, start)
            turn = text[start:end]
            if not turn or any(name not in turn for name in _called(message)):
                raise ValueError(
                    f"the chat template does not render {'the tool calls of ' * bool(turn)}message {index + 1}. "
                    "Another data.chat_template may"
                )
            host = next((later for later in texts if later.text.startswith(text[:end])), None)
            if host is None:
                texts.append(host := Text(text, [], media=media_in(messages[: index + 1])))
            host.targets.append((start, start + len(turn)))
            if end is None:
                host.flaws.append("leaves an assistant turn without an end token, so stopping is not taught")
            if any(word not in turn for word in _words(message)):
                host.flaws.append("drops part of an assistant turn, such as its reasoning, so that is not trained")
        if not texts:
            raise ValueError("it has no assistant message to train on")
        return texts[::-1]

    def _render(self, messages: list[Message], **options: Any) -> str:
        return self.chat.render(messages, **self.options, **options)

    def _start(self, history: list[Message], text: str) -> int:
        if history and text.startswith(before := self._render(history, add_generation_prompt=True)):
            return len(before)
        # The turn then begins where it first differs from another turn in its place.
        other = self._render([*history, {"role": "assistant", "content": _MARK}])
        return len(commonprefix([text, other]))  # noqa: RUF071

    def _end(self, text: str, start: int) -> int | None:
        """After the turn's end token. What follows, a newline or a second end token, is never sampled."""
        ending = "|".join(map(re.escape, self.endings)) or "(?!)"
        runs = list(re.compile(rf"({ending})(?:\s*(?:{ending}))*").finditer(text, start))
        return runs[-1].end(1) if runs else None

    def _borrowed_ending(self, messages: list[Message]) -> str:
        """Some models end a turn with the token that opens the next one."""
        role = "tool" if messages[-1].get("tool_calls") else "user"
        with suppress(ValueError):
            opening = self._render([*messages, {"role": role, "content": _MARK}]).rpartition(_MARK)[0][-40:]
            return max((ending for ending in self.endings if ending in opening), key=opening.rfind)
        return ""


def _called(message: Message) -> list[str]:
    functions = [call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict)]
    return [function.get("name") or "" for function in functions if isinstance(function, dict)]


def _words(message: Message) -> list[str]:
    """A sample of what the message says, without the tags that a template may rewrite."""
    parts = [message.get(key) for key in ("content", "reasoning_content", "reasoning", "thinking")]
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"<[^<>]*>", " ", " ".join(p for p in parts if isinstance(p, str))))
    return words[:: len(words) // 32 + 1]


def with_arguments(message: Message, as_text: bool) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = json.loads(json.dumps(decoded(message["tool_calls"]), default=str))
    for call in calls:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            function = call.get("function", call)
            if isinstance(arguments := function["arguments"], str) != as_text:
                function["arguments"] = json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(arguments)
    return message | {"tool_calls": calls}
