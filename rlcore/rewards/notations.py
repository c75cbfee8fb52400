"""Reads notations that look like arithmetic and are not: scale words, dates, times, number bases and formulas."""

import math
import re
from decimal import Decimal

_POWERS = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS |= {"quadrillion": 15, "tenths": -1, "hundredths": -2, "thousandths": -3, "millionths": -6}
_SCALES = {word: Decimal(10) ** power for word, power in _POWERS.items()} | {"dozen": Decimal(12)}
_SCALE = "|".join(sorted(_SCALES, key=len, reverse=True))
_SPACE = r"(?:[ ~]|\\[ ,;:!])*"
_SCALED = re.compile(
    rf"(?:(?<![\d.,])(?P<number>\d[\d,]*(?:\.\d+)?|\.\d+)|(?P<fraction>\\[dt]?frac\{{\d+\}}\{{\d+\}})){_SPACE}"
    rf"(?P<command>\\(?:text[a-z]*|mathrm|mbox) *\{{{_SPACE})?(?P<words>(?:(?:{_SCALE})s?\b *)+)",
    re.IGNORECASE,
)

_UNIT = r"(?: +[A-Za-z]{2,})*"
# A date, a range, a score, a phone number or a version. One slash or point would be a fraction or a decimal.
_DIGIT_GROUPS = re.compile(rf"(\d+(?:-\d+)+|\d+(?:/\d+){{2,}}|\d+(?:\.\d+){{2,}})((?:[ T]\d+(?::\d+)+)?){_UNIT}")
_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_TIME = re.compile(r"(\d\d?(?::[0-5]\d){1,2}|\d\d?(?= *[ap]\.?m)) *(?:([ap])\.?m\.?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"\(?(-?(?=[A-Fa-f.]*\d)[\dA-Fa-f.]+) *\)? *_ *(\w+)")
# A chemical formula or a label such as B2. A subscript of 0 or 1 marks a variable, since no formula has one.
_FORMULA = re.compile(
    r"(?!.*(?:sin|cos|tan|log|ln|sqrt|exp))(?=.*[A-Za-z]\d|\d*[A-Z].*_)(?!.*_(?:[01](?!\d)|\D))[A-Za-z\d_()]+"
)
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789", "_ ")


def without_scale_words(text: str) -> str:
    """Write "5 million" as 5000000, so that the word is not dropped as a unit."""

    def multiplied(match: re.Match[str]) -> str:
        factor = math.prod(_SCALES[word] for word in re.findall(_SCALE, match["words"].lower()))
        if match["fraction"]:
            value = f"{match['fraction']} \\cdot {factor:f}"
        else:
            value = f"{(Decimal(match['number'].replace(',', '')) * factor).normalize():f}"
        return f"{value} {match['command'] or ''}"

    return _SCALED.sub(multiplied, text)


def compare_notations(wanted: str, given: str) -> bool | None:
    """Compare two answers as dates, times, numbers in a base or formulas. Return None if they are none of these."""
    wanted = " ".join(wanted.split())
    given = " ".join(given.split()).removesuffix(".")
    if _DIGIT_GROUPS.fullmatch(wanted) or _DATE.fullmatch(given):
        return _digit_groups(wanted) == _digit_groups(given)
    if (first := _TIME.fullmatch(wanted)) and (second := _TIME.fullmatch(given)):
        return _is_same_time(first, second)
    if (first := _IN_BASE.fullmatch(wanted)) and (second := _IN_BASE.fullmatch(given)):
        return [part.lower() for part in first.groups()] == [part.lower() for part in second.groups()]
    if not _IN_BASE.fullmatch(wanted) and _FORMULA.fullmatch(re.sub(r"(?<=_) | (?=[_A-Z(])", "", wanted)):
        return wanted.translate(_SUBSCRIPTS).lower() == given.translate(_SUBSCRIPTS).lower()
    return None


def _digit_groups(text: str) -> list[str] | None:
    match = _DIGIT_GROUPS.fullmatch(re.sub(r" *(?:-+|\u2013) *", "-", text))
    return [group.lstrip("0") for group in re.findall(r"\d+", match[1] + match[2])] if match else None


def _is_same_time(first: re.Match[str], second: re.Match[str]) -> bool:
    """Compare two matches of `_TIME`. A time without "am" or "pm" may be either, like a number without its unit."""
    first_clock, second_clock = ([*map(int, time[1].split(":")), 0, 0][:3] for time in (first, second))
    if first[2] and second[2]:
        return first_clock == second_clock and first[2].lower() == second[2].lower()
    return first_clock == second_clock
