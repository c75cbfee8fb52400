"""Compares names and texts by their words, whatever their case, spacing and punctuation."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

_LONG_TEXT = 40  # A text of this many characters does not occur in another by chance.


@lru_cache(maxsize=4096)
def name_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of a name such as sql_context, held-out or gsm8kTest, without digits."""
    return tuple(word.lower() for word in re.findall(r"CoT|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether the phrase's words occur in the text as whole words, one directly after another."""
    phrase = phrase.strip()
    if len(phrase) >= _LONG_TEXT and phrase in text:
        return True
    wanted = " ".join(re.findall(r"\w+", phrase))
    if not wanted:
        return phrase in text
    if wanted.isascii():  # Some other scripts put no spaces between words.
        wanted = f" {wanted} "
    return wanted in " ".join(["", *re.findall(r"\w+", text), ""])


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string that is not blank in a value, at any depth. The keys of objects are left out."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)
    elif isinstance(value, str) and value.strip():
        yield value
