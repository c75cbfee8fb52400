"""Finds the answer to which a response commits, and the alternatives between which it hedges."""

import re
from collections.abc import Iterator
from typing import NamedTuple

HEDGE = r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b)"

_RETRACTION = re.compile(
    r"(?i)\b(?:wait|no|nope|actually|correction|sorry|oops|i meant?|mistake|wrong|incorrect|instead|rather|scratch)\b"
)
_LIST_SEPARATOR = re.compile(r"(?:[\s$,;&*]|\\[][(),; ]|\\q?quad|\\text|[{}]|\band\b)*")
# The hedge must be close to the later answer. An "or" further back belongs to some other statement.
_ENDS_WITH_HEDGE = re.compile(rf"{HEDGE}(?:\W+[A-Za-z']+){{0,4}}[^\w.]*$")
_VALUE = r"-?\d+(?:[.,/]\d+)*(?:\\?%)?"
_HEDGE_AFTER = re.compile(rf"[\s$*,.()\\\]]*(?:{HEDGE}[\s,]*)+[$*\\(]*({_VALUE})[\s$*.?!)\\]*$")
_BARE_HEDGE = re.compile(rf"(?<![\w.,/-])({_VALUE})[\s$*,(]*(?:{HEDGE}[\s,]*)+[$*]*({_VALUE})[\s$*.?!)]*$")
_HEDGE_IN_TEXT = re.compile(rf"\\text\{{[\s,(]*(?:{HEDGE}\s*)+({_VALUE})[^{{}}]*\}}")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_MARKED_NUMBER = re.compile(rf"#### *({_VALUE})\s*$")
_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
_PLAIN_WORD = re.compile(r"(?<!\S)[A-Za-z]{2,}")
_NEW_SENTENCE = re.compile(r"[.!?]\s+(?!And\b|Also\b)[A-Z]")


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def final_answers(response: str) -> list[str]:
    """Return one text that holds the final answer, or a text for each alternative if the response hedges.

    A correction replaces the answers before it, so the response gains nothing from having given those.
    """
    text = _HEDGE_IN_TEXT.sub(r", \1", _with_boxes(response))
    boxes = list(_boxes(text))
    if not boxes:
        hedge = _BARE_HEDGE.search(text[-200:])
        return [_boxed(value) for value in hedge.groups()] if hedge else [text]
    first = len(boxes) - 1
    has_hedge = False
    while first:
        gap = text[boxes[first - 1].end : boxes[first].start]
        if _is_hedge(gap):
            has_hedge = True
        elif _RETRACTION.search(gap) or _NEW_SENTENCE.search(gap):
            text = " " * boxes[first].start + text[boxes[first].start :]  # the boxes keep their positions
            break
        elif not _LIST_SEPARATOR.fullmatch(gap):
            break
        first -= 1
    contents = [box.content for box in boxes[first:]]
    if hedge := _HEDGE_AFTER.match(text, boxes[-1].end):
        return [_boxed(content) for content in (*contents, hedge[1])]
    return [_boxed(content) for content in contents] if has_hedge else [text.lstrip()]


def _is_hedge(gap: str) -> bool:
    """Tell whether the text between two answers offers the second as an alternative to the first."""
    hedge = _ENDS_WITH_HEDGE.search(gap) if len(gap) <= 80 else None
    return bool(hedge and not re.match(r"(?i)or rather", hedge[0]))


def _with_boxes(response: str) -> str:
    """Put a box around an answer that <answer> tags or GSM8K's "####" mark, since math-verify knows neither."""
    if tag := _ANSWER_TAG.search(response):
        return _ANSWER_TAG.sub(lambda match: _tagged_answer(match[1].strip()), response[tag.start() :])
    if not _BOX_START.search(response) and (number := _MARKED_NUMBER.search(response)):
        return _boxed(number[1])
    return response


def _tagged_answer(content: str) -> str:
    is_sentence = len(_PLAIN_WORD.findall(content)) > 1 and re.search(r"^[A-Za-z].*[\d$]", content, re.DOTALL)
    if is_sentence or _BOX_START.search(content):
        return f" {content} "
    return _boxed(re.sub(r"(?<!\\)\\[][()]", "", content).strip(" \n*").removesuffix("."))


def _boxes(text: str) -> Iterator[_Box]:
    """Yield the outermost boxes, up to the first one that is never closed."""
    position = 0
    while opening := _BOX_START.search(text, position):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, opening.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                break
        if depth:
            return
        position = brace.end()
        yield _Box(opening.start(), position, text[opening.end() : brace.start()])


def _boxed(content: str) -> str:
    return f"\\boxed{{{content}}}"
