"""Saves checkpoints in the background, one at a time."""

import asyncio
import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

from rlcore.checkpoints import extra
from rlcore.checkpoints.hf_format import write_metadata, write_weights
from rlcore.checkpoints.manifest import Manifest, Role, begin, discard
from rlcore.checkpoints.retention import prune
from rlcore.config.recipe import flat_settings
from rlcore.contracts import CheckpointFormat, Extent, Namespace, supports
from rlcore.errors import RunError
from rlcore.learner import Learner
from rlcore.recording.recorder import Recorder
from rlcore.roles import EngineRole, call_all
from rlcore.storage import Digest, Folder

log = logging.getLogger("rlcore")


class Checkpointer:
    def __init__(self, learner: Learner, recorder: Recorder, root: Folder, extent: Extent, done: int) -> None:
        self._learner, self._recorder, self._root, self._extent = learner, recorder, root, extent
        self._policy, self._config, self._step, self._saved = learner.roles["policy"], learner.config, done, done
        has_weights = "model" in self._config.checkpoint.save_contents
        self._roles = learner.trained if has_weights else [self._policy]
        self._writing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._writing:
            if not isinstance(error, Exception):
                self._writing.cancel()
            await asyncio.gather(self._writing, return_exceptions=True)  # a run that fails keeps its last save

    def step_ended(self, step: int) -> None:
        # Taken at every step, because a request to stop may come when the next batch is half drawn.
        self._step, self._controller = step, json.dumps(extra.controller_state(self._learner))
        source: Any = self._config.components.source
        self._source_files = source.files() if supports(source, "files") else dict

    async def tend(self, save: bool) -> None:
        """Reports a background save that has failed, and starts a new one if asked."""
        if self._writing and self._writing.done():
            await self._wait()
        if save:
            await self._save()

    async def finish(self, save: bool) -> None:
        if save and self._step > self._saved:
            await self._save()
        await self._wait()

    async def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def _save(self) -> None:
        await self._wait()
        step, writer = self._step, self._config.components.checkpoint
        folder, contents = self._root.afresh() / f"step_{step}", self._config.checkpoint.save_contents
        small = {"config.yaml": (self._recorder.folder / "config.yaml").read_bytes()}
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
        self._writing = asyncio.create_task(self._complete(step, folder, small, self._source_files))

    async def _complete(self, step: int, folder: Folder, small: dict[str, bytes], source_files: Any) -> None:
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
        await asyncio.to_thread(prune, self._root, self._config.trainer)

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
