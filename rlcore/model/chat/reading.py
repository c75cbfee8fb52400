"""Splits a sampled reply into reasoning, tool calls and answer. No other place does this."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from rlcore.episodes import Call, Ids, Message, Reply, text_of
from rlcore.model.chat.template import Template
from rlcore.replies import (
    KNOWN_MARKERS,
    THINK,
    is_reasoning,
    leading_reasoning,
    opened,
    split_reasoning,
    without_headers,
)

CallParser = Callable[[str], tuple[str, list[Call]]]  # It returns the text before the calls, and the calls.

_CONTEXT_TOKENS = 1024  # This many of a prompt's last tokens are searched for open reasoning.
_FRAME_TOKENS = 32  # A template's opening of a turn takes fewer tokens than this.


@dataclass
class Reading:
    """A sampled reply, split into its parts and also kept as text."""

    reply: Reply
    response: str  # This is the whole reply, for a reward or a client.
    preamble: str  # This is the part of `response` before the calls.
    sampled_preamble: str  # This is the same part with all its special tokens, for the chat template.

    def message(self) -> Message:
        """Return the reply as an OpenAI-style message, which is how TRL gives it to rewards."""
        return as_message(self.preamble, self.reply)


class ReplyReader:
    """Reads replies by the markers of a chat template.

    A response keeps <think> tags and any other special token that may mean something to a reward. It loses the tokens
    that frame turns. Reasoning between other markers than <think> is only in the Reply.
    """

    def __init__(self, template: Template) -> None:
        self._tokenizer = tokenizer = template.tokenizer
        self._markers = template.markers
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = [token for token in special if token not in THINK]
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        self._framing = _any_of([token for token in special if token in named or token in template.frame])
        self._special = _any_of(special)
        self._opening = lru_cache(maxsize=4096)(self._opening_in)  # A group's episodes share their prompt.

    def read(self, text: str, context: Ids, parse: CallParser | None = None) -> Reading:
        """Split the `text` that was sampled after `context`.

        The text must keep its special tokens, except the one that ended it.
        """
        opening = self._opening(context[-_CONTEXT_TOKENS:].astype(np.int32).tobytes())
        first_thought, rest = leading_reasoning(text, opening, self._markers)
        before, calls = parse(rest) if parse else (rest, [])
        later_thought, answer = split_reasoning(before, "", self._markers)
        answer = self._visible(answer)
        reasoning = self._framing.sub("", f"{first_thought}\n{later_thought}".strip())
        reply = Reply(answer if rest == text else answer.lstrip(), reasoning, calls)

        lead = text.removesuffix(rest) if rest else text
        shown = lead if opened(text, opening, self._markers) == THINK else ""
        return Reading(reply, self._visible(shown + rest), self._visible(shown + before), lead + before)

    def _visible(self, text: str) -> str:
        return self._framing.sub("", without_headers(text, self._markers))

    def _may_open(self, ids: Ids) -> bool:
        """Return whether a marker can begin in one of these tokens, which is much faster than decoding them."""
        return bool(self._starts_marker.take(ids, mode="clip").any())

    @cached_property
    def _starts_marker(self) -> np.ndarray:
        """For each id, whether its token has a marker's first character. Byte tokens such as <0x5B> count too."""
        starts = {markers.opening[0] for markers in KNOWN_MARKERS}
        ids = [index for token, index in self._tokenizer.get_vocab().items() if not starts.isdisjoint(token)]
        table = np.zeros(max(ids, default=0) + 2, bool)  # The last entry stands for all higher ids.
        table[ids] = True
        return table

    def _opening_in(self, context: bytes) -> str:
        """Return the marker of the reasoning that the context leaves open, or an empty string."""
        ids = np.frombuffer(context, np.int32)
        text = text_of(ids[-_FRAME_TOKENS:], self._tokenizer)
        # After a special token the turn began in these tokens, and the rest does not matter.
        if not self._special.search(text) and self._may_open(ids):
            text = text_of(ids, self._tokenizer)
        for markers in (self._markers, *KNOWN_MARKERS):
            if text.rstrip().endswith(markers.opening):
                return markers.opening
        # A prompt may also hold the first words of the reasoning.
        return THINK.opening if is_reasoning(self._special.split(text)[-1]) else ""


def as_message(content: str, reply: Reply) -> Message:
    """Return an assistant message with the reply's reasoning and its well-formed calls."""
    message: Message = {"role": "assistant", "content": content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if functions := [{"name": call.name, "arguments": call.arguments} for call in reply.calls if not call.fault]:
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
