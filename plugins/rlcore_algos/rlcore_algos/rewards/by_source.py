"""The reward manager for data in verl's form, in which a row's data_source chooses its scorer."""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rlcore import Group, Prompt, UsageError
from rlcore.config import Positive
from rlcore.contracts import Extent
from rlcore.rewards import Answer, answer_of, judges_answer, scorers
from rlcore_algos.rewards.combined import Combined
from rlcore_algos.rewards.programs import passed_tests, require_sandbox, tests_in

_GEOMETRY = "hiyouga/geometry3k"
_REASONED = re.compile(r"<think>.*</think>.*\\boxed\{.*\}.*", re.DOTALL)


@dataclass
class BySource(Combined):
    """Each row is scored as its data set is in verl."""

    function: Any = f"{__name__}:compute_score"
    timeout_s: Positive | None = 300.0  # for each call, in which a program may run many tests

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        used = set()
        for prompt in filter(self._has_function, prompts) if self.function == BySource.function else ():
            try:
                used.add(scorer := _scorer(prompt.data_source))
                read = tests_in if scorer is passed_tests else _targets if scorer is _search else _require_answer
                read(prompt.answer)
            except ValueError as error:
                raise UsageError(f"{prompt.origin}: {error}. Correct the row, or set reward.function.") from None
        if passed_tests in used:
            require_sandbox()
        super().prepare(prompts, extent)

    def _arguments(self, function: Any, groups: Sequence[Group]) -> list[dict[str, Any]]:
        calls = super()._arguments(function, groups)
        if function.function is compute_score:
            episodes = [episode for group in groups for episode in group.episodes]
            for arguments, episode in zip(calls, episodes, strict=True):
                arguments["response"] = episode.response
        return calls


@judges_answer
def compute_score(data_source: str, solution_str: str, ground_truth: Any, response: str = "") -> dict[str, Any]:
    """`response` is the whole reply, where `solution_str` is only its answer."""
    scorer = _scorer(data_source)
    found = scorer(answer_of(solution_str), ground_truth)
    if data_source == _GEOMETRY:  # a tenth of its score is for the form, which includes the reasoning
        return {"score": 0.9 * found + 0.1 * bool(_REASONED.fullmatch(response or solution_str)), "acc": found}
    return found if isinstance(found, dict) else {"score": found, "acc": found}


def _boxed(response: str, answer: Any) -> float:
    _, box, rest = response.rpartition("\\boxed")
    return scorers.math(Answer(box + rest), answer) if box else 0.0


def _stated(response: str, answer: Any) -> dict[str, Any]:
    """On a line that begins with "Answer:", near the end, or else in a box there."""
    stated = re.findall(r"(?i)answer\s*:\s*(.+)", response[-300:])
    right = _boxed(f"\\boxed{{{stated[-1].replace('$', '').strip(' .*')}}}" if stated else response[-300:], answer)
    return {"score": 2 * right - 1, "acc": right, "pred": stated[-1].strip() if stated else ""}


def _search(response: str, answer: Any) -> dict[str, Any]:
    """A response that tries more than ten answers gets a quarter."""
    given = re.findall(r"<answer>(.*?)</answer>", response, re.DOTALL)
    right = float(bool(given) and _words(given[-1]) in map(_words, _targets(answer)))
    tries = max(response.count("<answer>"), response.count("</answer>"))
    return {"score": right / 4 if tries > 10 else right, "acc": right}


def _targets(answer: Any) -> list[str]:
    if not isinstance(answer, dict) or (targets := answer.get("target")) is None:
        raise ValueError('its answer must be {"target": [...]}')
    return [targets] if isinstance(targets, str) else list(map(str, targets))


def _words(text: str) -> list[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _require_answer(answer: Any) -> None:
    scorers.check_answer(scorers.math, answer)


_SCORERS: dict[str, Callable[[str, Any], Any]] = {
    "openai/gsm8k": scorers.gsm8k,
    "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500": _boxed,
    "math math_dapo math_dapo_reasoning aime*": _stated,
    "numina_*": scorers.math,
    "codecontests apps codeforces taco": passed_tests,
    _GEOMETRY: _boxed,
    "searchR1_*": _search,
}


def _scorer(data_source: str) -> Callable[[str, Any], Any]:
    for names, scorer in _SCORERS.items():
        if any(fnmatchcase(data_source, name) for name in names.split()):
            return scorer
    raise ValueError(f"its data_source {data_source} is none of {' '.join(_SCORERS)}")
