"""The one training loop."""

from dataclasses import dataclass

from rlcore.checkpoints.saving import Checkpointer
from rlcore.contracts import Extent, Metrics, Source
from rlcore.learner import Learner
from rlcore.recording.monitor import Monitor
from rlcore.recording.timeline import Timeline
from rlcore.signals import StopRequest


@dataclass
class Loop:
    source: Source
    learner: Learner
    monitor: Monitor
    timeline: Timeline

    async def train(self, done: int, extent: Extent, checkpoints: Checkpointer, stop: StopRequest) -> int:
        """Goes on after step `done`. Returns the last step that it completed."""
        await self.source.publish(version=done)
        async with self.monitor.following(done, stop):
            for step in range(done + 1, extent.steps + 1):
                try:
                    if (metrics := await self._step(step, extent, stop)) is None:
                        break
                    await self.monitor.conclude(step, metrics, extent)
                finally:
                    if self.monitor.last_trained == step:  # the weights have moved on, whatever failed after that
                        checkpoints.step_ended(done := step)
                self.learner.require_progress(step, extent.steps)
                await checkpoints.tend()
                if step == self.learner.config.trainer.stop_after_step:
                    break
        return done

    async def _step(self, step: int, extent: Extent, stop: StopRequest) -> Metrics | None:
        """None if the run is told to stop before it has a batch."""
        phase = self.timeline.phase
        async with self.timeline.step(step):
            async with phase("generate"):
                groups = await stop.unless_requested(self.source.next_batch(step))
            if groups is None:
                return None
            async with self.learner.roles["policy"].lock:
                async with phase("train"):
                    metrics = await self.learner.learn(groups, step, extent.steps)
                with self.monitor.observing(step, groups, metrics):
                    async with phase("sync"):
                        await self.source.publish(version=step)
        return metrics
