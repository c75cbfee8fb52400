"""Decides whether an answer equals a reference mathematically.

math-verify decides, with corrections for what it gets wrong:

- It reads 1e-05 as e minus 5.
- It rounds to six decimal places, so all tiny numbers are equal.
- It reads a word as a product of letters, so anagrams are equal.
- It drops the end of "2ab", "north east" or "5 million" as a unit.
- It calculates with dates and times, and ignores a number's base.
- It merges an answer with its correction, and picks one answer of a hedge.
"""

import math
import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from rlcore.rewards.final_answer import final_answers
from rlcore.rewards.notations import compare_notations, without_scale_words

# `operator` finds cases such as 6 / 2 * 10^3, where the power of ten does not belong to the number before it.
_SCIENTIFIC = re.compile(
    r"(?P<operator>(?:[/^_]|\\(?!approx|quad|pm)[a-z]+)\s*)?(?<![\w.])"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d)"
    r"|\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^(?:\{\s*(?P<braced>[-+]?\d{1,3})\s*\}|(?P<bare>[-+]?\d{1,3})(?!\d)))"
    r"(?![\^!]|\.\d)"
)
_MAY_BE_EULERS = re.compile(r"[2-9]\d*e[-+][1-9]\d?|1\d+e[-+][1-9]\d?")  # as in 2e-1

_TEXT_COMMAND = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf|it)|mbox)\b")
_OPERATOR = re.compile(r"[-+*/^_<>|!\\]")
_WORD = re.compile(r"(?<!\w)[A-Za-z]{2,}(?!\w)")
# Letters without a vowel, and a few usual products, are far more likely to be variables than a word.
_PRODUCT = re.compile(r"[^aeiouA-Z]+|ab|ba|ac|ca|abc|abcd|ax|ay|uv")
_ENDS_WITH_VARIABLES = re.compile(r"(?:[\d}]|[-+*=] *\d* *)(?:ab|bc|[a-z])\s*(?:\}|\$|\\\)|\\\])*\s*$")
_ONLY_WORDS = re.compile(r"[A-Za-z\s${}]+")


def is_equivalent(reference: str, response: str) -> bool:
    """Tell whether the response's final answer equals the reference. Raise ValueError if the reference holds none."""
    # Without delimiters, math-verify would not read the reference as LaTeX.
    if not any(mark in reference.replace("\\$", "") for mark in ("$", "\\boxed", "\\(", "\\[")):
        reference = f"${reference}$"
    reference = without_scale_words(reference)
    answers = final_answers(without_scale_words(response))
    if all(_matches(reference, answer) for answer in answers):
        return True
    # Alternatives are also right if the reference lists them all, as with the roots of an equation.
    return len(answers) > 1 and _matches(reference, ", ".join(answers))


def _matches(reference: str, response: str) -> bool:
    from sympy import E

    has_units = not (_ENDS_WITH_VARIABLES.search(reference) or _ONLY_WORDS.fullmatch(_TEXT_COMMAND.sub("", reference)))
    texts = [_with_plain_numbers(text) for text in (reference, response)]
    if not (expected := _parse(texts[0], has_units)):
        raise ValueError(f"math-verify finds no answer in the reference {reference!r:.80}")
    wanted, given = (_source_text(_parse(text, has_units=False)) for text in texts)
    if (verdict := compare_notations(wanted, given)) is not None:
        return verdict
    if _are_equal(expected, _parse(texts[1], has_units)):
        return True
    with_eulers = [_with_plain_numbers(text, keeps_eulers=True) for text in (reference, response)]
    if with_eulers == texts:
        return False
    expected = _parse(with_eulers[0], has_units)
    has_eulers = any(each.has(E) for each in _expressions(expected))
    return has_eulers and _are_equal(expected, _parse(with_eulers[1], has_units))


def _parse(text: str, has_units: bool) -> list[Any]:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    normalization = replace(LatexExtractionConfig().normalization_config, units=has_units)
    parsed = parse(text, [LatexExtractionConfig(normalization_config=normalization), ExprExtractionConfig()])
    # With the ANTLR runtime that OmegaConf requires, the LaTeX parser fails on a percent sign. The plain one does not.
    if not _expressions(parsed) and (percent := re.fullmatch(r"(-?[\d.]+)\s*\\?%", _source_text(parsed))):
        return _expressions(parse(f"{percent[1]}%")) + parsed
    return parsed


def _are_equal(expected: list[Any], found: list[Any]) -> bool:
    """Compare two results of math-verify's `parse`, which hold an expression, its source text, or both."""
    from math_verify import verify

    wanted = _source_text(expected)
    given = _source_text(found)
    if not _OPERATOR.search(wanted) and any(not _PRODUCT.fullmatch(word) for word in _WORD.findall(wanted)):
        if _spelling(wanted) == _spelling(given):
            return True
        if _letters(wanted) != _letters(given):
            return False
    zeros = _leading_zeros(_expressions(expected + found))
    return verify(expected, found, float_rounding=6 + zeros, numeric_precision=15 + zeros)


def _with_plain_numbers(text: str, keeps_eulers: bool = False) -> str:
    """Write scientific notation out in digits. With `keeps_eulers`, leave what may mean Euler's number, as in 2e-1."""

    def plain(match: re.Match[str]) -> str:
        number = match[0].removeprefix(match["operator"] or "")
        if (keeps_eulers and _MAY_BE_EULERS.fullmatch(number)) or (match["operator"] and not match["exponent"]):
            return match[0]
        exponent = match["exponent"] or match["braced"] or match["bare"]
        value = Decimal(f"{match['digits'].replace(',', '')}e{exponent}")
        return f"{match['operator'] or ''}{value:f}"

    return _SCIENTIFIC.sub(plain, text)


def _expressions(parsed: list[Any]) -> list[Any]:
    return [each for each in parsed if not isinstance(each, str)]


def _source_text(parsed: list[Any]) -> str:
    """Return the text that was parsed, without text commands and without the name in `x = ...`."""
    text = next((each for each in parsed if isinstance(each, str)), "")
    text = re.sub(r"\\[ ,;]|[{}~]", " ", _TEXT_COMMAND.sub("", text))
    return re.sub(r"^\s*\w+\s*=(?=[^=]*$)", "", text)


def _spelling(text: str) -> str:
    return "".join(text.lower().split()).rstrip(".")


def _letters(text: str) -> list[str]:
    """Return the letters of each item of a list, in their order. math-verify checks the order of the items."""
    items = re.split(r",|\band\b|\bor\b", re.sub(r"\\[A-Za-z]+", "", text).lower())
    return sorted(filter(None, (re.sub("[^a-z]", "", item) for item in items)))


def _leading_zeros(expressions: list[Any]) -> int:
    """Count the zeros after the point in the smallest number. Return 0 unless that number is below 0.001."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    with suppress(TimeoutException):  # a model may write a tower of powers
        zeros = timeout(5)(lambda: max(map(_zeros_in, expressions), default=0))()
        return min(zeros, 5000) if zeros >= 3 else 0
    return 0


def _zeros_in(expression: Any) -> int:
    from sympy import Expr, MatrixBase

    if isinstance(expression, Expr) and expression.is_number:
        try:
            size = abs(expression.evalf(15, strict=True))
            return max(math.ceil(-Decimal(str(size)).log10()) - 1, 0)
        except Exception:  # it is zero or infinite, or sympy cannot evaluate it
            return 0
    parts = expression.flat() if isinstance(expression, MatrixBase) else getattr(expression, "args", ())
    return max(map(_zeros_in, parts), default=0)
