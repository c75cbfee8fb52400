"""Tells a reply's reasoning from the rest. A tag that is merely quoted does not count."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class Markers(NamedTuple):
    """The text that a model writes around its reasoning, and before its answer."""

    opening: str
    closing: str
    answer_header: str = ""


THINK = Markers("<think>", "</think>")
KNOWN_MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
    Markers("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
)

_HARMONY_START = "<|start|>assistant"
_HARMONY_HEADER = re.compile(r"(?:<\|start\|>assistant)?<\|channel\|>[^<]*<\|message\|>|<\|end\|>(?=<\|start\|>|\Z)")
_QUOTES = ('""', "''", "``", "“”", "‘’")  # noqa: RUF001
_CODE = re.compile(r"(?P<block>```.*?```)|`[^`\n]+`", re.DOTALL)
_WORD_BEFORE = re.compile(r"[\w,] $")
_PROSE_AFTER = re.compile(r"[ ,.;:)]|$")


def split_reasoning(reply: str, context: str | None = None, own: Markers = THINK) -> tuple[str, str]:
    """Returns the reasoning, without its markers, and the rest of the reply.

    `context` is the text just before the reply, where the template may have opened the reasoning. If it is None,
    a closing tag alone shows that it did. Reasoning that is never closed takes up the rest of the reply.
    """
    thought, rest = leading_reasoning(reply, context, own)
    thoughts = [thought]
    answer = ""
    while (start := later_reasoning(rest)) is not None:
        answer += rest[:start]
        thought, rest = leading_reasoning(rest[start:], "", own)
        thoughts.append(thought)
    return "\n".join(filter(None, thoughts)), answer + rest


def leading_reasoning(reply: str, context: str | None, own: Markers = THINK) -> tuple[str, str]:
    """As `split_reasoning`, for the reasoning with which the reply begins."""
    markers = opened(reply, context, own)
    thoughts = []
    while markers:
        end = _closing(reply, markers)
        thoughts.append(reply[:end].strip().removeprefix(markers.opening).strip())
        reply = "" if end is None else reply[end + len(markers.closing) :].removeprefix(_HARMONY_START)
        markers = opened(reply, "", own)
    return "\n".join(thoughts), reply


def later_reasoning(text: str, start: int = 0) -> int | None:
    """Where the model first begins to reason in the text, if it does."""
    found = [
        position
        for markers in KNOWN_MARKERS
        for position in _positions(text, markers.opening, start)
        if not is_quoted(text, position, position + len(markers.opening))
        and not is_in_prose(text, position, position + len(markers.opening))
    ]
    return min(found, default=None)


def opened(reply: str, context: str | None, own: Markers = THINK) -> Markers | None:
    """The markers of the reasoning with which the reply begins, if it begins with any."""
    for markers in (own, *KNOWN_MARKERS):
        if reply.lstrip().startswith(markers.opening) or (context or "").rstrip().endswith(markers.opening):
            return markers
    if context is None and (end := _closing(reply, THINK)) is not None and THINK.opening not in reply[:end]:
        return THINK
    return None


def is_reasoning(text: str) -> bool:
    """Whether the text ends inside reasoning that it has opened."""
    while (start := later_reasoning(text)) is not None:
        markers = opened(text[start:], "")
        assert markers
        if (end := _closing(text[start:], markers)) is None:
            return True
        text = text[start + end + len(markers.closing) :]
    return False


def without_headers(text: str, own: Markers = THINK) -> str:
    """Without the headers that some formats write before each part of a reply."""
    if own.answer_header and text.lstrip().startswith(own.answer_header):
        text = text.lstrip().removeprefix(own.answer_header)
    return _HARMONY_HEADER.sub("", text)


def is_quoted(text: str, start: int, end: int, since: int = 0, in_blocks: bool = True) -> bool:
    """Whether the tag from `start` to `end` stands in quotes or in Markdown code. Code is sought from `since` on."""
    if text[start - 1 : start] + text[end : end + 1] in _QUOTES:
        return True
    for code in _CODE.finditer(text, since):
        if code.end() > start:
            return code.start() < start and (in_blocks or not code["block"])
    return False


def is_in_prose(text: str, start: int, end: int) -> bool:
    """Whether the tag stands in a sentence like a word, as in "the <think> tag"."""
    return bool(_WORD_BEFORE.search(text[max(start - 2, 0) : start]) and _PROSE_AFTER.match(text, end))


def _closing(text: str, markers: Markers) -> int | None:
    for position in _positions(text, markers.closing):
        # Reasoning often leaves a code block open, so only the tag's own line can quote it.
        line = text.rfind("\n", 0, position) + 1
        if not is_quoted(text, position, position + len(markers.closing), line, in_blocks=False):
            return position
    return None


def _positions(text: str, tag: str, start: int = 0) -> Iterator[int]:
    while (start := text.find(tag, start)) >= 0:
        yield start
        start += len(tag)
