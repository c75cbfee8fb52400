"""The reward manager that sums functions."""

import asyncio
import os
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from rlcore.concurrency import gather
from rlcore.config import Positive, Whole
from rlcore.contracts import Extent
from rlcore.episodes import Group, Prompt, Score
from rlcore.errors import UsageError
from rlcore.rewards.forms import RewardFunction, load_function
from rlcore.rewards.parts import with_part
from rlcore.rewards.workers import WorkerPool


@dataclass
class FunctionRewards:
    """Functions given by name run in worker processes. Objects and async functions run in this one."""

    function: Any = None  # a shipped name, "file.py:name" or a callable, or a list of those
    weights: list[float] | None = None  # one for each part; all 1 if unset
    timeout_s: Positive | None = 60.0  # for each call
    workers: Whole | Literal["auto"] = "auto"  # a number applies to objects too, and 0 uses no process
    kwargs: dict[str, Any] = field(default_factory=dict, kw_only=True)  # for each function that takes them

    def __post_init__(self) -> None:
        self._pool: WorkerPool | None = None

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        specs = list(self.function) if isinstance(self.function, list | tuple) else [self.function]
        if self.function is None or not specs:
            raise UsageError("reward.function is required: gsm8k, math, exact or file.py:name.")
        self._weights = [1.0] * len(specs) if self.weights is None else self.weights
        if len(self._weights) != len(specs):
            raise UsageError(f"reward.weights needs one weight for each of the {len(specs)} functions.")
        self._functions = [RewardFunction(load_function(spec), self.kwargs) for spec in specs]
        for unused in (name for name in self.kwargs if not any(f.taken({name: None}) for f in self._functions)):
            raise UsageError(f"reward.kwargs: no reward function takes {unused}. Remove it, or add the parameter.")
        names = [function.name for function in self._functions]
        self._names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names, 1)]
        for function in self._functions:
            function.check(prompts)
        self._extent = extent
        self._remote = [self._is_remote(*pair) for pair in zip(specs, self._functions, strict=True)]
        size = min(os.cpu_count() or 1, 8) if self.workers == "auto" else self.workers or 1
        self._pool = WorkerPool([spec if far else None for spec, far in zip(specs, self._remote, strict=True)], size)

    async def score(self, group: Group) -> list[Score]:
        by_function = await gather(self._scores(index, [group]) for index in range(len(self._functions)))
        return [self._sum(scores) for scores in zip(*by_function, strict=True)]

    async def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _is_remote(self, spec: Any, function: RewardFunction) -> bool:
        if function.is_async:
            return False
        if threading.current_thread() is not threading.main_thread():
            return True  # neither our time limit nor the function's own signal timers would work here
        return isinstance(spec, str) if self.workers == "auto" else self.workers > 0

    async def _scores(self, index: int, groups: Sequence[Group]) -> list[Score]:
        calls, count = self._functions[index].calls(groups, self._extent), sum(len(g.episodes) for g in groups)
        results = await gather(self._call(index, each, count // len(calls)) for each in calls)
        return [score for scores in results for score in scores]

    async def _call(self, index: int, arguments: dict[str, Any], count: int) -> list[Score]:
        function = self._functions[index]
        if self._remote[index]:
            assert self._pool
            try:
                return await self._pool.call(index, arguments, count, self.timeout_s)
            except TimeoutError:
                return self._late(index, count)
        limit = asyncio.timeout(self.timeout_s)
        try:
            if function.is_async:
                async with limit:
                    return await function.call_async(arguments, count)
            with _interrupt_after(self.timeout_s):
                return function(arguments, count)
        except _Interrupted:
            return self._late(index, count)
        except Exception:
            return self._late(index, count) if limit.expired() else [Score(None, error=traceback.format_exc())] * count

    def _late(self, index: int, count: int) -> list[Score]:
        return [Score(None, error=f"{self._names[index]} ran past reward.timeout_s={self.timeout_s}.")] * count

    def _sum(self, scores: Sequence[Score]) -> Score:
        total = Score(None)
        for name, weight, score in zip(self._names, self._weights, scores, strict=True):
            total = with_part(total, name, weight, score)
        return total


class _Interrupted(BaseException):
    """No Exception, so that a function's own `except Exception` does not turn it into a score."""


@contextmanager
def _interrupt_after(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Interrupted

    # SIGURG, because the function may want SIGALRM for itself, and because one that comes late is ignored.
    previous = signal.signal(signal.SIGURG, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGURG))
    try:
        timer.start()
        yield
    finally:
        signal.signal(signal.SIGURG, previous)
        timer.cancel()
