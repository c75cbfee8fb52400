"""The quickstart's data: three counts are stated, and a question asks for one of them."""

import random
from typing import Any

_NAMES = ("Ann", "Ben", "Eva", "Joe", "Kim", "Leo", "Mia", "Sam", "Tom", "Zoe")
_THINGS = ("apples", "books", "cards", "coins", "cups", "eggs", "hats", "keys", "pens", "shells", "stamps")
_EXAMPLE = [
    {"role": "system", "content": "Answer with a number only."},
    {"role": "user", "content": "Max has 4 cats, 7 dogs and 2 fish. How many dogs does Max have?"},
    {"role": "assistant", "content": "7"},
]
_VALIDATION = 100
_TRAIN = 2000


def train() -> list[dict[str, Any]]:
    """Return 2,000 problems."""
    return _problems()[_VALIDATION:]


def validation() -> list[dict[str, Any]]:
    """Return 100 problems that are not among the training ones."""
    return _problems()[:_VALIDATION]


def _problems() -> list[dict[str, Any]]:
    draw = random.Random(0)
    answers: dict[str, int] = {}
    while len(answers) < _VALIDATION + _TRAIN:  # keyed by question, so that none is in both sets
        name = draw.choice(_NAMES)
        things = draw.sample(_THINGS, 3)
        counts = draw.sample(range(2, 10), 3)
        first, second, third = (f"{count} {thing}" for count, thing in zip(counts, things, strict=True))
        asked = draw.randrange(3)
        question = f"{name} has {first}, {second} and {third}. How many {things[asked]} does {name} have?"
        answers[question] = counts[asked]
    return [
        {"prompt": [*_EXAMPLE, {"role": "user", "content": question}], "answer": str(answer)}
        for question, answer in answers.items()
    ]
