"""Tells a reply's reasoning from the rest."""

import re

_THINK = ("<think>", "</think>")
_MARKERS = (
    _THINK,
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
)
_HARMONY_START = "<|start|>assistant"
_HARMONY_HEADER = re.compile(r"(?:<\|start\|>assistant)?<\|channel\|>[^<]*<\|message\|>|<\|end\|>(?=<\|start\|>|\Z)")


def split_reasoning(reply: str, context: str = "") -> tuple[str, str]:
    """Returns the reasoning, without its markers, and the rest of the reply.

    `context` is the text just before the reply, where the template may have opened the reasoning.
    Reasoning that is never closed takes up the whole reply.
    """
    markers = _opened(reply, context) or (_THINK if _THINK[1] in reply else None)
    thoughts = []
    while markers:
        thought, _, reply = reply.partition(markers[1])
        thoughts.append(thought.strip().removeprefix(markers[0]).strip())
        reply = reply.removeprefix(_HARMONY_START)
        markers = _opened(reply, "")
    return "\n".join(thoughts), reply


def readable(reply: str, context: str = "") -> str:
    """The reply for a client or a reward, which get no special tokens.

    Reasoning in <think> tags stays. Other markers are special tokens, without which nothing would set the reasoning
    apart from the answer, so that reasoning is left out.
    """
    if _opened(reply, context) not in (None, _THINK):
        reply = split_reasoning(reply, context)[1]
    return _HARMONY_HEADER.sub("", reply)


def unclosed_reasoning(text: str) -> int | None:
    """Where the reasoning begins that is still open at the end of the text, if any is."""
    starts = [text.rfind(opening) for opening, closing in _MARKERS if text.rfind(opening) > text.rfind(closing)]
    return min(starts, default=None)


def _opened(reply: str, context: str) -> tuple[str, str] | None:
    for opening, closing in _MARKERS:
        if context.rstrip().endswith(opening) or reply.lstrip().startswith(opening):
            return opening, closing
    return None
