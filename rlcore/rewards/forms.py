"""Calls a reward function in one of verl's forms or in TRL's, and reads what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rlcore.contracts import Extent
from rlcore.episodes import Episode, Group, Message, Prompt, Score
from rlcore.errors import UsageError, suggest
from rlcore.registry.targets import is_target, load_target
from rlcore.rewards.scorers import SCORERS, check_answer

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
_ANSWERS = ("ground_truth", "ground_truths")
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def load_function(spec: Any) -> Callable[..., Any]:
    if isinstance(spec, str) and spec.endswith(".py"):
        spec += ":compute_score"  # verl's default
    if isinstance(spec, str) and spec not in SCORERS and not is_target(spec):
        raise UsageError(f"reward.function={spec} is neither shipped nor file.py:name. {suggest(spec, SCORERS)}")
    function = (SCORERS.get(spec) or load_target(spec)) if isinstance(spec, str) else spec
    if not callable(function):
        raise UsageError(f"reward.function must be a function, which {spec!r} is not.")
    return function


@dataclass
class RewardFunction:
    """A user's function, which is given only the arguments that it takes."""

    function: Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, inspect.Parameter] = field(init=False)

    def __post_init__(self) -> None:
        self.parameters = dict(inspect.signature(self.function).parameters)

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # of a functools.partial
        return getattr(function, "__name__", type(function).__name__).strip("<>")

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(type(self.function).__call__)

    @property
    def is_trl(self) -> bool:
        return bool({"prompts", "completions", "completion_ids"} & set(self.parameters))

    @property
    def takes_lists(self) -> bool:
        return self.is_trl or "solution_strs" in self.parameters

    @property
    def columns(self) -> set[str]:
        """Those of a row that it names."""
        return set(self.parameters) if self.is_trl else set()

    def check(self, prompts: Sequence[Prompt]) -> None:
        required = [
            name
            for name, parameter in self.parameters.items()
            if parameter.default is parameter.empty and parameter.kind.name not in ("VAR_KEYWORD", "VAR_POSITIONAL")
        ]
        needs_answer = not self.is_trl and any(name in required and name not in self.kwargs for name in _ANSWERS)
        for prompt in prompts:
            given = (*_TRL, *prompt.row) if self.is_trl else _VERL_BATCH if self.takes_lists else _VERL
            given = (*given, "episodes" if self.takes_lists else "episode")
            if missing := [name for name in required if name not in given and name not in self.kwargs]:
                raise UsageError(
                    f"The reward {self.name} requires {missing[0]}, which {prompt.origin} cannot supply. Write it as "
                    f"({', '.join(_VERL)}), or as (prompts, completions, **columns) with the row's columns: "
                    f"{', '.join(prompt.row)}."
                )
            try:
                if self.function in SCORERS.values():
                    check_answer(self.function, prompt.answer)
                elif needs_answer and prompt.answer is None:
                    raise ValueError(f"it has no answer, and the reward {self.name} requires ground_truth")
            except ValueError as error:
                raise UsageError(
                    f"{prompt.origin}: {error}. Correct the row, or set data.answer_key to one of its columns: "
                    f"{', '.join(prompt.row)}."
                ) from None

    def calls(self, groups: Sequence[Group], extent: Extent) -> list[dict[str, Any]]:
        """Arguments for one call on all the episodes, or for a call an episode where it takes no lists."""
        pairs = [(group.prompt, episode) for group in groups for episode in group.episodes]
        episodes = [episode for _, episode in pairs]
        if not self.is_trl:
            values = [(p.data_source, e.response, p.answer, p.row.get("extra_info") or {}) for p, e in pairs]
            if self.takes_lists:
                lists = {name: [each[i] for each in values] for i, name in enumerate(_VERL_BATCH)}
                return [self.taken(lists | self._if_named("episodes", episodes) | self.kwargs)]
            return [
                self.taken(dict(zip(_VERL, each, strict=True)) | self._if_named("episode", episode) | self.kwargs)
                for each, episode in zip(values, episodes, strict=True)
            ]
        done = max(groups[0].step - 1, 0)
        epoch = done * extent.rows_per_step / max(extent.rows, 1)
        columns = dict.fromkeys(name for group in groups for name in group.prompt.row if name != "prompt")
        arguments = self._if_named("episodes", episodes)
        arguments |= {name: [p.row.get(name) for p, _ in pairs] for name in columns}
        arguments |= {
            "prompts": [p.content for p, _ in pairs],
            "completions": [e.response if isinstance(p.content, str) else _turns(e) for p, e in pairs],
            "completion_ids": [[i for t in e.trajectories for i in t.token_ids[t.trained].tolist()] for _, e in pairs],
            "trainer_state": SimpleNamespace(global_step=done, max_steps=extent.steps, epoch=epoch),
        }
        return [self.taken(arguments | self.kwargs)]

    def __call__(self, arguments: dict[str, Any], count: int) -> list[Score]:
        logged = _Logged(count)
        return self._scores(self.function(**arguments, **self._loggers(logged)), logged)

    async def call_async(self, arguments: dict[str, Any], count: int) -> list[Score]:
        logged = _Logged(count)
        return self._scores(await self.function(**arguments, **self._loggers(logged)), logged)

    def taken(self, arguments: dict[str, Any]) -> dict[str, Any]:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in self.parameters}

    def _if_named(self, name: str, value: Any) -> dict[str, Any]:
        """Whole episodes are large, so **kwargs alone does not ask for them."""
        return {name: value} if name in self.parameters else {}

    def _loggers(self, logged: "_Logged") -> dict[str, Any]:
        return self.taken({"log_metric": logged.metric, "log_extra": logged.extra}) if self.is_trl else {}

    def _scores(self, result: Any, logged: "_Logged") -> list[Score]:
        if self.takes_lists and (not hasattr(result, "__len__") or len(result) != len(logged.fields)):
            raise TypeError(f"{self.name} must return a list of {len(logged.fields)} rewards, not {result!r:.80}")
        scores = []
        for value, fields in zip(result if self.takes_lists else [result], logged.fields, strict=True):
            if isinstance(value, Mapping) and "score" in value:
                fields, value = fields | {k: v for k, v in value.items() if k != "score"}, value["score"]
            if value is not None and not _is_number(value):
                raise TypeError(f"{self.name} must give a number, None or a dict with a score, not {value!r:.80}")
            parts = {name: float(item) for name, item in fields.items() if _is_number(item) and math.isfinite(item)}
            reward = None if value is None else float(value)
            scores.append(Score(reward, parts, prediction=str(fields["pred"]) if "pred" in fields else None))
        return scores


class _Logged:
    """What a function reports through TRL's log_metric and log_extra."""

    def __init__(self, count: int) -> None:
        self.fields: list[dict[str, Any]] = [{} for _ in range(count)]

    def metric(self, name: str, value: float) -> None:
        self.extra(name, [value] * len(self.fields))

    def extra(self, column: str, values: Sequence[Any]) -> None:
        for fields, value in zip(self.fields, values, strict=True):
            fields[column] = value


def _turns(episode: Episode) -> list[Message]:
    if episode.completion:
        return episode.completion
    reasoning = {"reasoning_content": episode.reply.reasoning} if episode.reply and episode.reply.reasoning else {}
    return [{"role": "assistant", "content": episode.response, **reasoning}]


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "ndim", 0) == 0
