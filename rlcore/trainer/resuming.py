"""Finds the checkpoint that a run goes on from, checks that it can, and loads it."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from rlcore.checkpoints.inputs import Inputs
from rlcore.checkpoints.locating import checkpoints_at, newest_first
from rlcore.checkpoints.manifest import Damaged, Manifest, steps_in
from rlcore.config import Config
from rlcore.config.recipe import flat_settings
from rlcore.contracts import Extent
from rlcore.errors import UsageError
from rlcore.session import extra_state
from rlcore.session.checkpointing import load_models, verified_manifest
from rlcore.session.session import Session
from rlcore.trainer.preparing import Prepared
from rlcore.trainer.recording.recorder import Recorder
from rlcore.weights.storage import Folder

log = logging.getLogger("rlcore")

_SHAPE_WEIGHTS = ("model.lora_rank", "model.lora_alpha", "model.lora_targets")
_ORDER_ROWS = ("trainer.seed", "source.name", "sampler.name")
_START_OVER = (
    "To start a new run from its weights, set trainer.resume_mode={} and checkpoint.load_contents=[model], "
    "with another trainer.output_dir."
)


@dataclass
class Resumption:
    config: Config
    extent: Extent
    root: Folder  # where this run saves
    candidates: list[Folder]  # newest first
    is_own: bool
    base: str  # the model's fingerprint, under LoRA
    inputs: Inputs
    is_at_home: bool = True  # the run's folder is the one that the checkpoint was saved from
    was_last: bool = False  # the loaded checkpoint ended its run, as it ends this one

    @classmethod
    def find(cls, run: Prepared, home: Path, root: Folder) -> "Resumption | None":
        """Before any model loads."""
        config = run.config
        mode, own = config.trainer.resume_mode, newest_first(root)
        for step in steps_in(root)[1]:
            log.warning("The save of %s/step_%d was interrupted, so it is passed over.", root, step)
        candidates = own if mode == "auto" else [] if mode == "disable" else checkpoints_at(mode)
        if mode not in ("auto", "disable") and not candidates:
            raise UsageError(
                f"trainer.resume_mode: {mode} holds no checkpoint. Give a checkpoint or a run, auto or disable."
            )
        if own and (list(map(str, candidates[:1])) != [str(own[0])] or "extra" not in _contents(config)):
            raise UsageError(
                f"{root} holds checkpoints up to {own[0].name}, which this run would overwrite. To go on from them, "
                "keep trainer.resume_mode=auto, with `extra` saved and loaded. Otherwise choose another folder."
            )
        if not candidates:
            return None
        resumption = cls(
            config, run.extent, root, candidates, bool(own), run.model.base_fingerprint, run.inputs, bool(own)
        )
        for folder in candidates:
            with suppress(Damaged):  # `load` reports it
                resumption._check(folder, manifest := Manifest.read(folder))
                owner, here = manifest.config["trainer.output_dir"], str(home.resolve())
                if own and owner != here and str(root) != f"{here}/checkpoints":
                    resumption.is_at_home = False
                    if mode == "auto" and config.trainer.output_dir:
                        raise UsageError(
                            f"{root} belongs to the run in {owner}. Choose another trainer.checkpoint_dir, or, to "
                            f"go on with that run here, set trainer.resume_mode={folder}."
                        )
                break
        return resumption

    async def load(self, session: Session, recorder: Recorder) -> int:
        """From the newest one that is whole. Returns the step that is done."""
        folder, manifest = await self._first_whole(session)
        contents = _contents(self.config)
        changes = self._check(folder, manifest)
        await load_models(session.setup, session.roles, folder, manifest, contents)
        if "extra" not in contents:
            log.info("Starting at step 0, with the %s of %s", " and ".join(contents), folder)
            return 0
        files = {n.removeprefix("source/"): folder.read(n) for n in manifest.files if n.startswith("source/")}
        await extra_state.restore(session, files, **json.loads(folder.read("extra.json")))
        recorder.rewind(folder.read("metrics.jsonl").decode())
        self.was_last = manifest.step == manifest.total_steps == self.extent.steps
        if self.was_last:
            (recorder.folder / "config.yaml").write_bytes(folder.read("config.yaml"))
            log.warning("The run in %s is complete, so nothing is trained. Raise its steps to go on.", folder)
            return manifest.step
        log.info("Resuming from %s", folder)
        if "optimizer" not in contents:
            log.warning("The optimiser starts afresh, since it is not among the loaded contents.")
        if changes:
            log.warning("Changed since that checkpoint:\n%s", "\n".join(f"  {change}" for change in changes.values()))
        return manifest.step

    async def _first_whole(self, session: Session) -> tuple[Folder, Manifest]:
        found = []
        for index, folder in enumerate(self.candidates):
            try:
                manifest = await verified_manifest(session.roles, folder)
            except Damaged as error:
                found.append(str(error))
                continue
            for damaged, fault in zip(self.candidates[:index], found, strict=True):
                log.warning("%s Going back to %s.", fault, folder.name)
                if self.is_own:  # out of the way of this run's own save of that step
                    self.root.move(damaged.name, f"{damaged.name}.damaged-{datetime.now():%Y%m%d-%H%M%S}")
            return folder, manifest
        raise UsageError(
            "\n".join(["No checkpoint is whole. Restore these files, or start in another folder:", *found])
        )

    def _check(self, folder: Folder, manifest: Manifest) -> dict[str, str]:
        """Returns the changes that can work, by key."""
        contents, old, new = _contents(self.config), manifest.config, json.loads(json.dumps(flat_settings(self.config)))
        if lacking := [content for content in contents if content not in manifest.contents]:
            held = ",".join(manifest.contents)
            raise UsageError(
                f"{folder} has no {' or '.join(lacking)}. To do without, set checkpoint.load_contents=[{held}]."
            )
        changes = {key: f"{key}: {old[key]!r} -> {new[key]!r}" for key in new if key in old and old[key] != new[key]}
        for key in ("trainer.output_dir", "trainer.stop_after_step"):  # which change no result
            changes.pop(key, None)
        if refused := [
            changes[key]
            for key in _SHAPE_WEIGHTS
            if key in changes and (old["model.lora_rank"] or new["model.lora_rank"])
        ]:
            raise UsageError(f"The weights in {folder} do not fit {', '.join(refused)}. Change that back.")
        if manifest.base and self.base and manifest.base != self.base:
            raise UsageError(f"The adapter in {folder} was trained on other weights than model.path has. Give those.")
        if "model.path" in changes and self._is_same_model(folder, old["model.path"]):
            del changes["model.path"]
        if "model.path" in changes and self.config.trainer.resume_mode == "auto":
            raise UsageError(
                f"{folder} is from another model ({changes['model.path']}). Choose another trainer.output_dir, or, "
                f"if the model has only moved, set trainer.resume_mode={folder}."
            )
        if "extra" in contents:
            counts_epochs = () if self.config.trainer.total_steps else ("data.train_batch_size",)
            refused = [changes[key] for key in (*_ORDER_ROWS, *counts_epochs) if key in changes]
            refused += [f"training data: {manifest.data} -> {self.extent.data}"] * (manifest.data != self.extent.data)
            earlier = Inputs.read(folder)
            refused += self._changed_in_place(earlier) if manifest.data == self.extent.data else []
            edited = [name for name, digest in self.inputs.code.items() if earlier.code.get(name, digest) != digest]
            changes |= {f"code of {name}": f"the code of the reward {name}" for name in edited}
            refused += [f"{self.extent.steps} steps in all"] * (self.extent.steps < manifest.step)
            if refused:
                raise UsageError(
                    f"The run in {folder} cannot go on with {'; '.join(refused)}. Change that back. "
                    + _START_OVER.format(folder)
                )
        return changes

    def _is_same_model(self, folder: Folder, old_path: str) -> bool:
        now = self.inputs.models["policy"]
        if before := Inputs.read(folder).models.get("policy"):
            return before.equals(now)
        return Path(old_path).is_dir() and str(Path(old_path).resolve()) == now.source

    def _changed_in_place(self, earlier: Inputs) -> list[str]:
        """What no key shows. A role other than the policy may be given another model on purpose."""
        changed = []
        if earlier.answers and self.inputs.answers and earlier.answers != self.inputs.answers:
            changed.append("other answers in the training rows")
        for role, origin in self.inputs.models.items():
            before = earlier.models.get(role)
            if before and origin.differs_from(before) and (role == "policy" or origin.name == before.name):
                changed.append(f"other weights at {'model' if role == 'policy' else role}.path={origin.name}")
        return changed


def _contents(config: Config) -> list[str]:
    contents = config.checkpoint.load_contents or config.checkpoint.save_contents
    return [content for content in contents if content != "hf_model" or "model" not in contents]
