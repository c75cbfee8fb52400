"""`rlcore check`: all that can fail before the first step, without loading a weight or writing a file."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlcore.builtin.devices import Cpu
from rlcore.checking.data import describe_data, shapes_of
from rlcore.checking.fitting import describe_memory
from rlcore.checking.rewards import try_reward
from rlcore.checkpoints.resuming import Resumption
from rlcore.concurrency import block_on
from rlcore.config.recipe import Overrides
from rlcore.console import show_logs
from rlcore.contracts import EngineSetup, needs, supports
from rlcore.errors import UsageError
from rlcore.preparing import Prepared, prepare
from rlcore.recording.run_folder import checkpoints_of, refuse_finished_run
from rlcore.redaction import without_known


def check(recipe: str | Path, overrides: Overrides, device_gib: float | None = None) -> None:
    """`device_gib` is the memory of the accelerators that the run is meant for, if they are not this machine's."""
    faults: list[str] = []
    with show_logs():
        run = prepare(recipe, overrides, training=True)
        source = run.config.components.source
        rows = {split: source.rows(split) for split in ("train", "val")} if supports(source, "rows") else {}  # type: ignore[attr-defined]
        sections = {
            "Run": _describe_run(run),
            "Model": _try_models(run),
            "Data": describe_data(rows, run),
            "Reward": try_reward(rows.get("train", []), run) if "rollout" in needs(source) else (),
            "Disk": _describe_disk(run),
            "Memory": describe_memory(run, shapes_of(rows.get("train", []), run), device_gib),
        }
        try:
            for title, lines in sections.items():
                try:
                    for number, line in enumerate(lines):
                        print(f"{title}\n" * (not number) + f"  {without_known(line)}", flush=True)
                except UsageError as error:
                    faults.append(str(error))
        finally:
            block_on(source.close())
    if faults:
        raise UsageError("\n".join(dict.fromkeys(faults)))
    print("Nothing stands in the way.")


def _describe_run(run: Prepared) -> Iterator[str]:
    config, (parameters, trained) = run.config, run.model.parameters
    shown = ("source", "engine", *["rollout", "agent", "reward"] * ("rollout" in needs(config.components.source)))
    yield "  ".join(f"{group}={config.names[group]}" for group in (*shown, "advantage", "loss", "launcher"))
    yield f"{run.model.config.model_type}, with {parameters:,} parameters, of which {trained:,} train"
    yield f"{run.extent.steps} steps of {run.extent.rows_per_step} rows"
    for role, (own, _) in run.cast.items():
        folder = Path(own.model.path)
        if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            raise UsageError(
                f"{'model' if role == 'policy' else role}.path: {folder} holds no weights. Save them there."
            )
    home = Path(config.trainer.output_dir or "runs/a new one").expanduser()
    resumption = Resumption.find(config, run.model, home, checkpoints_of(config, home), run.extent)
    if not (resumption and resumption.is_at_home):
        refuse_finished_run(home)
    if resumption:
        yield f"goes on from {resumption.candidates[0]}"


def _try_models(run: Prepared) -> Iterator[str]:
    for role, (own, model) in run.cast.items():
        engine: Any = own.components.engine
        if not supports(engine, "trial") or (role == "reference" and not run.config.reference.path):
            continue
        replays = role == "policy" and bool(own.algorithm.routing_replay)
        setup = EngineSetup(own.model, Cpu(), torch.float32, None, value_head=model.value_head, routing_replay=replays)
        try:
            yield f"{role}: {engine.try_model(setup)}"
        except UsageError as error:
            raise UsageError(
                str(error) if role == "policy" else str(error).replace("model.path", f"{role}.path")
            ) from error


def _describe_disk(run: Prepared) -> Iterator[str]:
    trainer, contents, steps = run.config.trainer, run.config.checkpoint.save_contents, run.extent.steps
    models = [run.cast[role][1] for role in ("policy", "critic") if role in run.cast]
    stored = [each.parameters[1 if each.settings.lora_rank else 0] for each in models]  # a frozen encoder too
    trained, model = sum(each.parameters[1] for each in models), 2 * stored[0]
    sizes = {"model": 4 * sum(stored), "optimizer": 8 * trained, "hf_model": model}
    each = sum(size for name, size in sizes.items() if name in contents)
    saves = sum(run.extent.is_due(step, trainer.save_freq) for step in range(1, steps)) + bool(trainer.save_freq)
    kept = min(saves, (trainer.max_ckpt_to_keep or saves) + 1)  # a new one is complete before an old one goes
    home = trainer.output_dir or "runs"
    needed = {home: model}
    if "://" not in (place := trainer.checkpoint_dir or home):
        needed[place] = needed.get(place, 0) + kept * each
    yield f"{kept} checkpoints of {each / 2**30:,.2f} GiB at a time, and the final model"
    for name, size in needed.items():
        given = Path(name).expanduser().resolve()
        folder = next(path for path in (given, *given.parents) if path.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"{name} cannot be written to. Choose another trainer.output_dir or checkpoint_dir.")
        free = shutil.disk_usage(folder).free
        yield f"{name} needs {size / 2**30:,.2f} GiB, and has {free / 2**30:,.1f} free"
        if size > free:
            raise UsageError(f"{name} would fill up. Make room, or set trainer.max_ckpt_to_keep or checkpoint_dir.")
