"""The shipped rewards, in verl's form. Each gives 1 or 0, and takes a list as several right answers."""

import re
from decimal import Decimal
from typing import Any

_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
# Not the start of a longer number or of a fraction, nor a numbered heading.
_FINAL_NUMBER = re.compile(rf"[\s*$\\]*(?>({_NUMBER}))(?![,/ ]\d|\.[ \t]+\w)")


def exact(solution_str: str, ground_truth: Any) -> float:
    """The response is the answer, but for space around it. Numbers are compared by value."""
    response = solution_str.strip()
    return float(
        any(
            _decimal(response) == Decimal(_text(answer)) if type(answer) in (int, float) else response == _text(answer)
            for answer in _each(ground_truth)
        )
    )


def gsm8k(solution_str: str, ground_truth: Any) -> float:
    """The number after the response's last "####" is the answer: a number, or a solution in that form."""
    answers = [_decimal(_final(answer).lstrip("$")) for answer in _each(ground_truth)]
    if None in answers:
        raise ValueError(f"gsm8k needs a number as the answer, or one after ####, not {ground_truth!r:.80}")
    _, mark, ending = solution_str.rpartition("####")
    number = _FINAL_NUMBER.match(ending)
    return float(bool(mark and number and _decimal(number[1]) in answers))


def math(solution_str: str, ground_truth: Any) -> float:
    """The response's final answer equals the reference mathematically, by math-verify."""
    from math_verify import parse, verify

    answers = []
    for text in map(_final, _each(ground_truth)):
        # Without delimiters, math-verify would not read the reference as LaTeX.
        is_delimited = any(mark in text.replace("\\$", "") for mark in ("$", "\\boxed", "\\(", "\\["))
        answers.append(parse(text if is_delimited else f"${text}$"))
    if not all(answers):
        raise ValueError(f"math-verify finds no answer in the reference {ground_truth!r:.80}")
    response = parse(solution_str)
    return float(any(verify(answer, response) for answer in answers))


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
    return f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer).strip()  # never 1e-05


def _final(answer: Any) -> str:
    return _text(answer).rpartition("####")[2].strip()


def _decimal(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if re.fullmatch(_NUMBER, text) else None
