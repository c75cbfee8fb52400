"""The shipped rewards, in verl's form. Each gives 1 or 0."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
_MARKED_NUMBER = re.compile(rf"####[\s*$\\]*({_NUMBER})(?![\d/])")


def exact(solution_str: str, ground_truth: Any) -> float:
    """The response is the answer, but for space around it. Numbers are compared by value."""
    response, answer = solution_str.strip(), str(ground_truth).strip()
    if isinstance(ground_truth, int | float) and not isinstance(ground_truth, bool):
        return float(_decimal(response) == _decimal(answer))
    return float(response == answer)


def gsm8k(solution_str: str, ground_truth: Any) -> float:
    """The number after the response's last "####" is the answer: a number, or a solution in that form."""
    answer = _decimal(str(ground_truth).rpartition("####")[2].strip().lstrip("$"))
    if answer is None:
        raise ValueError(f"gsm8k needs a number as the answer, or one after ####, not {ground_truth!r:.80}")
    marked = _MARKED_NUMBER.findall(solution_str)
    return float(bool(marked) and _decimal(marked[-1]) == answer)


def math(solution_str: str, ground_truth: Any) -> float:
    """The response's final answer equals the reference mathematically, by math-verify."""
    from math_verify import parse, verify

    text = str(ground_truth).rpartition("####")[2].strip()
    # Without delimiters, math-verify would not read the reference as LaTeX.
    is_delimited = any(mark in text.replace("\\$", "") for mark in ("$", "\\boxed", "\\(", "\\["))
    answer = parse(text if is_delimited else f"${text}$")
    if not answer:
        raise ValueError(f"math-verify finds no answer in the reference {ground_truth!r:.80}")
    return float(verify(answer, parse(solution_str)))


SCORERS = {"exact": exact, "gsm8k": gsm8k, "math": math}


def _decimal(text: str) -> Decimal | None:
    try:
        return Decimal(text.replace(",", "")) if re.fullmatch(_NUMBER, text) else None
    except InvalidOperation:
        return None
