"""Writes each assistant turn of a conversation after the very prompt that the model gets when it is served."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix

from rlcore.data.chat import Chat
from rlcore.data.fitting import Options
from rlcore.data.media import media_in
from rlcore.data.repairs import said
from rlcore.episodes import Media, Message
from rlcore.replies import THINK

_MARK = "\0"  # This stands in for a message's content.
_ANCHOR = 8  # A prompt's end is found in another rendering by this many of its last characters.
_HEADER = 80  # Up to this many characters may stand between that place and a turn's content.


@dataclass
class Turn:
    """One trained assistant turn, as a range of characters in a rendered text."""

    text: str  # It holds the prompt, the turn, and whatever the template writes after the turn.
    start: int
    end: int
    index: int = 0  # This is the index of its message.
    media: list[Media] = field(default_factory=list)  # These are the images and videos up to its end.


class TurnWriter:
    """Renders the trained turns of conversations. `endings` are the texts of the model's end tokens."""

    def __init__(self, chat: Chat, endings: list[str]) -> None:
        self._chat = chat
        self._endings = endings

    def turns(self, messages: list[Message], options: Options) -> list[Turn]:
        """Return the trained turns. A turn that opens the conversation has no prompt, so it is only context."""
        trained = [
            index
            for index, message in enumerate(messages)
            if index and message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not trained:
            raise ValueError("it has no assistant message to train on")
        return [self._turn(messages[: index + 1], options) for index in trained]

    def _turn(self, messages: list[Message], options: Options) -> Turn:
        *history, message = messages
        prompt = self._chat.render(history, **options, add_generation_prompt=True)
        stem, thought_start = self._chat.template.split_prompt(prompt)
        whole = self._chat.render(messages, **options)
        body = whole[len(stem) :] if whole.startswith(stem) else self._body_in(whole, stem, history, options)
        text = prompt + self._after_thought_start(body, thought_start, said(message)[0])

        endings = self._endings
        if message.get("tool_calls") and (call_ending := self._chat.tool_format.end_token):
            endings = [*endings, call_ending]
        if (end := _end(text, len(prompt), endings)) is None:
            text += self._borrowed_ending(messages, options, endings) or self._chat.tokenizer.eos_token or ""
            end = len(text)
        return Turn(text, len(prompt), end, len(history), media_in(messages))

    def _body_in(self, whole: str, stem: str, history: list[Message], options: Options) -> str:
        """Find the turn in a rendering whose history differs from the prompt's, as when the system prompt moves."""
        other = self._chat.render([*history, {"role": "assistant", "content": _MARK}], **options)
        content_start = len(commonprefix([whole, other]))  # noqa: RUF071
        anchor = stem.rstrip()[-_ANCHOR:]
        found = whole.rfind(anchor, max(content_start - _HEADER, 0), content_start)
        if found < 0 or not anchor:
            return whole[content_start:]
        body = whole[found + len(anchor) :]
        return body if stem == stem.rstrip() else body.lstrip()

    def _after_thought_start(self, body: str, thought_start: str, reasoning: str) -> str:
        """Adapt the turn to its prompt, which opens the reasoning, skips it, or leaves that to the model."""
        opening, closing, _ = markers = self._chat.template.markers
        is_skipped = closing in thought_start
        if is_skipped and reasoning:
            raise ValueError(
                "it has reasoning, and the chat template's prompt turns reasoning off. Turn it on, which most "
                "templates take as data.chat_template_kwargs.enable_thinking=true, or remove the reasoning"
            )
        gap = "\n\n" if markers == THINK else ""
        line_break = "\n" if thought_start.endswith("\n") else ""
        has_thought = body.lstrip().startswith((opening, closing))
        if body.startswith(thought_start):
            body = body.removeprefix(thought_start)
        elif is_skipped:
            body = body.partition(closing)[2].lstrip() if has_thought else body
        elif has_thought:
            body = body.lstrip().removeprefix(opening)
        else:
            body = line_break + closing + gap + body

        thought, is_closed, answer = body.rpartition(closing)
        if not reasoning or (is_closed and reasoning.strip() in thought):
            return body
        # The template has dropped the reasoning.
        if thought_start:
            return reasoning + line_break + body.lstrip()
        return f"{opening}\n{reasoning}\n{closing}{gap}{answer.lstrip() if has_thought else body}"

    def _borrowed_ending(self, messages: list[Message], options: Options, endings: list[str]) -> str:
        """Return the end token that opens the next turn, for models that end a turn with such a token."""
        role = "tool" if messages[-1].get("tool_calls") else "user"
        with suppress(ValueError):
            opening = self._chat.render([*messages, {"role": role, "content": _MARK}], **options)
            opening = opening.rpartition(_MARK)[0][-40:]
            return max((ending for ending in endings if ending in opening), key=opening.rfind)
        return ""


def _end(text: str, start: int, endings: list[str]) -> int | None:
    """Return the position after the turn's end token. A newline or a second end token after it is never sampled."""
    ending = "|".join(map(re.escape, endings)) or "(?!)"
    runs = list(re.compile(rf"({ending})(?:\s*(?:{ending}))*").finditer(text, start))
    return runs[-1].end(1) if runs else None
