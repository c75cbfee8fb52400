"""Splits a reply into its reasoning and the rest. A tag that is only quoted or mentioned does not count."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class Markers(NamedTuple):
    """Holds the text that a model writes around its reasoning and before its answer."""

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
# The pattern begins with the "<|" that all its branches share, which lets `re` skip quickly over other text.
_HARMONY_HEADER = re.compile(r"<\|(?:(?:start\|>assistant<\|)?channel\|>[^<]*<\|message\|>|end\|>(?=<\|start\|>|\Z))")
_QUOTES = ('""', "''", "``", "“”", "‘’")  # noqa: RUF001
_CODE = re.compile(r"(?P<block>```.*?```)|`[^`\n]+`", re.DOTALL)
_WORD_BEFORE = re.compile(r"[\w,] $")
_PROSE_AFTER = re.compile(r"[ ,.;:)]|$")
_UNFINISHED_CLAUSE = re.compile(
    r"(?i)\b(?:with|the|by|of|until|before|after|use|using|write|output|emit|put|add|closing|tag|token) $"
)
_SENTENCE_GOES_ON = re.compile(r"[,.;:)](?:\s|$)| (?!(?:the|answer|final|so|yes|no)\b)[a-z]{2,}[ ,.]\s*\S")


def split_reasoning(reply: str, context: str | None = None, own: Markers = THINK) -> tuple[str, str]:
    """Return the reasoning, without its markers, and the rest of the reply.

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
    """Split as `split_reasoning` does, but take off only the reasoning with which the reply begins."""
    markers = opened(reply, context, own)
    thoughts = []
    while markers:
        end = _closing(reply, markers)
        thoughts.append(reply[:end].strip().removeprefix(markers.opening).strip())
        reply = "" if end is None else reply[end + len(markers.closing) :].removeprefix(_HARMONY_START)
        markers = opened(reply, "", own)
    return "\n".join(thoughts), reply


def later_reasoning(text: str, start: int = 0) -> int | None:
    """Return the position at which the model first opens reasoning in the text, or None."""
    found = [
        position
        for markers in KNOWN_MARKERS
        for position in _positions(text, markers.opening, start)
        if not is_quoted(text, position, position + len(markers.opening))
        and not is_in_prose(text, position, position + len(markers.opening))
    ]
    return min(found, default=None)


def opened(reply: str, context: str | None, own: Markers = THINK) -> Markers | None:
    """Return the markers of the reasoning with which the reply begins, or None if it begins with none."""
    after = reply.lstrip()
    before = (context or "").rstrip()
    for markers in (own, *KNOWN_MARKERS):
        if after.startswith(markers.opening) or before.endswith(markers.opening):
            return markers
    if context is None and (end := _closing(reply, THINK)) is not None and THINK.opening not in reply[:end]:
        return THINK
    return None


def is_reasoning(text: str) -> bool:
    """Tell whether the text ends inside reasoning that it has opened."""
    while (start := later_reasoning(text)) is not None:
        markers = opened(text[start:], "")
        assert markers
        if (end := _closing(text[start:], markers)) is None:
            return True
        text = text[start + end + len(markers.closing) :]
    return False


def without_headers(text: str, own: Markers = THINK) -> str:
    """Remove the headers that some formats write before each part of a reply."""
    if own.answer_header and text.lstrip().startswith(own.answer_header):
        text = text.lstrip().removeprefix(own.answer_header)
    return _HARMONY_HEADER.sub("", text)


def is_quoted(text: str, start: int, end: int, since: int = 0, in_blocks: bool = True) -> bool:
    """Tell whether the tag from `start` to `end` is in quotes or in Markdown code.

    The search for code begins at `since`. Fenced blocks count only if `in_blocks` is true.
    """
    if text[start - 1 : start] + text[end : end + 1] in _QUOTES and _opens_quotation(text, start - 1):
        return True
    for code in _CODE.finditer(text, since):
        if code.end() > start:
            return code.start() < start and (in_blocks or not code["block"])
    return False


def is_in_prose(text: str, start: int, end: int) -> bool:
    """Tell whether the tag is used like a word of a sentence, as in "the <think> tag"."""
    return bool(_WORD_BEFORE.search(text[max(start - 2, 0) : start]) and _PROSE_AFTER.match(text, end))


def _opens_quotation(text: str, position: int) -> bool:
    """Tell an opening quote from one that ends an earlier quotation, as in `"yes"</think>"yes"`."""
    quote = text[position]
    previous = text[position - 1 : position]
    if not quote.isascii() or not previous:
        return True
    if previous.isascii():
        return previous.isspace() or previous in "([{=:,*"
    # Some scripts put no space before a quotation, so count the quotes on the line.
    return text.count(quote, text.rfind("\n", 0, position) + 1, position) % 2 == 0


def _closing(text: str, markers: Markers) -> int | None:
    """Return the position of the tag that ends the reasoning with which the text begins, or None."""
    is_padded = text.lstrip().startswith(f"{markers.opening} ")
    for start in _positions(text, markers.closing):
        end = start + len(markers.closing)
        # Reasoning often leaves a code block open, so only the tag's own line can quote it.
        line = text.rfind("\n", 0, start) + 1
        if not is_quoted(text, start, end, line, in_blocks=False) and not _is_mentioned(text, start, end, is_padded):
            return start
    return None


def _is_mentioned(text: str, start: int, end: int, is_padded: bool) -> bool:
    """Tell whether a closing tag is in the middle of a sentence, as in "close with </think> later".

    Spaces around it do not show that, because some models pad their tags: "<think> It is 7 </think> 7".
    """
    before = text[max(start - 16, 0) : start]
    if _UNFINISHED_CLAUSE.search(before):
        return bool(_PROSE_AFTER.match(text, end))
    return not is_padded and bool(re.search(r"[\w,:] $", before) and _SENTENCE_GOES_ON.match(text, end))


def _positions(text: str, tag: str, start: int = 0) -> Iterator[int]:
    while (start := text.find(tag, start)) >= 0:
        yield start
        start += len(tag)
