"""The one training loop."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import dataclass

from rlcore.checkpoints.saving import Checkpointer
from rlcore.config import Config
from rlcore.contracts import Extent, Metrics, Source, gives_episodes, supports
from rlcore.episodes import Group
from rlcore.learner import Learner
from rlcore.metrics import episode_metrics, speed_metrics, staleness_metrics
from rlcore.recorder import Recorder
from rlcore.signals import StopRequest
from rlcore.timeline import Timeline
from rlcore.validation import metrics_at_k


@dataclass
class Loop:
    config: Config
    source: Source
    learner: Learner
    recorder: Recorder
    timeline: Timeline
    _validating: asyncio.Task[None] | None = None  # the step before, beside this one

    async def train(self, done: int, extent: Extent, checkpoints: Checkpointer, stop: StopRequest) -> int:
        """Goes on after step `done`. Returns the last step that it completed."""
        trainer, phase, policy = self.config.trainer, self.timeline.phase, self.learner.roles["policy"]
        await self.source.publish(version=done)
        if not done and trainer.val_before_train and (metrics := await self.validate(0)):
            self.recorder.record(0, metrics)
        try:
            for step in range(done + 1, extent.steps + 1):
                async with self.timeline.step(step):
                    async with phase("generate"):
                        groups = await stop.unless_requested(self.source.next_batch(step))
                    if groups is None:
                        break
                    async with policy.lock:
                        async with phase("train"):
                            metrics = await self.learner.learn(groups, step, extent.steps)
                        async with phase("sync"):
                            await self.source.publish(version=step)
                    metrics |= self._report("train", step, groups)
                metrics |= self.timeline.metrics
                try:
                    await self._conclude(step, metrics | await speed_metrics(metrics, policy), extent)
                finally:  # the weights have moved on, whatever became of validation
                    checkpoints.step_ended(done := step)
                await checkpoints.tend(save=extent.is_due(step, trainer.save_freq))
                if step == trainer.stop_after_step:
                    break
            if self._validating:  # after a request to stop
                await self._validating
        finally:
            if self._validating:
                self._validating.cancel()
                await asyncio.gather(self._validating, return_exceptions=True)
        return done

    async def validate(self, step: int, is_beside: bool = False) -> Metrics:
        began = time.perf_counter()
        async with nullcontext() if is_beside else self.timeline.phase("val"):
            if not (groups := await self.source.validate(step)):
                return {}
            metrics = self._report("val", step, groups) | {"count": sum(len(group.episodes) for group in groups)}
            if supports(self.source, "demonstrations"):
                metrics["loss"] = await self.learner.cross_entropy(groups)
            elif supports(self.source, "preferences"):
                metrics |= await self.learner.evaluate(groups)
            else:
                metrics |= metrics_at_k(groups)
        named = {f"val/{name}": value for name, value in metrics.items() if not name.startswith("perf/")}
        return named | {"time/val": time.perf_counter() - began}

    async def _conclude(self, step: int, metrics: Metrics, extent: Extent) -> None:
        """Records the step, after its validation. Under staleness, both happen while the next step trains."""
        trainer, earlier = self.config.trainer, self._validating
        is_due = step == extent.steps or extent.is_due(step, trainer.test_freq)
        is_beside = (
            is_due and self.config.algorithm.max_staleness and step not in (extent.steps, trainer.stop_after_step)
        )

        async def conclude() -> None:
            try:
                if earlier:
                    await earlier
                metrics.update(await self.validate(step, bool(is_beside)) if is_due else {})
            finally:
                self.recorder.record(step, metrics)

        if earlier:
            await asyncio.wait([earlier])
        if is_beside and not (earlier and earlier.exception()):
            self._validating = asyncio.create_task(conclude())
            await asyncio.sleep(0)  # a task that is cancelled before its start would record nothing
        else:
            self._validating = None
            await conclude()

    def _report(self, split: str, step: int, groups: list[Group]) -> Metrics:
        if gives_episodes(self.source):
            return {}
        self.recorder.keep(split, step, groups)
        metrics, is_stale = episode_metrics(groups), self.config.algorithm.max_staleness
        if is_stale and split == "train":
            metrics |= staleness_metrics(groups, step - 1)
        if supports(self.source, "metrics") and (
            split == "train" or not is_stale
        ):  # or else the two would share counts
            metrics |= self.source.metrics()  # type: ignore[attr-defined]
        return metrics
