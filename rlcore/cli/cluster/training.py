"""The last check trains a tiny model with the user's engine, rollout and layout."""

import logging
import math
import time
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from rlcore.cli.doctor import Finding
from rlcore.config import Config, Spelled
from rlcore.errors import RunError, UsageError
from rlcore.model.tiny import tiny_model
from rlcore.trainer.run import run

# Only these keys reach the tiny run. The others describe the real model and data, or name places that it must not
# write to, such as trainer.checkpoint_dir and trackers.
_KEPT = (
    *("launcher*", "device*", "engine*", "rollout*", "optim*", "checkpoint", "checkpoint.name"),
    *("model.dtype", "model.lora_rank", "model.quantization", "trainer.deterministic"),
    *("algorithm.kl_coef", "algorithm.max_staleness", "reference.colocate", "reference.workers", "reference.engine*"),
)
# These are for supervised training, and the tiny run is RL.
_SUPERVISED_ONLY = ("engine.moe_aux_loss_coeff", "engine.moe_router_bias_update_rate", "engine.mtp_loss_scaling_factor")


def describe_training(config: Config) -> str:
    """Return the subject of this check's line."""
    return f"{config.names['engine']} with {config.names['rollout']}"


def train(config: Config, overrides: Sequence[str], folder: Path, workers: int) -> Finding:
    """Run two steps of GRPO in `folder`, so that the second samples from synced weights, and save a checkpoint."""
    subject = describe_training(config)
    if getattr(config.components.rollout, "urls", None):
        return "skip", subject, "The servers in rollout.urls hold your model, and a tiny one must not be sent to them."
    started = time.monotonic()
    logging.disable(logging.WARNING)
    try:
        last = run("grpo", _kept(overrides) | _tiny_settings(config, folder, workers)).metrics[-1]
    except Exception as error:
        text = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
        remedy = "`rlcore run` with the same keys shows more, and `rlcore doctor` checks one machine."
        return "FAULT", subject, f"{_without_tracebacks(text)} {remedy}"
    finally:
        logging.disable(logging.NOTSET)
    if not 0 < last["grad_norm"] < math.inf:
        return "FAULT", subject, f"The gradient's norm is {last['grad_norm']}. Check each machine with `rlcore doctor`."
    return "ok", subject, f"a tiny model samples, trains, syncs and saves in {time.monotonic() - started:.0f} s"


def _kept(overrides: Sequence[str]) -> dict[str, Any]:
    pairs = [override.lstrip("+").split("=", 1) for override in overrides]
    kept = {key: Spelled(text) for key, text in pairs if any(fnmatch(key, pattern) for pattern in _KEPT)}
    return {key: value if "." in key else value.parse() for key, value in kept.items() if key not in _SUPERVISED_ONLY}


def _tiny_settings(config: Config, folder: Path, workers: int) -> dict[str, Any]:
    rows = max(workers, 2)
    return {
        "model.path": str(_model(config, folder / "base")),
        "data.train_files": [{"prompt": f"What is {number} + 1?"} for number in range(2 * rows)],
        "data.prompt_format": "chat",
        "data.train_batch_size": rows,
        "reward.function": _odd_tokens,
        "reward.workers": 0,
        "rollout.n": 4,
        "rollout.max_new_tokens": 8,
        "trainer.total_steps": 2,
        "trainer.save_freq": 2,
        "trainer.logger": [],
        "trainer.output_dir": str(folder / "run"),
    }


def _model(config: Config, folder: Path) -> Path:
    """Write a Qwen3 whose heads, layers and experts divide by the chosen parallel sizes."""
    engine = config.components.engine
    rollout = config.components.rollout

    def size(component: object, name: str) -> int:
        return getattr(component, f"{name}_parallel_size", 1)

    of_engine = size(engine, "tensor_model") * size(engine, "ulysses_sequence") * size(engine, "context")
    of_rollout = size(rollout, "tensor") * size(rollout, "data")
    stages = size(engine, "pipeline_model") * size(engine, "virtual_pipeline_model")
    heads = math.lcm(4, of_engine, of_rollout)
    shape: dict[str, Any] = {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": 64,  # Every attention kernel takes this.
        "hidden_size": 64 * heads,
        "intermediate_size": 64 * heads,
        "num_hidden_layers": sum(getattr(engine, "layers_per_stage", ())) or max(2, stages),
        "initializer_range": 0.02,
    }
    transformers_logging.disable_progress_bar()
    if size(engine, "expert_model") == 1 and not getattr(rollout, "expert_parallel", False):
        return tiny_model(folder, "qwen3", **shape)
    experts = math.lcm(4, size(engine, "expert_model"), of_rollout)
    return tiny_model(folder, "qwen3_moe", **shape, num_experts=experts, moe_intermediate_size=64 * heads)


def _odd_tokens(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def _without_tracebacks(text: str) -> str:
    return " ".join(line for line in text.splitlines() if not line.startswith((" ", "Traceback")))
