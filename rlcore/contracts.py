"""What each kind of component must do. A component is a dataclass whose fields are its options.

Abilities beyond these are declared by name, so that a contract can grow without breaking anyone: a
component lists what it can do in `supports` and what it asks of the others in `needs`. Both are optional.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict

    from rlcore.config import Config, ModelConfig, OptimConfig
    from rlcore.episodes import Episode, Generation, Group, Prompt, Request, Score
    from rlcore.model import Model
    from rlcore.objective import Objective, Scored, Tokens
    from rlcore.policy import Policy
    from rlcore.roles import EngineRole

Bucket = dict[str, "torch.Tensor"]  # tensors by their names in the model's files
Metrics = dict[str, float]


def supports(component: object, ability: str) -> bool:
    return ability in getattr(component, "supports", ())


def needs(component: object) -> set[str]:
    return set(getattr(component, "needs", ()))


class Loss(Protocol):
    """May need "entropy" (with its gradient), "ref_logprobs" and "sampler_logprobs"."""

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        """One value per trained token. The core aggregates them."""


class Advantage(Protocol):
    """May need "groups" (two episodes a prompt or more), "old_logprobs" and "ref_logprobs"."""

    def __call__(self, scored: Scored) -> torch.Tensor | dict[str, torch.Tensor]:
        """One value per trained token. A dict holds "advantages" and extra tensors for the loss."""


class Agent(Protocol):
    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode: ...


class RewardManager(Protocol):
    def prepare(self, prompts: Sequence[Prompt], total_steps: int) -> None:
        """Raises UsageError if the prompts cannot be scored. No model has loaded yet."""

    async def score(self, group: Group) -> list[Score]:
        """A score for each episode. Many calls run at once, beside generation."""

    async def close(self) -> None: ...


class Sampler(Protocol):
    def start(self, prompts: Sequence[Prompt], seed: int) -> None: ...

    def draw(self, count: int) -> list[int]:
        """The indices of the next `count` prompts."""

    def observe(self, groups: Sequence[Group]) -> None:
        """Sees the scored groups of a draw."""


class Logger(Protocol):
    def start(self, config: Config, folder: Path, total_steps: int) -> None: ...

    def log(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    """May support "compile", "flex_attention", "grouped_mm", "triton" and "cuda_graphs"."""

    @staticmethod
    def available() -> bool: ...

    @property
    def collective_backend(self) -> str: ...

    @property
    def visible_devices_variable(self) -> str | None: ...

    @property
    def ray_resource(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype:
        """The dtype to compute in."""

    def activate(self) -> torch.device:
        """Makes this the calling thread's device."""

    def synchronize(self) -> None: ...

    def memory(self) -> tuple[int, int]:
        """Bytes that this process could still take, and bytes in all."""

    def peak_memory(self) -> int:
        """The most bytes that this process has held."""


@dataclass(frozen=True)
class EngineSetup:
    model: ModelConfig
    device: Device
    dtype: torch.dtype
    optim: OptimConfig | None  # None for a frozen model


@dataclass(frozen=True)
class EngineLayout:
    """What the core must know of a started engine to plan its micro-batches."""

    max_tokens_per_micro_batch: int  # the engine's estimate, for "auto"
    shares_prefixes: bool = False  # a prefix then counts once in a micro-batch
    data_parallel_size: int = 1
    data_parallel_rank: int = 0


class Engine(Protocol):
    """Holds a model on one worker. Every worker of a role gets the same calls in the same order.

    Micro-batches have the layout of rlcore.batches, and may be empty. An engine supports "kept_ids" if
    it renormalises over them, and "entropy" if that output has a gradient.
    """

    def start(self, setup: EngineSetup) -> EngineLayout: ...

    def forward(self, micro_batches: Sequence[TensorDict]) -> list[TensorDict]:
        """For each micro-batch, the "logprobs" and "entropy" of its trained tokens, in order, on the CPU."""

    def forward_backward(self, micro_batches: Sequence[TensorDict], objective: Objective) -> list[Metrics]:
        """Adds up the gradients of `objective(micro_batch, outputs)`, and returns the totals of each call."""

    def step(self, lr: float) -> float:
        """Applies and clears the gradient. Returns its norm, and changes no weight unless that is finite."""

    def weights(self, bucket_bytes: int) -> Iterator[Bucket]:
        """Whole tensors in the compute dtype, tied ones once. A bucket is valid until the next step."""

    def gradients(self, bucket_bytes: int) -> Iterator[Bucket]:
        """The gradient so far, unclipped, named as the weights are."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class RolloutSetup:
    model: Model
    device: Device
    dtype: torch.dtype
    # The policy's engine, where it is in this process and never trains while the rollout generates.
    engine: Engine | None = None


class Rollout(Protocol):
    """Tokens in, tokens out. Supports "kept_ids" if it can return them."""

    async def start(self, setup: RolloutSetup) -> None: ...

    async def generate(self, request: Request) -> Generation:
        """Many calls run at once. The same request and weights give the same tokens."""

    async def update_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Takes every weight, and drops what was cached under the old ones. No request is running."""

    async def pause(self) -> None:
        """Ends running requests as "abort", with their output so far. New ones wait for `resume`."""

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """Frees what memory it can, for training on the same device. No request is running."""

    async def wake(self) -> None: ...

    async def close(self) -> None:
        """Also called after a failed `start`."""


class CheckpointFormat(Protocol):
    async def save(self, policy: EngineRole, model: Model, folder: Path) -> None:
        """Writes `folder`, which exists only once it is complete."""


class Workers(Protocol):
    """The processes of a role. Each has a namespace, a dict, in which objects stay between calls."""

    @property
    def size(self) -> int: ...

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function(namespace, *args)` there.

        A coroutine function runs on the worker's event loop. Others run in turn on its one compute thread.
        """


class Launcher(Protocol):
    async def workers(self, role: str, device: Device) -> Workers:
        """The workers for "policy", "reference" or "rollout". Roles that share devices get the same ones."""

    async def close(self) -> None: ...


class Source(Protocol):
    """Gives the loop its groups."""

    def prepare(self, config: Config, model: Model, training: bool) -> int:
        """Reads and checks the data before any model loads. Returns the number of steps."""

    async def start(self, policy: EngineRole | None) -> None:
        """`policy` is None in a run that only validates."""

    async def next_batch(self, step: int) -> list[Group]: ...

    async def publish(self, version: int) -> None:
        """The policy has new weights."""

    async def validate(self, step: int) -> list[Group]:
        """Scored groups, or none where there is no validation data."""

    async def close(self) -> None:
        """Also called after a failed `start`."""
