"""Defines the reward manager that adds up Python functions."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rlcore.config import Positive, Whole
from rlcore.contracts import Extent, RewardCapability
from rlcore.episodes import Group, Prompt, Score
from rlcore.errors import UsageError
from rlcore.rewards.failures import failed_scores
from rlcore.rewards.forms import RewardFunction, load_function
from rlcore.rewards.parts import with_part
from rlcore.rewards.scorers import Answer, answer_of
from rlcore.rewards.snapshot import take_snapshot
from rlcore.rewards.workers import WorkerPool
from rlcore.runtime.concurrency import blocking_turn, gather
from rlcore.runtime.time_limits import OutOfTime, keeping_clock, run_with_limit


@dataclass
class FunctionRewards:
    """Scores episodes with Python functions. Those given by name run in worker processes, and the rest in this one."""

    function: Any = None  # Give a shipped name, "file.py:name", a callable, or a list of those.
    weights: list[float] | None = None  # Give one weight for each function. They are all 1 if this is unset.
    timeout_s: Positive | None = 60.0  # A call that takes more seconds than this fails.
    # This many worker processes score. A number also sends callables to them, and 0 keeps every call in this process.
    workers: Whole | Literal["auto"] = "auto"
    # Each function gets those of these keyword arguments that it takes.
    kwargs: dict[str, Any] = field(default_factory=dict, kw_only=True)

    supports = frozenset({RewardCapability.INPUTS})

    def __post_init__(self) -> None:
        self._pool: WorkerPool | None = None
        self._digests: dict[str, str] = {}
        self._functions: list[RewardFunction] = []

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        """Load the functions, unless they are loaded, and check that they can score these prompts."""
        self._extent = extent
        if self._pool is None:
            self._load()
        for function in self._functions:
            function.check(prompts)

    def _load(self) -> None:
        specs = list(self.function) if isinstance(self.function, list | tuple) else [self.function]
        if self.function is None or not specs:
            raise UsageError("reward.function is required: gsm8k, math, exact or file.py:name.")
        self._weights = [1.0] * len(specs) if self.weights is None else self.weights
        if len(self._weights) != len(specs):
            raise UsageError(f"reward.weights needs one weight for each of the {len(specs)} functions.")
        self._functions = [RewardFunction(load_function(spec), self.kwargs) for spec in specs]
        if unused := [name for name in self.kwargs if not any(f.taken({name: None}) for f in self._functions)]:
            raise UsageError(f"reward.kwargs: no reward function takes {unused[0]}. Remove it, or add the parameter.")
        names = [function.name for function in self._functions]
        self._names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names, 1)]
        self._remote = [self._is_remote(*pair) for pair in zip(specs, self._functions, strict=True)]
        size = min(os.cpu_count() or 1, 8) if self.workers == "auto" else self.workers or 1
        snapshots = [take_snapshot(spec, each.function) for spec, each in zip(specs, self._functions, strict=True)]
        self._digests = {name: each.digest for name, each in zip(self._names, snapshots, strict=True) if each}
        sources = {path: source for each in snapshots if each for path, source in each.sources.items()}
        remote_specs = [spec if is_remote else None for spec, is_remote in zip(specs, self._remote, strict=True)]
        self._pool = WorkerPool(remote_specs, sources, size)

    def code_digest(self) -> dict[str, str]:
        """Return a digest of each user function's source as `prepare` found it, by the function's name."""
        return dict(self._digests)

    def columns_read(self) -> set[str]:
        """Return the columns that the functions name as parameters."""
        return {name for function in self._functions for name in function.columns}

    async def score(self, group: Group) -> list[Score]:
        """Return the weighted sum of the functions' rewards for each episode."""
        by_function = await gather(self._scores(index, [group]) for index in range(len(self._functions)))
        return [self._sum(scores) for scores in zip(*by_function, strict=True)]

    async def close(self) -> None:
        """Stop the worker processes."""
        if self._pool:
            self._pool.close()

    def _is_remote(self, spec: Any, function: RewardFunction) -> bool:
        if function.is_async:
            return False
        if threading.current_thread() is not threading.main_thread():
            return True  # neither our time limit nor the function's own signal timers would work here
        return isinstance(spec, str) if self.workers == "auto" else self.workers > 0

    def _arguments(self, function: RewardFunction, groups: Sequence[Group]) -> list[dict[str, Any]]:
        """Return the arguments of each call that scores these groups."""
        calls = function.calls(groups, self._extent)
        if getattr(function.function, "judges_answer", False):
            episodes = [episode for group in groups for episode in group.episodes]
            answers = [Answer(each.answer) if each.reply else answer_of(each.response) for each in episodes]
            for index, arguments in enumerate(calls):
                if "solution_strs" in arguments:
                    arguments["solution_strs"] = answers
                elif "solution_str" in arguments:
                    arguments["solution_str"] = answers[index]
        return calls

    async def _scores(self, index: int, groups: Sequence[Group]) -> list[Score]:
        calls = self._arguments(self._functions[index], groups)
        count = sum(len(group.episodes) for group in groups)
        results = await gather(self._call(index, each, count // len(calls)) for each in calls)
        return [score for scores in results for score in scores]

    async def _call(self, index: int, arguments: dict[str, Any], count: int) -> list[Score]:
        try:
            if self._remote[index]:
                assert self._pool
                return await self._pool.call(index, arguments, count, self.timeout_s)
            function = self._functions[index]
            if function.is_async:
                return await run_with_limit(_call_here(function, arguments, count), self.timeout_s, may_block=True)
            with keeping_clock():
                async with blocking_turn():
                    return await run_with_limit(_call_here(function, arguments, count), self.timeout_s, may_block=True)
        except OutOfTime:
            return [Score(None, error=f"{self._names[index]} ran past reward.timeout_s={self.timeout_s}.")] * count

    def _sum(self, scores: Sequence[Score]) -> Score:
        total = Score(None)
        for name, weight, score in zip(self._names, self._weights, scores, strict=True):
            total = with_part(total, name, weight, score)
        return total


async def _call_here(function: RewardFunction, arguments: dict[str, Any], count: int) -> list[Score]:
    try:
        return await function.call_async(arguments, count) if function.is_async else function(arguments, count)
    except (Exception, SystemExit) as error:  # a function that runs the model's code may be made to exit
        return failed_scores(error, count)
