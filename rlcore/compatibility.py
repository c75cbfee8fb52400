"""Refuses combinations of components that cannot work, before any model loads."""

import logging
import math
from typing import Any, get_args

from rlcore import contracts
from rlcore.config import Config
from rlcore.config.schema import Aggregation
from rlcore.contracts import gives_episodes, needs, supports
from rlcore.errors import UsageError, suggest
from rlcore.model import Model
from rlcore.roles.cast import Cast, engine_roles
from rlcore.vision import takes_media

log = logging.getLogger("rlcore")

_COLUMNS = {"old_logprobs", "ref_logprobs", "sampler_logprobs", "teacher_logprobs", "values"}
_AGGREGATIONS = set(get_args(Aggregation))
_MEETABLE = {
    "loss": {"entropy", "groups", "rewards", "fresh_samples", *_COLUMNS, *_AGGREGATIONS},
    "advantage": {"groups", "greedy", *_COLUMNS},
}
_CONTRACTS = {
    "device": contracts.Device,
    "launcher": contracts.Launcher,
    "source": contracts.Source,
    "sampler": contracts.Sampler,
    "engine": contracts.Engine,
    "rollout": contracts.Rollout,
    "agent": contracts.Agent,
    "reward": contracts.RewardManager,
    "advantage": contracts.Advantage,
    "loss": contracts.Loss,
    "checkpoint": contracts.CheckpointFormat,
}


def check_combination(config: Config, training: bool) -> None:
    parts = config.components
    chosen = {group: f"{group}={name}" for group, name in config.names.items()}
    for group, contract in _CONTRACTS.items():
        members = [name for name in vars(contract) if name == "__call__" or not name.startswith("_")]
        # Not hasattr, which would run a property, and ask for a GPU that only the workers have.
        if missing := [name for name in members if name not in dir(getattr(parts, group))]:
            raise UsageError(f"{chosen[group]} lacks {', '.join(missing)}. See rlcore.contracts.{contract.__name__}.")
    for role in {"critic", "reward_model"} & set(engine_roles(config, training)):
        if not supports(parts.engine, "values"):
            raise UsageError(f"The {role} needs a value head, which {chosen['engine']} lacks. Choose another engine.")
    if "://" in (config.trainer.output_dir or ""):
        raise UsageError("trainer.output_dir must be a local or mounted folder. trainer.checkpoint_dir takes a URL.")
    if not training:
        return
    if config.trainer.max_restarts and "extra" not in config.checkpoint.save_contents:
        raise UsageError("trainer.max_restarts goes on from checkpoints. Add extra to checkpoint.save_contents.")
    _check_algorithm(config, chosen)
    for group, meetable in _MEETABLE.items():
        for need in sorted(needs(getattr(parts, group)) - meetable):
            raise UsageError(f"{chosen[group]} needs {need!r}, which nothing provides. {suggest(need, meetable)}")
    if ("entropy" in needs(parts.loss) or config.algorithm.entropy_coef) and not supports(parts.engine, "entropy"):
        asker = "algorithm.entropy_coef" if config.algorithm.entropy_coef else chosen["loss"]
        raise UsageError(f"{asker} needs the entropy's gradient, which {chosen['engine']} lacks. Change one.")
    samples, demonstrations = "rollout" in needs(parts.source), supports(parts.source, "demonstrations")
    if demonstrations and {"groups", "sampler_logprobs"} & (needs(parts.advantage) | needs(parts.loss)):
        raise UsageError(f"{chosen['source']} has no sampled episodes to compare. Start from the sft recipe.")
    if gives_episodes(parts.source) and config.trainer.save_episodes:
        raise UsageError(f"trainer.save_episodes stores sampled episodes, and {chosen['source']} has none. Unset it.")
    for group in ("engine", "rollout") if samples else ("engine",):
        if config.model.lora_rank and not supports(getattr(parts, group), "lora"):
            raise UsageError(f"{chosen[group]} does not support LoRA. Choose another, or set model.lora_rank=0.")
    if config.names["checkpoint"] not in (formats := getattr(parts.engine, "checkpoint_formats", ())) and formats:
        raise UsageError(f"{chosen['checkpoint']} cannot hold {chosen['engine']}. Set checkpoint={formats[0]}.")
    if "optimizer" in config.checkpoint.save_contents and not supports(parts.checkpoint, "optimizer"):
        raise UsageError(f"{chosen['checkpoint']} holds no optimiser. Set checkpoint.save_contents=[model,extra].")
    if samples and not gives_episodes(parts.source) and "groups" in needs(parts.advantage) and config.rollout.n < 2:
        raise UsageError(f"{chosen['advantage']} compares a prompt's episodes. Set rollout.n to 2 or more.")
    if config.rollout.truncates:
        for group in ("rollout", "engine"):
            if not supports(getattr(parts, group), "kept_ids"):
                raise UsageError(
                    f"With top-k or top-p, training must renormalise over the ids that the sampler kept, and "
                    f"{chosen[group]} does not support that. Set rollout.top_k=0 and rollout.top_p=1."
                )
    if (config.algorithm.mini_batch_size or 0) > config.data.train_batch_size:
        raise UsageError("algorithm.mini_batch_size exceeds data.train_batch_size. Both count prompts: lower it.")


