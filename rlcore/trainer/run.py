"""`rlcore.run` and `rlcore.evaluate` check everything, start the roles, and hand over to the loop."""

import logging
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoints.earlier import unfinished_twin
from rlcore.checkpoints.inputs import INITIAL
from rlcore.checkpoints.locating import newest_first
from rlcore.config import Config
from rlcore.config.recipe import Overrides
from rlcore.contracts import Extent, Metrics
from rlcore.errors import RunError, RunStopped, WorkerDied
from rlcore.launchers import torchrun
from rlcore.registry import Registry
from rlcore.rewards.on_error import AgentFailed
from rlcore.runtime.concurrency import block_on
from rlcore.runtime.console import show_logs
from rlcore.runtime.garbage import frozen
from rlcore.runtime.signals import StopRequest
from rlcore.runtime.watchdog import Watchdog
from rlcore.session.session import Session
from rlcore.trainer.checkpointer import Checkpointer
from rlcore.trainer.disk import check_disk
from rlcore.trainer.evaluating import EvalTarget
from rlcore.trainer.loop import Loop
from rlcore.trainer.preparing import Prepared, prepare
from rlcore.trainer.recording.monitor import Monitor
from rlcore.trainer.recording.recorder import Recorder
from rlcore.trainer.recording.run_folder import RunFolder, checkpoints_of
from rlcore.trainer.recording.timeline import Timeline
from rlcore.trainer.resuming import Resumption

log = logging.getLogger("rlcore")


@dataclass(frozen=True)
class Result:
    """This is what `run` and `evaluate` return: the metrics, and where the outputs are."""

    metrics: list[Metrics]  # the lines of metrics.jsonl
    output_dir: Path | None  # None on torchrun's ranks other than 0, where every field is empty
    model_path: Path | None  # None after `evaluate`, and after trainer.stop_after_step


@dataclass
class _Restart:
    """This carries the count of restarts and the run's folder from one attempt to the next."""

    count: int = 0
    left: int = 0
    folder: Path | None = None

    def apply(self, config: Config) -> None:
        trainer = config.trainer
        self.left = trainer.max_restarts - self.count
        if self.folder:
            trainer.output_dir = str(self.folder)
            if newest_first(checkpoints_of(config, self.folder)):
                trainer.resume_mode = "auto"
                config.checkpoint.load_contents = None


def run(recipe: str | Path, overrides: Overrides = ()) -> Result:
    """Train by a recipe. `overrides` is {key: value}, where data and rewards may be objects, or ["key=value"]."""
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
    """Validate on `data.val_files`: `model.path` with a recipe, or a run's newest weights with its own settings."""
    target = EvalTarget.of(recipe, is_shipped=str(recipe) in Registry().recipes)
    return _execute(target.recipe, overrides, target.apply, None)


def _execute(
    recipe: str | Path, overrides: Overrides, adjust: Callable[[Config], None], restart: _Restart | None
) -> Result:
    """Make one attempt at training, or only validate if `restart` is None."""
    training = restart is not None
    with show_logs(), ExitStack() as stack:
        if torchrun.is_follower():
            block_on(torchrun.follow())
            return Result([], None, None)
        stack.enter_context(torchrun.leading())
        run = prepare(recipe, overrides, training, adjust)
        stack.callback(run.session.close)
        if training:
            list(check_disk(run))
        folder = stack.enter_context(RunFolder(run.config, Path(recipe).stem, training))
        resumption = Resumption.find(run, folder.path, folder.checkpoints) if training else None
        if not (resumption and resumption.is_at_home):
            folder.make_room()
        if restart:
            restart.folder = folder.path
        _announce(run, folder, resumption)
        if not training:
            stack.callback(shutil.rmtree, folder.path / INITIAL, ignore_errors=True)
        run.session.setup.opener.write(folder.path)

        recorder = stack.enter_context(Recorder(run.session.setup, folder.path, run.extent.steps, run.inputs))
        started = _started(run.session, recorder, stack.enter_context(Watchdog(run.config.trainer.stall_timeout_s)))
        try:
            work = _train(started, run.extent, folder, resumption) if training else _evaluate(started)
            is_finished = run.session.run(work)
        except AgentFailed as failure:
            error = failure.__cause__ or failure
            raise error from error.__cause__
    return Result(recorder.history, folder.path, folder.model if is_finished else None)


def _announce(run: Prepared, folder: RunFolder, resumption: Resumption | None) -> None:
    log.info("Writing to %s", folder.path)
    if not run.session.setup.training:
        log.info("Scoring %s", run.inputs.models["policy"].source)
    elif not resumption and (notice := unfinished_twin(run.config, run.extent.data)):
        log.warning("%s", notice)


async def _train(
    started: AbstractAsyncContextManager[Loop], extent: Extent, folder: RunFolder, resumption: Resumption | None
) -> bool:
    """Return whether the last step is done."""
    async with started as loop:
        session = loop.session
        recorder = loop.monitor.recorder
        done = await resumption.load(session, recorder) if resumption else 0
        if not (resumption and resumption.was_last):
            folder.set_aside(folder.model)
        with StopRequest() as stop, frozen():
            async with Checkpointer(session, recorder, folder.checkpoints, extent, done) as checkpoints:
                done = await loop.train(done, extent, checkpoints, stop)
                writes_model = done == extent.steps and not folder.model.exists()
                if writes_model:  # before the last checkpoint, which is larger and matters less
                    await session.write_model(folder.model)
                await checkpoints.finish(
                    save=bool(done < extent.steps or session.config.trainer.save_freq or resumption)
                )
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
async def _started(session: Session, recorder: Recorder, watchdog: Watchdog) -> AsyncIterator[Loop]:
    source = session.config.components.source
    try:
        await session.start_for_run(recorder.folder)
        roles = session.roles
        timeline = Timeline(session.config, roles.pools, recorder.folder)
        await source.start(roles.engines.get("policy"), roles.workers)
        async with watchdog.watching(roles.pools):
            yield Loop(session, source, Monitor(session, recorder, timeline), timeline)
    finally:
        try:
            await source.close()
        finally:
            await session.close_roles()
