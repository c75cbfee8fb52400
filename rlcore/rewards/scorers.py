"""The shipped rewards, in verl's form.

Each judges the answer and not the reasoning, gives 1 or 0, and takes a list as several right answers.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

from rlcore.replies import split_reasoning
from rlcore.rewards.equivalence import is_equivalent

F = TypeVar("F", bound=Callable[..., Any])

_NUMBER = r"-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# The number must not be the start of a longer number, a fraction or a calculation.
_CONTINUATION = r"[,. eE]\d| *(?:[-+*/^:=x\u00d7]|\\times|\\cdot) *[-{(]?\d"
_FINAL_NUMBER = re.compile(rf"[\s*$\\]*(?>({_NUMBER}))(?!{_CONTINUATION})")
_HEADING = re.compile(r"[ *]*(\d{1,2})\.[ \t*]+\w")
_ONE_SENTENCE = re.compile(r"[^\n]*[.!]\**")


class Answer(str):
    """Text whose reasoning has been taken off already. A tag in it is only quoted, so it is not split again."""


def answer_of(response: str) -> Answer:
    """The response without its reasoning. It is empty if the reasoning never ends."""
    return response if isinstance(response, Answer) else Answer(split_reasoning(response)[1])


def judges_answer(function: F) -> F:
    """Marks a reward function whose `solution_str` is the episode's answer instead of its whole response."""
    function.judges_answer = True  # type: ignore[attr-defined]
    return function


@judges_answer
def exact(solution_str: str, ground_truth: Any) -> float:
    """The answer is the reference, apart from space around it. Numbers are compared by value."""
    response = answer_of(solution_str).strip()
    return float(
        any(
            _decimal(response) == Decimal(_text(answer)) if type(answer) in (int, float) else response == _text(answer)
            for answer in _each(ground_truth)
        )
    )


@judges_answer
def gsm8k(solution_str: str, ground_truth: Any) -> float:
    """The number after the answer's last "####" is the reference: a number, or a solution in that form."""
    answers = [_decimal(_plain_digits(_final(answer)).lstrip("$").rstrip(".")) for answer in _each(ground_truth)]
    if None in answers:
        raise ValueError(f"gsm8k needs a number as the answer, or one after ####, not {ground_truth!r:.80}")
    before, mark, ending = answer_of(solution_str).rpartition("####")
    number = _FINAL_NUMBER.match(_plain_digits(ending))
    return float(bool(mark and number and not _is_heading(before, ending) and _decimal(number[1]) in answers))


@judges_answer
def math(solution_str: str, ground_truth: Any) -> float:
    """The final answer equals the reference mathematically, by math-verify."""
    response = answer_of(solution_str)
    verdicts = [is_equivalent(_final(answer), response) for answer in _each(ground_truth)]
    return float(any(verdicts))


SCORERS = {"exact": exact, "gsm8k": gsm8k, "math": math}


def check_answer(scorer: Any, ground_truth: Any) -> None:
    """ValueError if no response could be right. math-verify is too slow to try on every row."""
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


def _plain_digits(text: str) -> str:
    """Without LaTeX's thousands separators, and with a plain minus sign next to the number."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d)", ",", text.replace("\u2212", "-"))
    return re.sub(r"-\\?\$", "-", text)


def _is_heading(before: str, ending: str) -> bool:
    """Tells "#### 1. First we add" from "#### 18. That is the total". Markdown headings count up from 1."""
    if not (heading := _HEADING.match(ending)) or _ONE_SENTENCE.fullmatch(ending.strip()):
        return False
    number = int(heading[1])
    return number == 1 or bool(re.search(rf"####[ *]*{number - 1}\.[ \t*]+\w", before))


def _decimal(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if re.fullmatch(_NUMBER, text) else None
