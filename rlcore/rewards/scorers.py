"""Defines the shipped rewards, with verl's signature.

Each judges the answer and not the reasoning, and gives 1 or 0. A reference that is a list holds several right answers.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

from rlcore.replies import split_reasoning
from rlcore.rewards.equivalence import is_equivalent
from rlcore.rewards.final_answer import HEDGE
from rlcore.rewards.notations import without_scale_words

F = TypeVar("F", bound=Callable[..., Any])

_NUMBER = r"-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# The number must not be the start of a longer number, a fraction, a range, a list or a calculation.
_CONTINUATION = (
    r"[,.eE]\d|[ *]*(?:(?:[-+*/^:=x\u00d7,;&|~\u2013\u2014±]|\\times|\\cdot|\\pm|to|and)[ *]*[-(]?)?\d"
    r"| *(?:[²³¼-¾π√]|\\(?:[dt]?frac|sqrt|pi)|and a half|squared|cubed|or (?:more|less|fewer))"
)
_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}
_FINAL_NUMBER = re.compile(
    rf"[\s*\\]*(?>(?P<number>{_NUMBER})(?: ?(?P<suffix>{'|'.join(_SUFFIXES)})\b)?)(?!{_CONTINUATION})"
)
_ALTERNATIVE = re.compile(rf"{HEDGE}(?:[ ,]+[A-Za-z']+){{0,3}}[ ,*]*({_NUMBER})")
_CURRENCY = r"\\?[$¢-¥\u20a0-\u20c0]"
_MARKUP = re.compile(r"\\(?:boxed|fbox|text[a-z]*|math(?:rm|bf))\b|\\[][() ,;]|[{}`]|</?answer>")
_HEADING = re.compile(r"[ *]*(\d{1,2})\.[ \t*]+\w")
_ONE_SENTENCE = re.compile(r"[^\n]*[.!]\**")


class Answer(str):
    """Marks text whose reasoning is already removed. Any tag in it is only quoted, so it is not split again."""


def answer_of(response: str) -> Answer:
    """Return the response without its reasoning. The result is empty if the reasoning never ends."""
    return response if isinstance(response, Answer) else Answer(split_reasoning(response)[1])


def judges_answer(function: F) -> F:
    """Mark a reward function, so that its `solution_str` is the episode's answer instead of the whole response."""
    function.judges_answer = True  # type: ignore[attr-defined]
    return function


@judges_answer
def exact(solution_str: str, ground_truth: Any) -> float:
    """Give 1 if the answer is the reference, apart from the space around it. Numbers are compared by value."""
    response = answer_of(solution_str).strip()
    return float(
        any(
            _decimal(response) == Decimal(_text(answer)) if type(answer) in (int, float) else response == _text(answer)
            for answer in _each(ground_truth)
        )
    )


@judges_answer
def gsm8k(solution_str: str, ground_truth: Any) -> float:
    """Give 1 if the number after the answer's last "####" is the reference, which may also be a whole solution."""
    answers = [_decimal(_without_markup(_final(answer)).strip().rstrip(".")) for answer in _each(ground_truth)]
    if None in answers:
        raise ValueError(f"gsm8k needs a number as the answer, or one after ####, not {ground_truth!r:.80}")
    before, mark, ending = answer_of(solution_str).rpartition("####")
    if not mark or _is_heading(before, ending):
        return 0.0
    return float(_stated_number(ending) in answers)


@judges_answer
def math(solution_str: str, ground_truth: Any) -> float:
    """Give 1 if the final answer equals the reference mathematically, as math-verify compares them."""
    response = answer_of(solution_str)
    verdicts = [is_equivalent(_final(answer), response) for answer in _each(ground_truth)]
    return float(any(verdicts))


SCORERS = {"exact": exact, "gsm8k": gsm8k, "math": math}


def check_answer(scorer: Any, ground_truth: Any) -> None:
    """Raise ValueError if no response could match the reference. math-verify is too slow to try on every row."""
    answers = _each(ground_truth)
    if not answers or any(a is None or a != a or isinstance(a, dict | list) or _text(a) == "" for a in answers):
        raise ValueError(f"it has no answer for the reward {scorer.__name__} to compare with")
    if scorer is gsm8k:
        gsm8k("", ground_truth)


def _each(ground_truth: Any) -> list[Any]:
    plain = ground_truth.tolist() if hasattr(ground_truth, "tolist") else ground_truth
    return list(plain) if isinstance(plain, list | tuple) else [plain]


def _text(answer: Any) -> str:
    return f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer).strip()  # never 1e-05


def _final(answer: Any) -> str:
    return _text(answer).rpartition("####")[2].strip()


def _stated_number(ending: str) -> Decimal | None:
    """Return the number with which the text begins, or None if there is none or the text offers another too."""
    text = _without_markup(ending)
    if not (match := _FINAL_NUMBER.match(text)):
        return None
    value = Decimal(match["number"].replace(",", ""))
    if match["suffix"]:
        value *= _SUFFIXES[match["suffix"]]
    line, _, later_lines = text[match.end() :].partition("\n")
    alternatives = [*_ALTERNATIVE.finditer(line), _ALTERNATIVE.match(later_lines.lstrip())]
    return None if any(each and _decimal(each[1]) != value for each in alternatives) else value


def _without_markup(text: str) -> str:
    """Remove LaTeX wrappers and currency signs, and write minus signs, separators and scale words plainly."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d)", ",", text.replace("\u2212", "-"))
    return without_scale_words(_MARKUP.sub(" ", re.sub(_CURRENCY, "", text)))


def _is_heading(before: str, ending: str) -> bool:
    """Tell "#### 1. First we add" from "#### 18. That is the total". Markdown headings count up from 1."""
    if not (heading := _HEADING.match(ending)) or _ONE_SENTENCE.fullmatch(ending.strip()):
        return False
    number = int(heading[1])
    return number == 1 or bool(re.search(rf"####[ *]*{number - 1}\.[ \t*]+\w", before))


def _decimal(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if re.fullmatch(_NUMBER, text) else None
