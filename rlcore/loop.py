"""The one training loop."""

from dataclasses import dataclass

from rlcore.checkpoints.saving import Checkpointer
from rlcore.contracts import Extent, Source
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
        trainer, phase = self.learner.config.trainer, self.timeline.phase
        await self.source.publish(version=done)
        async with self.monitor.following(done):
            for step in range(done + 1, extent.steps + 1):
                async with self.timeline.step(step):
                    async with phase("generate"):
                        groups = await stop.unless_requested(self.source.next_batch(step))
                    if groups is None:
                        break
                    async with self.learner.roles["policy"].lock:
                        async with phase("train"):
                            metrics = await self.learner.learn(groups, step, extent.steps)
                        async with phase("sync"):
                            await self.source.publish(version=step)
                    metrics |= self.monitor.observe("train", step, groups)
                try:
                    await self.monitor.conclude(step, metrics, extent)
                finally:  # the weights have moved on, whatever became of validation
                    checkpoints.step_ended(done := step)
                await checkpoints.tend(save=extent.is_due(step, trainer.save_freq))
                if step == trainer.stop_after_step:
                    break
        return done
