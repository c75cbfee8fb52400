"""Scores data in verl's format, where a row's data_source chooses its scorer."""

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
    """Scores each row by the rule that verl has for its data_source."""

    function: Any = f"{__name__}:compute_score"  # The default chooses a scorer by the row's data_source.
    timeout_s: Positive | None = 300.0  # A call may take this many seconds, for all of a program's tests.

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        """Check that each row has a known data source and a usable answer, and that code can be sandboxed."""
        if self.function == BySource.function:
            used = {_checked_scorer(prompt) for prompt in prompts if self._has_function(prompt)}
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
    """Score an answer by its data source. `solution_str` is only the answer, and `response` is the whole reply."""
    scorer = _scorer(data_source)
    found = scorer(answer_of(solution_str), ground_truth)
    if data_source == _GEOMETRY:  # A tenth of its score is for the format, which includes the reasoning.
        return {"score": 0.9 * found + 0.1 * bool(_REASONED.fullmatch(response or solution_str)), "acc": found}
    return found if isinstance(found, dict) else {"score": found, "acc": found}


def _boxed(response: str, answer: Any) -> float:
    _, box, rest = response.rpartition("\\boxed")
    return scorers.math(Answer(box + rest), answer) if box else 0.0


def _stated(response: str, answer: Any) -> dict[str, Any]:
    """Give 1 or -1 for the answer after "Answer:" near the end, or else for a box there."""
    stated = re.findall(r"(?i)answer\s*:\s*(.+)", response[-300:])
    right = _boxed(f"\\boxed{{{stated[-1].replace('$', '').strip(' .*')}}}" if stated else response[-300:], answer)
    return {"score": 2 * right - 1, "acc": right, "pred": stated[-1].strip() if stated else ""}


def _search(response: str, answer: Any) -> dict[str, Any]:
    """Compare the last <answer> with the targets. A response that tries more than ten answers gets a quarter."""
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


def _checked_scorer(prompt: Prompt) -> Callable[[str, Any], Any]:
    """Return the row's scorer, once it is clear that the scorer can use the row's answer."""
    try:
        scorer = _scorer(prompt.data_source)
        if scorer is passed_tests:
            tests_in(prompt.answer)
        elif scorer is _search:
            _targets(prompt.answer)
        else:
            scorers.check_answer(scorers.math, prompt.answer)
    except ValueError as error:
        raise UsageError(f"{prompt.origin}: {error}. Correct the row, or set reward.function.") from None
    return scorer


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