def check_media(config: Config, cast: Cast, model: Model) -> None:
    """A component that knows nothing of images would take their tokens for text, so the run then takes none."""
    if not takes_media(model.config):
        if config.model.freeze_vision or config.model.processor_kwargs:
            raise UsageError("model.path takes only text. Unset model.freeze_vision and model.processor_kwargs.")
        return
    kind = model.config.model_type
    for group in ["engine"] * bool(cast) + ["rollout"] * ("rollout" in needs(config.components.source)):
        component = getattr(config.components, group)
        if not (supports(component, "media") and kind in getattr(component, "image_types", [kind])):
            model.vision.refusal = f"{group}={config.names[group]} takes no images for a {kind} model. Choose another"
    for role in ("reference", "teacher", "critic"):
        if role in cast and not takes_media(cast[role][1].config):
            model.vision.refusal = f"model.path takes images, and {role}.path does not. Choose one of the same family"


def check_predicts_tokens(model: Model) -> None:
    if model.config.is_encoder_decoder:
        raise UsageError("model.path is an encoder-decoder. Choose a causal language model.")
    classes = model.config.architectures or []
    if classifier := next((name for name in classes if name.endswith("Classification")), None):
        raise UsageError(
            f"model.path is a {classifier}, which predicts no tokens. Give the language model that it was made from."
        )


def check_adapters_can_stop(config: Config, model: Model) -> None:
    """Adapters leave the output layer as it is, so they cannot teach a token that it does not tell from others."""
    source: Any = config.components.source
    if not (config.model.lora_rank and supports(source, "rows")):
        return
    ends = model.end_token_ids
    if gives_episodes(source):
        trajectories = (t for group in source.rows("train") for each in group.episodes for t in each.trajectories)
        ends &= {int(token) for t in trajectories for token in t.token_ids[t.trained][-1:]}
    twins = model.twins_of(ends)
    untrained = [token for token, count in twins.items() if count]
    # Demonstrations teach each of their end tokens, while a sample may stop on any.
    if untrained and (gives_episodes(source) or len(untrained) == len(twins)):
        end = untrained[0]
        raise UsageError(
            "With LoRA, the model could never learn to stop: its end token "
            f"{model.tokenizer.convert_ids_to_tokens(end)} has the same output row as {twins[end]} other "
            "tokens, as in a base model that never saw them. Train all weights with model.lora_rank=0, start from the "
            "instruction-tuned model, or set data.chat_template to one that ends a turn with the base's own end token."
        )


def _check_algorithm(config: Config, chosen: dict[str, str]) -> None:
    algorithm, parts, source = config.algorithm, config.components, config.components.source
    is_given = gives_episodes(source)
    samples = "rollout" in needs(source) and not is_given
    if algorithm.max_staleness and not supports(source, "staleness"):
        raise UsageError(f"{chosen['source']} cannot sample ahead of training. Set algorithm.max_staleness=0.")
    if algorithm.max_staleness and not (config.correction.applies or algorithm.old_logprobs == "sampler"):
        log.warning("Nothing corrects for stale episodes, so the gradient is biased. Set correction.importance=token.")
    for required in needs(parts.loss) & _AGGREGATIONS - {algorithm.aggregation}:
        raise UsageError(f"{chosen['loss']} is right only with algorithm.aggregation={required}. Set that.")
    has_rewards = not (is_given or supports(parts.advantage, "no_rewards"))
    if "rewards" in needs(parts.loss) and not has_rewards:
        raise UsageError(f"{chosen['loss']} is set to train on rewards, which this recipe ignores. Set advantage=grpo.")
    if algorithm.kl_coef and algorithm.kl_in == "reward" and not has_rewards:
        raise UsageError(
            "This recipe does not learn from rewards, so no KL can act through them. Set algorithm.kl_in=loss."
        )
    if "fresh_samples" in needs(parts.loss):
        if algorithm.old_logprobs == "sampler":
            raise UsageError(
                f"{chosen['loss']} has no ratio. Unset algorithm.old_logprobs, and set correction.importance."
            )
        if algorithm.epochs > 1 or (algorithm.mini_batch_size or math.inf) < config.data.train_batch_size:
            log.warning("%s has no ratio, so a batch's later updates are biased. Make one, or clip.", chosen["loss"])
    if "greedy" in needs(parts.advantage) and not supports(source, "greedy"):
        raise UsageError(f"{chosen['advantage']} needs a greedy episode, and {chosen['source']} has none. Change one.")
    if algorithm.filter_groups and not (samples and config.rollout.n > 1):
        raise UsageError("algorithm.filter_groups compares sampled episodes. Unset it, or sample 2 or more a prompt.")
    if is_given and (config.correction.applies or algorithm.old_logprobs == "sampler"):
        raise UsageError(f"{chosen['source']} has no sampler. Unset correction.* and algorithm.old_logprobs.")
    if config.correction.importance and algorithm.old_logprobs == "sampler":
        raise UsageError(
            "With algorithm.old_logprobs=sampler, the ratio corrects already. Unset correction.importance."
        )
    if algorithm.routing_replay and not supports(parts.engine, "routing_replay"):
        raise UsageError(
            f"{chosen['engine']} cannot replay routing. Choose another, or unset algorithm.routing_replay."
        )
    if algorithm.routing_replay == "rollout" and not (samples and supports(parts.rollout, "experts")):
        giver = chosen["rollout" if samples else "source"]
        raise UsageError(f"{giver} gives no experts. Choose another, or set algorithm.routing_replay=trainer.")
