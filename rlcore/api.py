"""`rlcore.run` and `rlcore.evaluate`: check everything, start the roles, and hand over to the loop."""

import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from rlcore.compatibility import check_combination
from rlcore.concurrency import block_on
from rlcore.config import Config, compose
from rlcore.config.recipe import Overrides
from rlcore.console import show_logs
from rlcore.contracts import Metrics, needs
from rlcore.learner import Learner
from rlcore.loop import Loop, validate
from rlcore.model import Model
from rlcore.objective import Objective
from rlcore.recorder import Recorder, claim_folder
from rlcore.registry import Registry
from rlcore.roles import EngineRole

log = logging.getLogger("rlcore")


@dataclass(frozen=True)
class Result:
    metrics: list[Metrics]  # the lines of metrics.jsonl
    output_dir: Path
    model_path: Path | None  # None after `evaluate`


def run(recipe: str | Path, overrides: Overrides = ()) -> Result:
    """Trains. `overrides` is {key: value}, where data and rewards may be objects, or ["key=value"]."""
    return _execute(recipe, overrides, training=True)


def evaluate(recipe: str | Path, overrides: Overrides = ()) -> Result:
    """Validates `model.path` on `data.val_files`."""
    return _execute(recipe, overrides, training=False)


def _execute(recipe: str | Path, overrides: Overrides, training: bool) -> Result:
    with show_logs():
        registry = Registry()
        config = compose(recipe, overrides, registry)
        check_combination(config, training)
        model = Model.open(config.model)
        total_steps = config.components.source.prepare(config, model, training)
        folder = claim_folder(config.trainer.output_dir, Path(recipe).stem, training)
        log.info("Writing to %s", folder)
        recorder, failure = Recorder(config, registry, folder, model.tokenizer), None
        try:
            recorder.start(total_steps)
            block_on(_train(config, model, recorder, total_steps) if training else _evaluate(config, recorder))
        except BaseException as error:
            failure = error
            raise
        finally:
            recorder.close(failure)
    return Result(recorder.history, folder, folder / "model" if training else None)


async def _train(config: Config, model: Model, recorder: Recorder, total_steps: int) -> None:
    parts, registry = config.components, recorder.registry
    objective = Objective(parts.loss, config.algorithm.kl_coef)
    policy = EngineRole("policy", config, config.optim)
    needs_reference = "ref_logprobs" in objective.needs | needs(parts.advantage)
    reference = EngineRole("reference", config, None) if needs_reference else None
    writer = registry.load("checkpoint", "hf")()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(parts.launcher.close)
        for role in filter(None, (reference, policy)):
            stack.push_async_callback(role.close)
            await role.start()
        stack.push_async_callback(parts.source.close)
        await parts.source.start(policy)
        await Loop(config, parts.source, Learner(config, objective, policy, reference), recorder).train(total_steps)
        await writer.save(policy, model, recorder.folder / "model")
        registry.hooks.rlcore_checkpoint_saved(step=total_steps, path=recorder.folder / "model")


async def _evaluate(config: Config, recorder: Recorder) -> None:
    parts = config.components
    async with AsyncExitStack() as stack:
        stack.push_async_callback(parts.launcher.close)
        stack.push_async_callback(parts.source.close)
        await parts.source.start(None)
        recorder.record(0, await validate(parts.source, recorder, 0))
