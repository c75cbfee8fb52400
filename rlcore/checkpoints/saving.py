"""Saves checkpoints in the background, one at a time."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

from rlcore.checkpoints import extra
from rlcore.checkpoints.hf_format import write_metadata, write_weights
from rlcore.checkpoints.inputs import INPUTS
from rlcore.checkpoints.lease import LeaseLost
from rlcore.checkpoints.manifest import Manifest, Role, begin, discard
from rlcore.checkpoints.retention import prune, remove_checkpoints
from rlcore.config.recipe import flat_settings
from rlcore.contracts import CheckpointFormat, Extent, Namespace, supports
from rlcore.disk import checkpoint_bytes, free_bytes, model_bytes
from rlcore.errors import RunError, WorkerDied
from rlcore.learner import Learner
from rlcore.recording.recorder import Recorder
from rlcore.roles import EngineRole, call_all
from rlcore.storage import Digest, Folder

log = logging.getLogger("rlcore")

_LAST_SAVE_S = 900  # for the workers to answer after an error, which may have left them stuck


class Checkpointer:
    """Saves when trainer.save_freq says so, when much time has passed, and when an error ends the run."""

    def __init__(self, learner: Learner, recorder: Recorder, root: Folder, extent: Extent, done: int) -> None:
        self._learner, self._recorder, self._root, self._extent = learner, recorder, root, extent
        self._policy, self._config, self._step, self._saved = learner.roles["policy"], learner.config, done, done
        has_weights = "model" in self._config.checkpoint.save_contents
        self._roles = learner.trained if has_weights else [self._policy]
        self._writing: asyncio.Task[None] | None = None
        self._updates = self._updates_begun()  # by the end of the last step
        self._saved_at = time.monotonic()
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
        # Taken at every step, because a request to stop may come when the next batch is half drawn.
        self._step, self._controller = step, json.dumps(extra.controller_state(self._learner))
        self._updates = self._updates_begun()
        source: Any = self._config.components.source
        self._source_files = source.files() if supports(source, "files") else dict

    async def tend(self) -> None:
        """Reports a background save that has failed, and starts a new one if that is due."""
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
        if save and self._step > self._saved:
            await self._save()
        await self._wait()
        if self._step == self._extent.steps and self._saved < self._step:  # the final model takes its place
            await asyncio.to_thread(self._replace_timed, None)

    def _updates_begun(self) -> int:
        return sum(role.updates_begun for role in self._learner.trained)

    def _can_save_after(self, error: Exception) -> bool:
        """Only if the weights are still those of the last finished step, and all workers can answer."""
        is_hopeless = any(isinstance(each, WorkerDied | LeaseLost) for each in (error, error.__cause__))
        is_stuck = any(role.has_failed for role in self._learner.roles.values())
        is_sound = self._updates == self._updates_begun()
        return self._step > self._saved and is_sound and not (is_hopeless or is_stuck or self._has_failed)

    def _has_room(self) -> bool:
        """The check at the start counts only the planned checkpoints, and another must not crowd out the model."""
        needed = checkpoint_bytes(self._config, [role.model for role in self._roles])
        needed += model_bytes(self._config, self._policy.model)
        if self._root.is_local and free_bytes(self._root.path) < needed:
            log.warning("%s has no room for a checkpoint beside the final model, so none is saved now.", self._root)
            return False
        return True

    def _replace_timed(self, name: str | None) -> None:
        earlier, self._timed = self._timed, name
        if earlier:
            remove_checkpoints(self._root, [earlier])

    async def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def _save(self, is_timed: bool = False) -> None:
        await self._wait()
        step, writer = self._step, self._config.components.checkpoint
        folder, contents = self._root.afresh() / f"step_{step}", self._config.checkpoint.save_contents
        small = {name: (self._recorder.folder / name).read_bytes() for name in ("config.yaml", INPUTS)}
        if "extra" in contents:
            workers = await extra.workers_state(self._learner)
            small["extra.json"] = json.dumps({"controller": json.loads(self._controller), "workers": workers}).encode()
        try:
            await asyncio.to_thread(begin, self._root, folder.name)
            async with self._policy.lock:
                for role in self._roles:
                    await call_all(role.workers, _begin, role.name, writer, folder, contents)
        except (OSError, RunError) as error:
            raise self._failure(folder, error) from error
        self._saved = step
        self._saved_at = time.monotonic()
        self._writing = asyncio.create_task(self._complete(step, folder, small, self._source_files, is_timed))

    async def _complete(
        self, step: int, folder: Folder, small: dict[str, bytes], source_files: Any, is_timed: bool
    ) -> None:
        try:
            if "extra.json" in small:
                small |= {f"source/{name}": data for name, data in (await asyncio.to_thread(source_files)).items()}
            for role in self._roles:
                for written in await call_all(role.workers, _finish, role.name):
                    folder.written |= written
            small["metrics.jsonl"], metrics = await self._recorder.up_to(step)
            await asyncio.to_thread(self._commit, folder, small, metrics)
        except Exception as error:
            raise self._failure(folder, error) from error
        log.info("Saved %s", folder)
        self._recorder.registry.hooks.rlcore_checkpoint_saved(step=metrics["step"], path=str(folder))
        trainer = self._config.trainer
        is_milestone = trainer.keep_every and step % trainer.keep_every == 0
        may_be_best = trainer.keep_best and "time/val" in metrics
        await asyncio.to_thread(
            self._replace_timed, folder.name if is_timed and not (is_milestone or may_be_best) else None
        )
        await asyncio.to_thread(prune, self._root, trainer)

    def _commit(self, folder: Folder, small: dict[str, bytes], metrics: dict[str, float]) -> None:
        policy, config, contents = self._policy, self._config, self._config.checkpoint.save_contents
        for path, digest in folder.written.items():
            if folder.size(path.removeprefix(f"{folder.path}/")) != digest.bytes:
                raise RunError(f"{path} was written by a worker, but is not here. Use storage that all machines share.")
        for name, data in small.items():
            folder.write(name, data)
        roles = {role.name: _described(role, write_metadata(role, folder / role.name)) for role in self._roles}
        if "hf_model" in contents:
            write_metadata(policy, folder / "hf_model")
        Manifest(
            step=int(metrics["step"]),
            total_steps=self._extent.steps,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            format=config.names["checkpoint"],
            contents=list(contents),
            roles=roles,
            data=self._extent.data,
            base=policy.model.base_fingerprint,
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
            config=flat_settings(config) | {"trainer.output_dir": str(self._recorder.folder.resolve())},
            versions=self._recorder.versions,
            files={path.removeprefix(f"{folder.path}/"): digest for path, digest in sorted(folder.written.items())},
        ).commit(folder)

    def _failure(self, folder: Folder, error: Exception) -> RunError:
        self._has_failed = True
        if isinstance(error, LeaseLost):
            return LeaseLost(str(error))
        with suppress(Exception):
            discard(self._root, folder.name)
        return RunError(
            f"{folder} could not be saved. Earlier checkpoints are untouched: make room or restore access, "
            f"and run again to go on from the last one.\n{error}"
        )


def _described(role: EngineRole, metadata: list[str]) -> Role:
    return Role(role.workers.size, role.layouts[0].data_parallel_size, str(role.dtype).removeprefix("torch."), metadata)


# What follows runs on the workers.


def _begin(namespace: Namespace, role: str, writer: CheckpointFormat, folder: Folder, contents: Sequence[str]) -> None:
    folder = folder.afresh()
    if "hf_model" in contents and role == "policy":
        write_weights(namespace[role], folder / "hf_model")
    tensors = [content for content in contents if content in ("model", "optimizer")]
    namespace["saving/" + role] = folder, writer.save(namespace[role], folder / role, tensors) if tensors else None


async def _finish(namespace: Namespace, role: str) -> dict[str, Digest]:
    folder, write = namespace.pop("saving/" + role)
    if write:
        await asyncio.to_thread(write)
    return folder.written
