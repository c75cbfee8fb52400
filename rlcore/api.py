"""`rlcore.run` and `rlcore.evaluate`: check everything, start the roles, and hand over to the loop."""

import logging
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoints.earlier import unfinished_twin
from rlcore.checkpoints.hf_format import save_model
from rlcore.checkpoints.locating import newest_first
from rlcore.checkpoints.resuming import Resumption
from rlcore.checkpoints.saving import Checkpointer
from rlcore.checkpoints.starting import INITIAL
from rlcore.concurrency import block_on
from rlcore.config import Config
from rlcore.config.recipe import Overrides
from rlcore.console import show_logs
from rlcore.contracts import Extent, Metrics, needs
from rlcore.disk import check_disk
from rlcore.errors import RunError, RunStopped, WorkerDied
from rlcore.evaluating import EvalTarget
from rlcore.launchers import torchrun
from rlcore.learner import Learner
from rlcore.loop import Loop
from rlcore.preparing import prepare
from rlcore.recording.monitor import Monitor
from rlcore.recording.recorder import Recorder
from rlcore.recording.run_folder import RunFolder, checkpoints_of
from rlcore.recording.timeline import Timeline
from rlcore.registry import Registry
from rlcore.roles import EngineRole, start_workers
from rlcore.roles.cast import Cast
from rlcore.signals import StopRequest
from rlcore.sources.failures import AgentFailed
from rlcore.stalls import Watchdog

log = logging.getLogger("rlcore")


@dataclass(frozen=True)
class Result:
    metrics: list[Metrics]  # the lines of metrics.jsonl
    output_dir: Path | None  # None, as all is empty, on torchrun's ranks other than 0
    model_path: Path | None  # None after `evaluate`, and after trainer.stop_after_step


@dataclass
class _Restart:
    """What a run's attempts pass on."""

    count: int = 0
    left: int = 0
    folder: Path | None = None

    def apply(self, config: Config) -> None:
        trainer, self.left = config.trainer, config.trainer.max_restarts - self.count
        if self.folder:
            trainer.output_dir = str(self.folder)
            if newest_first(checkpoints_of(config, self.folder)):
                trainer.resume_mode, config.checkpoint.load_contents = "auto", None


def run(recipe: str | Path, overrides: Overrides = ()) -> Result:
    """Trains. `overrides` is {key: value}, where data and rewards may be objects, or ["key=value"]."""
    restart = _Restart()
    while True:
        try:
            return _execute(recipe, overrides, restart.apply, restart)
        except RunError as error:
            if not (isinstance(error, WorkerDied) or isinstance(error.__cause__, WorkerDied)) or not restart.left:
                raise
            restart.count += 1
            with show_logs():
                log.warning("%s\nRestart %d: going back to the last checkpoint.", error, restart.count)


def evaluate(recipe: str | Path, overrides: Overrides = ()) -> Result:
    """Validates on `data.val_files`: `model.path` with a recipe, or a run's newest weights with its own settings."""
    target = EvalTarget.of(recipe, is_shipped=str(recipe) in Registry().recipes)
    return _execute(target.recipe, overrides, target.apply, None)


def _execute(
    recipe: str | Path, overrides: Overrides, adjust: Callable[[Config], None], restart: _Restart | None
) -> Result:
    """Without `restart`, it only validates."""
    training = restart is not None
    with show_logs(), ExitStack() as stack:
        if torchrun.is_follower():
            block_on(torchrun.follow())
            return Result([], None, None)
        stack.enter_context(torchrun.leading())
        run = prepare(recipe, overrides, training, adjust)
        config, extent = run.config, run.extent
        if training:
            list(check_disk(run))
        folder = stack.enter_context(RunFolder(config, Path(recipe).stem, training))
        resumption = Resumption.find(run, folder.path, folder.checkpoints) if training else None
        if not (resumption and resumption.is_at_home):
            folder.make_room()
        if restart:
            restart.folder = folder.path
        log.info("Writing to %s", folder.path)
        if not training:
            log.info("Scoring %s", run.inputs.models["policy"].source)
            stack.callback(shutil.rmtree, folder.path / INITIAL, ignore_errors=True)
        elif not resumption and (notice := unfinished_twin(config, extent.data)):
            log.warning("%s", notice)
        run.opener.write(folder.path)
        recorder = stack.enter_context(Recorder(config, run.registry, folder.path, run.model, extent.steps, run.inputs))
        started = _started(run.cast, recorder, stack.enter_context(Watchdog(config.trainer.stall_timeout_s)), training)
        try:
            finished = block_on(_train(started, extent, folder, resumption) if training else _evaluate(started))
        except AgentFailed as failure:
            raise (error := failure.__cause__ or failure) from error.__cause__
    return Result(recorder.history, folder.path, folder.model if finished else None)


async def _train(
    started: AbstractAsyncContextManager[Loop], extent: Extent, folder: RunFolder, resumption: Resumption | None
) -> bool:
    """Returns whether the last step is done."""
    async with started as loop:
        config, learner, recorder = loop.learner.config, loop.learner, loop.monitor.recorder
        done = await resumption.load(learner, recorder) if resumption else 0
        if not (resumption and resumption.was_last):
            folder.set_aside(folder.model)
        with StopRequest() as stop:
            async with Checkpointer(learner, recorder, folder.checkpoints, extent, done) as checkpoints:
                done = await loop.train(done, extent, checkpoints, stop)
                writes_model = done == extent.steps and not folder.model.exists()
                if writes_model:  # before the last checkpoint, which is larger and matters less
                    async with learner.roles["policy"].lock:
                        await save_model(learner.roles["policy"], folder.model)
                await checkpoints.finish(save=bool(done < extent.steps or config.trainer.save_freq or resumption))
        if writes_model:
            recorder.registry.hooks.rlcore_checkpoint_saved(step=done, path=str(folder.model))
        if done < extent.steps:
            notice = f"after step {done} of {extent.steps}. To go on, run again with trainer.output_dir={folder.path}"
            if stop.cause:
                raise RunStopped(f"{stop.cause} stopped the run {notice}")
            log.info("Stopped %s", notice)
        return done == extent.steps


async def _evaluate(started: AbstractAsyncContextManager[Loop]) -> bool:
    async with started as loop:
        loop.monitor.recorder.record(0, await loop.monitor.validate(0))
    return False


@asynccontextmanager
async def _started(cast: Cast, recorder: Recorder, watchdog: Watchdog, training: bool) -> AsyncIterator[Loop]:
    config = recorder.config
    source, launcher, reward = config.components.source, config.components.launcher, config.components.reward
    try:
        names = [*reversed(cast), *needs(source) & {"rollout"}]
        workers = await start_workers(config, names, recorder.folder)
        pools = dict({id(pool): (role, pool) for role, pool in reversed(workers.items())}.values())  # each once
        timeline = Timeline(config, pools, recorder.folder)
        roles = {name: EngineRole(name, *cast[name], workers[name]) for name in cast}
        for name, role in roles.items():
            trains = training and name in ("policy", "critic")
            await role.start(role.config.optim if trains else None, workers.get("rollout") is role.workers)
        if "reward_model" in roles:
            await reward.start(roles["reward_model"])  # type: ignore[attr-defined]
        await source.start(roles.get("policy"), workers)
        learner = Learner(config, roles)
        async with watchdog.watching(pools):
            yield Loop(source, learner, Monitor(learner, recorder, timeline), timeline)
    finally:
        try:
            await source.close()
        finally:
            await launcher.close()
