"""Tries a chat template on made-up messages, to learn what it does."""

import re
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any

from rlcore.episodes import Message
from rlcore.replies import KNOWN_MARKERS, THINK, Markers

QUESTION = "probe_question"
THOUGHT = "probe_thought"
ANSWER = "probe_answer"
USER = {"role": "user", "content": QUESTION}
REPLY = {"role": "assistant", "content": ANSWER}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Template:
    """The tokenizer's chat template with the run's `options`, and what probing shows about it."""

    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._options = options

    def trial(self, messages: list[Any], **options: Any) -> str:
        """Render the messages, or return an empty string if the template refuses them."""
        return self._trial(with_parts(messages) if self.needs_parts else messages, **options)

    @cached_property
    def needs_parts(self) -> bool:
        """Whether contents must be lists of parts, since some multimodal models' templates drop plain text."""
        chat = [USER, REPLY]
        as_text = self._trial(chat)
        if QUESTION in as_text and ANSWER in as_text:
            return False
        as_parts = self._trial(with_parts(chat))
        return QUESTION in as_parts and ANSWER in as_parts

    @cached_property
    def markers(self) -> Markers:
        """The markers around the model's reasoning. A template that has none gets <think> tags."""
        source = str(self.tokenizer.chat_template)
        opening, _, rest = self._turn(self._thinking).partition(THOUGHT)
        if not rest:
            return next((each for each in KNOWN_MARKERS if each.opening in source and each.closing in source), THINK)
        closing = rest.partition(ANSWER)[0]
        if known := [each for each in KNOWN_MARKERS if closing.lstrip().startswith(each.closing)]:
            return known[0]
        header = self._turn(REPLY).partition(ANSWER)[0].strip()
        if header.endswith(closing.strip()):  # This is an empty thought, not a header.
            header = ""
        markers = Markers(opening.strip(), closing.rstrip().removesuffix(header).strip(), header)
        return markers if markers.opening and markers.closing else THINK

    @cached_property
    def takes_reasoning_apart(self) -> bool:
        """Whether reasoning goes into a field of a message. Otherwise it goes into its content, in <think> tags."""
        return THOUGHT in self._turn(self._thinking) or self.markers != THINK

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """Split a rendered prompt before the ending, if any, with which it opens or skips the reasoning."""
        found = self._thought_start.search(prompt, max(len(prompt) - 100, 0))
        return (prompt[: found.start()], found[0]) if found else (prompt, "")

    def has_rendered(self, text: str, may_go_on: bool) -> bool:
        """Return whether the text ends as this template's prompts do. With `may_go_on`, part of a reply may follow."""
        if not (ending := self._prompt_ending):
            return False
        return ending in text if may_go_on else self.split_prompt(text)[0].rstrip().endswith(ending)

    @cached_property
    def _thought_start(self) -> re.Pattern[str]:
        opening, closing = map(re.escape, self.markers[:2])
        skipped = f"|{closing}" if self.markers == THINK else ""
        return re.compile(rf"(?:{opening}(?:\s*{closing})?{skipped})\s*\Z")

    @cached_property
    def _prompt_ending(self) -> str:
        prompt = self.trial([USER], add_generation_prompt=True)
        return self.split_prompt(prompt)[0].rpartition(QUESTION)[2].strip()

    @cached_property
    def frame(self) -> str:
        """A rendered plain chat, whose special tokens are those that open and end turns."""
        chat = [USER, REPLY, USER]
        system = {"role": "system", "content": "probe_rule"}
        return self.trial([system, *chat], add_generation_prompt=True) + self.trial(chat) + self.trial(chat[:2])

    @property
    def _thinking(self) -> Message:
        return REPLY | dict.fromkeys(REASONING_KEYS, THOUGHT)

    def _turn(self, reply: Message) -> str:
        """Return the reply's rendering, from the point where it departs from the generation prompt."""
        text = self.trial([USER, reply])
        return text[len(commonprefix([text, self.trial([USER], add_generation_prompt=True)])) :]  # noqa: RUF071

    def _trial(self, messages: list[Any], **options: Any) -> str:
        with suppress(Exception):
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **self._options | options)
        return ""


def with_parts(messages: list[Message]) -> list[Message]:
    """Return the messages with each content as a list of parts."""
    return [message | {"content": _parts(message.get("content"))} for message in messages]


def joined(contents: list[Any]) -> Any:
    """Concatenate contents, each of which is text or a list of parts, into one."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    return [part for content in contents for part in _parts(content)]


def _parts(content: Any) -> Any:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
