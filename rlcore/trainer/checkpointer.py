"""Decides when a run saves, and writes its checkpoints in the background, one at a time."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import Any, Self

from rlcore.checkpoints.inputs import INPUTS
from rlcore.checkpoints.lease import LeaseLost
from rlcore.checkpoints.retention import prune, remove_checkpoints
from rlcore.contracts import Extent, SourceCapability, supports
from rlcore.errors import WorkerDied
from rlcore.session.checkpointing import CheckpointWriter, Progress
from rlcore.session.extra_state import controller_state
from rlcore.session.session import Session
from rlcore.trainer.disk import checkpoint_bytes, free_bytes, model_bytes
from rlcore.trainer.recording.recorder import Recorder
from rlcore.weights import Folder

log = logging.getLogger("rlcore")

_LAST_SAVE_S = 900  # how long to wait for the workers after an error, which may have left them stuck


class Checkpointer:
    """Saves when trainer.save_freq says so, when much time has passed, and when an error ends the run."""

    def __init__(self, session: Session, recorder: Recorder, root: Folder, extent: Extent, done: int) -> None:
        self._session = session
        self._config = session.config
        self._recorder = recorder
        self._root = root
        self._extent = extent
        self._step = done  # the last finished step
        self._updates = self._updates_begun()  # the count at the end of that step
        self._saved = done
        self._saved_at = time.monotonic()
        self._writing: asyncio.Task[None] | None = None
        self._timed: str | None = None  # the name of a checkpoint that was saved by time, which the next one replaces
        self._has_failed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and self._can_save_after(error):
            try:
                async with asyncio.timeout(_LAST_SAVE_S):
                    await self._save()
                await self._wait()
            except Exception as second_error:
                log.warning("Step %d could not be saved after the error below: %r", self._step, second_error)
        if self._writing:
            if not isinstance(error, Exception):
                self._writing.cancel()
            await asyncio.gather(self._writing, return_exceptions=True)  # a run that fails keeps its last save

    def step_ended(self, step: int) -> None:
        """Take the controller's state now, because a request to stop may come when the next batch is half drawn."""
        self._step = step
        self._controller = json.dumps(controller_state(self._session))
        self._updates = self._updates_begun()
        source: Any = self._config.components.source
        self._source_files = source.files() if supports(source, SourceCapability.FILES) else dict

    async def save_if_due(self) -> None:
        """Report a background save that has failed, and start a new one if that is due."""
        trainer = self._config.trainer
        self._root.raise_if_taken()
        if self._writing and self._writing.done():
            await self._wait()
        if self._step == self._extent.steps:  # the final model is written first
            return
        if self._extent.is_due(self._step, trainer.save_freq):
            await self._save()
        elif 0 < 60 * trainer.save_every_minutes <= time.monotonic() - self._saved_at:
            self._saved_at = time.monotonic()
            if self._has_room():
                await self._save(is_timed=self._step != trainer.stop_after_step)

    async def finish(self, save: bool) -> None:
        """Wait for the last save, after making one of the last step if `save` says so."""
        if save and self._step > self._saved:
            await self._save()
        await self._wait()
        if self._step == self._extent.steps and self._saved < self._step:  # the final model replaces a timed checkpoint
            await asyncio.to_thread(self._replace_timed, None)

    def _updates_begun(self) -> int:
        return sum(role.updates_begun for role in self._session.roles.trained)

    def _can_save_after(self, error: Exception) -> bool:
        """Return whether the weights are still those of the last finished step, and all workers can answer."""
        is_hopeless = any(isinstance(each, WorkerDied | LeaseLost) for each in (error, error.__cause__))
        is_stuck = any(role.has_failed for role in self._session.roles.engines.values())
        is_sound = self._updates == self._updates_begun()
        return self._step > self._saved and is_sound and not (is_hopeless or is_stuck or self._has_failed)

    def _has_room(self) -> bool:
        """Return whether an unplanned checkpoint would leave room on the disk for the final model."""
        needed = checkpoint_bytes(self._config, [role.model for role in self._session.roles.trained])
        needed += model_bytes(self._config, self._session.model)
        if self._root.is_local and free_bytes(self._root.path) < needed:
            log.warning("%s has no room for a checkpoint beside the final model, so none is saved now.", self._root)
            return False
        return True

    def _replace_timed(self, name: str | None) -> None:
        earlier = self._timed
        self._timed = name
        if earlier:
            remove_checkpoints(self._root, [earlier])

    async def _wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            await writing

    async def _save(self, is_timed: bool = False) -> None:
        await self._wait()
        step = self._step
        writer = CheckpointWriter(self._session.setup, self._session.roles, self._root, f"step_{step}")
        self._has_failed = True  # this stays set if `begin` raises
        await writer.begin(json.loads(self._controller))
        self._has_failed = False
        self._saved = step
        self._saved_at = time.monotonic()
        self._writing = asyncio.create_task(self._complete(writer, step, self._source_files, is_timed))

    async def _complete(
        self, writer: CheckpointWriter, step: int, source_files: Callable[[], dict[str, bytes]], is_timed: bool
    ) -> None:
        home = self._recorder.folder
        try:
            files = {name: (home / name).read_bytes() for name in ("config.yaml", INPUTS)}
            if "extra" in self._config.checkpoint.save_contents:
                files |= {f"source/{name}": data for name, data in (await asyncio.to_thread(source_files)).items()}
            await writer.write_tensors()
            files["metrics.jsonl"], metrics = await self._recorder.up_to(step)
            await writer.commit(files, Progress(metrics, self._extent.steps, self._extent.data, home))
        except Exception as error:
            self._has_failed = True
            raise writer.failure(error) from error
        log.info("Saved %s", writer.folder)
        self._recorder.registry.hooks.rlcore_checkpoint_saved(step=step, path=str(writer.folder))

        trainer = self._config.trainer
        is_milestone = trainer.keep_every and step % trainer.keep_every == 0
        may_be_best = trainer.keep_best and "time/val" in metrics
        is_temporary = is_timed and not (is_milestone or may_be_best)
        await asyncio.to_thread(self._replace_timed, writer.folder.name if is_temporary else None)
        await asyncio.to_thread(prune, self._root, trainer)
