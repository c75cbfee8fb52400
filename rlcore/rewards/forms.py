"""Calls a reward function with one of verl's signatures or with TRL's, and reads what it returns."""

import copy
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
from rlcore.runtime.copying import copy_containers

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
_ANSWERS = ("ground_truth", "ground_truths")
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def load_function(spec: Any) -> Callable[..., Any]:
    """Return the function that an entry of reward.function names, or the entry itself if it is callable."""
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
    """Wraps a user's function, and gives it only the arguments that it takes."""

    function: Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, inspect.Parameter] = field(init=False)

    def __post_init__(self) -> None:
        self.parameters = dict(inspect.signature(self.function).parameters)

    @property
    def name(self) -> str:
        """The function is logged under this name. A callable object goes by its class."""
        function = getattr(self.function, "func", self.function)  # of a functools.partial
        return getattr(function, "__name__", type(function).__name__).strip("<>")

    @property
    def is_async(self) -> bool:
        """This is true for a coroutine function, and for an object whose `__call__` is one."""
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(type(self.function).__call__)

    @property
    def is_trl(self) -> bool:
        """This is true if the function names one of TRL's arguments, such as `completions`."""
        return bool({"prompts", "completions", "completion_ids"} & set(self.parameters))

    @property
    def takes_lists(self) -> bool:
        """This is true if one call scores several episodes."""
        return self.is_trl or "solution_strs" in self.parameters

    @property
    def columns(self) -> set[str]:
        """The columns of a row that the function may read by name."""
        return set(self.parameters) if self.is_trl else set()

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise UsageError if a prompt cannot supply a required argument, or lacks a usable answer."""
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
        """Return the arguments of each call: one call if the function takes lists, and otherwise one per episode.

        The values are copies, so the function cannot change what later steps and other rewards read.
        Only reward.kwargs are passed as they are, since they may hold the function's state.
        """
        pairs = [(group.prompt, episode) for group in groups for episode in group.episodes]
        own = self.taken(self.kwargs)
        if not self.is_trl:
            return [copy_containers(self.taken(arguments)) | own for arguments in self._verl_arguments(pairs)]
        arguments = copy_containers(self.taken(self._trl_arguments(pairs, groups[0].step, extent)))
        # These lists are new, and so long that a copy would be slow.
        return [arguments | self.taken({"completion_ids": [_sampled_ids(episode) for _, episode in pairs]}) | own]

    def __call__(self, arguments: dict[str, Any], count: int) -> list[Score]:
        """Make one call that scores `count` episodes."""
        logged = _Logged(count)
        return self._scores(self.function(**arguments, **self._loggers(logged)), logged)

    async def call_async(self, arguments: dict[str, Any], count: int) -> list[Score]:
        """Await one call that scores `count` episodes."""
        logged = _Logged(count)
        return self._scores(await self.function(**arguments, **self._loggers(logged)), logged)

    def taken(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return those of the arguments that the function accepts."""
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in self.parameters}

    def _verl_arguments(self, pairs: list[tuple[Prompt, Episode]]) -> list[dict[str, Any]]:
        episodes = [episode for _, episode in pairs]
        values = [(p.data_source, e.response, p.answer, p.row.get("extra_info") or {}) for p, e in pairs]
        if self.takes_lists:
            lists = {name: [each[i] for each in values] for i, name in enumerate(_VERL_BATCH)}
            return [lists | self._if_named("episodes", episodes)]
        return [
            dict(zip(_VERL, each, strict=True)) | self._if_named("episode", episode)
            for each, episode in zip(values, episodes, strict=True)
        ]

    def _trl_arguments(self, pairs: list[tuple[Prompt, Episode]], step: int, extent: Extent) -> dict[str, Any]:
        done = max(step - 1, 0)
        epoch = done * extent.rows_per_step / max(extent.rows, 1)
        columns = dict.fromkeys(name for prompt, _ in pairs for name in prompt.row if name != "prompt")
        arguments = self._if_named("episodes", [episode for _, episode in pairs])
        arguments |= {name: [p.row.get(name) for p, _ in pairs] for name in columns}
        return arguments | {
            "prompts": [p.content for p, _ in pairs],
            "completions": [e.response if isinstance(p.content, str) else _turns(e) for p, e in pairs],
            "trainer_state": SimpleNamespace(global_step=done, max_steps=extent.steps, epoch=epoch),
        }

    def _if_named(self, name: str, value: Any) -> dict[str, Any]:
        """Copy episodes only for a function that names the argument. They are large, so **kwargs does not get them."""
        return {name: copy.deepcopy(value)} if name in self.parameters else {}

    def _loggers(self, logged: "_Logged") -> dict[str, Any]:
        return self.taken({"log_metric": logged.metric, "log_extra": logged.extra}) if self.is_trl else {}

    def _scores(self, result: Any, logged: "_Logged") -> list[Score]:
        if self.takes_lists and (not hasattr(result, "__len__") or len(result) != len(logged.fields)):
            raise TypeError(f"{self.name} must return a list of {len(logged.fields)} rewards, not {result!r:.80}")
        scores = []
        for value, fields in zip(result if self.takes_lists else [result], logged.fields, strict=True):
            if isinstance(value, Mapping) and "score" in value:
                fields = fields | {key: item for key, item in value.items() if key != "score"}
                value = value["score"]
            if value is not None and not _is_number(value):
                raise TypeError(f"{self.name} must give a number, None or a dict with a score, not {value!r:.80}")
            parts = {name: float(item) for name, item in fields.items() if _is_number(item) and math.isfinite(item)}
            reward = None if value is None else float(value)
            scores.append(Score(reward, parts, prediction=str(fields["pred"]) if "pred" in fields else None))
        return scores


class _Logged:
    """Collects what a function reports through TRL's `log_metric` and `log_extra`."""

    def __init__(self, count: int) -> None:
        self.fields: list[dict[str, Any]] = [{} for _ in range(count)]

    def metric(self, name: str, value: float) -> None:
        self.extra(name, [value] * len(self.fields))

    def extra(self, column: str, values: Sequence[Any]) -> None:
        for fields, value in zip(self.fields, values, strict=True):
            fields[column] = value


def _sampled_ids(episode: Episode) -> list[int]:
    ids: list[int] = []
    for trajectory in episode.trajectories:
        ids += trajectory.token_ids[trajectory.trained].tolist()
    return ids


def _turns(episode: Episode) -> list[Message]:
    if episode.completion:
        return episode.completion
    reasoning = {"reasoning_content": episode.reply.reasoning} if episode.reply and episode.reply.reasoning else {}
    return [{"role": "assistant", "content": episode.response, **reasoning}]


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "ndim", 0) == 0
