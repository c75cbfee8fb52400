"""The one training loop."""

from dataclasses import dataclass

from rlcore.config import Config
from rlcore.contracts import Source
from rlcore.learner import Learner
from rlcore.metrics import Stopwatch, episode_metrics
from rlcore.recorder import Recorder


@dataclass
class Loop:
    config: Config
    source: Source
    learner: Learner
    recorder: Recorder

    async def train(self, total_steps: int) -> None:
        trainer = self.config.trainer
        if trainer.val_before_train and (metrics := await validate(self.source, self.recorder, 0)):
            self.recorder.record(0, metrics)
        for step in range(1, total_steps + 1):
            time = Stopwatch()
            with time("step"):
                with time("generate"):
                    groups = await self.source.next_batch(step)
                with time("train"):
                    metrics = await self.learner.learn(groups, self.config.optim.lr_at(step, total_steps))
                with time("sync"):
                    await self.source.publish(version=step)
                self.recorder.keep_samples("train", step, groups)
            metrics |= episode_metrics(groups) | time.metrics
            metrics["memory/peak_gib"] = await self.learner.policy.peak_memory() / 2**30
            if step == total_steps or (trainer.test_freq and step % trainer.test_freq == 0):
                metrics |= await validate(self.source, self.recorder, step)
            self.recorder.record(step, metrics)


async def validate(source: Source, recorder: Recorder, step: int) -> dict[str, float]:
    time = Stopwatch()
    with time("val"):
        groups = await source.validate(step)
    if not groups:
        return {}
    recorder.keep_samples("val", step, groups)
    metrics = episode_metrics(groups) | {"count": sum(len(group.episodes) for group in groups)}
    return {f"val/{name}": value for name, value in metrics.items()} | time.metrics
