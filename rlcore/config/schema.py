"""The keys that the core reads. A component's own options are the fields of its dataclass."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlcore.config.options import Count, Fraction, NonNegative, Positive, Text, Whole

if TYPE_CHECKING:
    from rlcore import contracts

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlEstimator = Literal["k1", "k2", "k3", "abs"]
Level = Literal["token", "sequence", "geometric"]  # a token's own ratio, its sequence's product, or their mean
Frequency = Whole | Literal["after_each_epoch"]  # in steps; 0 is never
Content = Literal["model", "optimizer", "extra", "hf_model"]


@dataclass
class ModelConfig:
    path: str  # a model's folder, a hub name, a run, a checkpoint or an adapter
    trust_remote_code: bool = False  # lets the model's own code run
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # of compute; auto is the device's
    max_length: Count | None = None  # tokens of context, and of a supervised row; the model's own limit if unset
    lora_rank: Whole = 0  # 0 trains all weights
    lora_alpha: Positive = 32.0  # an adapter's output is scaled by alpha / rank
    lora_targets: list[str] = field(default_factory=list)  # names of linear layers; all but the output's if empty
    freeze_vision: bool = False  # the encoder of images, and its projection into the text's space
    processor_kwargs: dict[str, Any] = field(default_factory=dict)  # for transformers' processor, such as max_pixels
    max_image_pixels: Count = 50_000_000  # of a file, before the processor shrinks it; a larger one is refused
    video_fps: Positive = 2.0  # frames taken from a second of a video file, and the rate of a list of frames
    max_video_frames: Count = 32  # taken from a file, evenly spread
    revision: str | None = None  # a branch, tag or commit of a hub model; it is resolved once, when the run begins

    @property
    def location(self) -> str:
        """`path`, as it can be found from another folder."""
        return str(Path(self.path).resolve()) if Path(self.path).is_dir() else self.path


@dataclass
class DataConfig:
    train_files: Any = None  # a path, a hub name or a list of them, with optional weights
    val_files: Any = None  # likewise, without weights
    train_batch_size: Count = 32  # rows a step
    prompt_key: str | None = None  # a column; found by its usual names if unset
    answer_key: str | None = None  # likewise
    messages_key: str | None = None  # likewise
    prompt_format: Literal["auto", "chat", "plain"] = "auto"  # whether text becomes a user's message
    system_prompt: Text | None = None  # for rows without one
    prompt_template: Text | None = None  # text around a row's {prompt}
    chat_template: Text | None = None  # Jinja, or a file that holds it
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # its variables
    max_prompt_length: Count | None = None  # tokens; the context if unset
    truncation: Literal["drop", "error", "left", "right"] = "drop"  # of overlong rows
    val_overlap: Literal["error", "drop", "keep"] = "error"  # for training rows that are validation rows too
    ignore_columns: list[str] = field(default_factory=list)  # columns that are meant to stay out of the prompt
    agent_key: str | None = "agent_name"  # the column in which a row may name its agent
    agents: dict[str, Any] = field(default_factory=dict)  # for those names: {name: a component, option: value, ...}


@dataclass
class RoleConfig:
    colocate: bool = True  # in the policy's processes, and so on its devices
    workers: Count | None = None  # of its own, if not colocated; as many as the policy's if unset

    def __post_init__(self) -> None:
        if self.colocate and self.workers:
            raise ValueError("a colocated role has the policy's workers. Unset workers, or set colocate=false.")


@dataclass
class ModelRoleConfig(RoleConfig):
    path: str | None = None  # as model.path; that of the reference and the critic is model.path if unset
    engine: dict[str, Any] = field(default_factory=dict)  # the keys of `engine` in which it differs from the policy
    revision: str | None = None  # as model.revision, for `path`


@dataclass
class CriticConfig(ModelRoleConfig):
    optim: dict[str, Any] = field(default_factory=dict)  # the keys of `optim` in which it differs from the policy
    clip: Positive = 0.5  # how far a step may move a value
    warmup_steps: Whole = 0  # in which the policy is not trained


@dataclass
class RolloutConfig(RoleConfig):
    n: Count = 8  # episodes a prompt
    max_new_tokens: Count = 512  # sampled tokens an episode
    temperature: Positive = 1.0  # log-probabilities are taken after it
    top_k: Whole = 0  # 0 keeps every token
    top_p: Fraction = 1.0  # applied after top_k
    stop: list[str] | Text = field(default_factory=list)  # strings that end a turn
    stop_token_ids: list[Whole] = field(default_factory=list)  # beside the model's end tokens
    max_restarts: Whole = 3  # of a server that dies or stalls, in one step

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if "" in self.stop:
            raise ValueError("stop holds an empty string, which would end every episode. Remove it.")

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


@dataclass
class ValConfig:
    n: Count = 1  # episodes a prompt
    max_new_tokens: Count | None = None  # rollout.max_new_tokens if unset
    temperature: NonNegative = 0.0  # 0 is greedy
    top_k: Whole = 0  # 0 keeps every token
    top_p: Fraction = 1.0  # applied after top_k


@dataclass
class RewardConfig:
    on_error: Literal["lowest", "skip", "stop"] = "lowest"  # for an episode whose reward raises or runs out of time


@dataclass
class AlgorithmConfig:
    mini_batch_size: Count | None = None  # prompts an update; the whole batch if unset
    epochs: Count = 1  # passes over a batch
    kl_coef: NonNegative = 0.0  # weight of the KL to the reference; 0 loads none
    aggregation: Aggregation = "token-mean"  # of the tokens' losses
    max_logprob_gap: Positive | Literal["auto"] = "auto"  # a larger mean gap between sampler and trainer stops the run
    kl_estimator: KlEstimator = "k3"  # k2 or k3 in the loss, and k1 in the reward
    kl_in: Literal["loss", "reward"] = "loss"  # where the KL term acts
    kl_target: Positive | None = None  # a token; kl_coef then adapts to it
    kl_horizon: Count = 10000  # episodes over which kl_coef can move by a fifth
    entropy_coef: NonNegative = 0.0  # weight of the entropy bonus
    old_logprobs: Literal["trainer", "sampler"] = "trainer"  # the denominator of a loss's ratio
    routing_replay: Literal["rollout", "trainer"] | None = None  # whose choice of experts every update repeats
    filter_groups: str | None = None  # "reward" or a part's name: groups in which it is all equal are replaced
    max_refills: Whole = 10  # further draws a step, for filter_groups
    max_staleness: Whole = 0  # steps by which sampling may run ahead of training; 0 is synchronous

    def __post_init__(self) -> None:
        if not self.kl_coef and self.kl_target:
            raise ValueError("kl_target adapts kl_coef, which is 0. Give it a value to start from.")

    def gap_limit(self, is_fp32: bool) -> float:
        return (0.01 if is_fp32 else 0.25) if self.max_logprob_gap == "auto" else self.max_logprob_gap


@dataclass
class CorrectionConfig:
    importance: Level | None = None  # weights the loss by the ratio of the trainer's probability to the sampler's
    cap: Positive = 2.0  # of that weight
    reject: Level | None = None  # leaves out tokens whose ratio is outside the bounds
    bounds: tuple[NonNegative, Positive] = (0.5, 2.0)  # of the ratio, for `reject`

    def __post_init__(self) -> None:
        if not self.bounds[0] <= 1 <= self.bounds[1]:
            raise ValueError("bounds must be [low, high], with 1 between them.")

    @property
    def applies(self) -> bool:
        return bool(self.importance or self.reject)


@dataclass
class OptimConfig:
    lr: NonNegative = 1e-6  # AdamW's peak rate
    lr_warmup_steps: Whole | None = None  # takes the place of the ratio
    lr_warmup_steps_ratio: Fraction = 0.0  # of all steps
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    min_lr_ratio: Fraction = 0.0  # the share of lr at which the decay ends
    weight_decay: NonNegative = 0.0  # of matrices; norms and biases do not decay
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)  # AdamW's
    eps: Positive = 1e-8  # AdamW's
    clip_grad: NonNegative = 1.0  # the gradient's largest norm; 0 does not clip

    def __post_init__(self) -> None:
        if max(self.betas) == 1:
            raise ValueError("betas must be below 1.")

    def lr_at(self, step: int, total_steps: int) -> float:
        """The rate of a step, counted from 1. Neither the first step nor the last has a rate of 0."""
        warmup = (
            round(self.lr_warmup_steps_ratio * total_steps) if self.lr_warmup_steps is None else self.lr_warmup_steps
        )
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - 1 - warmup) / (total_steps - warmup)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left[self.lr_decay_style])


@dataclass
class EngineConfig:
    max_tokens_per_micro_batch: Count | Literal["auto"] = "auto"  # changes memory and speed, never the gradient


@dataclass
class TrainerConfig:
    total_steps: Count | None = None  # takes the place of total_epochs
    total_epochs: Count = 1  # passes over the rows
    seed: Whole = 0  # of the rows' order and of every sample
    output_dir: str | None = None  # a new folder under runs/ if unset
    deterministic: bool = False  # bit-equal reruns on a GPU too, at a cost in speed
    test_freq: Frequency = 0  # of validation; the last step is always validated
    val_before_train: bool = True  # as step 0
    samples_per_step: Whole = 256  # episodes written to samples/
    save_episodes: bool = False  # whole, for source=replay
    logger: list[str] = field(default_factory=lambda: ["console"])  # also tensorboard, wandb and mlflow
    project_name: str = "rlcore"  # for trackers
    experiment_name: str | None = None  # likewise; the folder's name if unset
    profile_steps: list[Count] = field(default_factory=list)  # to write traces of
    profile_ranks: list[Whole] = field(default_factory=lambda: [0])  # whose traces are written
    save_freq: Frequency = 0  # of checkpoints; unless it is 0, the last step is saved too
    save_every_minutes: NonNegative = 30.0  # saves when that long has passed since the last save; 0 is never
    stop_after_step: Count | None = None  # saves and exits there; schedules still span the whole run
    resume_mode: str = "auto"  # "auto", "disable" or a checkpoint's path
    checkpoint_dir: str | None = None  # a folder or a URL; checkpoints/ in output_dir if unset
    max_ckpt_to_keep: Count | None = None  # of the newest; all if unset
    keep_every: Whole = 0  # also keeps steps that are a multiple of this
    keep_best: bool = False  # also keeps the best by validation
    max_restarts: Whole = 0  # from the last checkpoint, when one of Ray's workers dies
    stall_timeout_s: Positive | None = None  # without any progress; unset is never, or an hour under max_staleness
    metric_names: Literal["rlcore", "verl"] = "rlcore"  # verl logs each metric under its name there too

    def __post_init__(self) -> None:
        if self.checkpoint_dir and "://" not in self.checkpoint_dir:  # config.yaml is also read from other folders
            self.checkpoint_dir = str(Path(self.checkpoint_dir).expanduser().resolve())


@dataclass
class CheckpointConfig:
    save_contents: list[Content] = field(default_factory=lambda: ["model", "optimizer", "extra"])  # or hf_model too
    load_contents: list[Content] | None = None  # save_contents if unset

    def __post_init__(self) -> None:
        for contents in (self.save_contents, self.load_contents):
            if contents is not None and not {"model", "hf_model"} & set(contents):
                raise ValueError("contents without weights are of no use. Add model or hf_model.")


SECTIONS: dict[str, type] = {
    "model": ModelConfig,
    "data": DataConfig,
    "rollout": RolloutConfig,
    "val": ValConfig,
    "reward": RewardConfig,
    "algorithm": AlgorithmConfig,
    "optim": OptimConfig,
    "engine": EngineConfig,
    "correction": CorrectionConfig,
    "reference": ModelRoleConfig,
    "teacher": ModelRoleConfig,
    "critic": CriticConfig,
    "reward_model": ModelRoleConfig,
    "trainer": TrainerConfig,
    "checkpoint": CheckpointConfig,
}
# The sections that choose a component, each with its default.
GROUPS = {
    "device": "auto",
    "launcher": "inline",
    "source": "rollout",
    "sampler": "shuffled",
    "engine": "fsdp",
    "rollout": "native",
    "agent": "single_turn",
    "reward": "function",
    "advantage": "grpo",
    "loss": "clipped",
    "checkpoint": "dcp",
}


@dataclass
class Components:
    """The chosen components, built from their options and not yet started."""

    device: contracts.Device
    launcher: contracts.Launcher
    source: contracts.Source
    sampler: contracts.Sampler
    engine: contracts.Engine
    rollout: contracts.Rollout
    agent: contracts.Agent
    reward: contracts.RewardManager
    advantage: contracts.Advantage
    loss: contracts.Loss
    checkpoint: contracts.CheckpointFormat
    loggers: list[contracts.Logger]


@dataclass
class Config:
    model: ModelConfig
    data: DataConfig
    rollout: RolloutConfig
    val: ValConfig
    algorithm: AlgorithmConfig
    optim: OptimConfig
    engine: EngineConfig
    reference: ModelRoleConfig
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    components: Components
    names: dict[str, str]  # of the components, by group
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    teacher: ModelRoleConfig = field(default_factory=ModelRoleConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    reward_model: ModelRoleConfig = field(default_factory=ModelRoleConfig)
    # The keys that the user has set, as opposed to a shipped recipe or a run's config.yaml.
    given: set[str] = field(default_factory=set, compare=False)
