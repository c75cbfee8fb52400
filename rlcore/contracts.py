"""What each kind of component must do. A component is a dataclass whose fields are its options.

Abilities beyond these are declared by name, so that a contract can grow without breaking anyone: a
component lists what it can do in `supports` and what it asks of the others in `needs`. Both are optional.

A loss, advantage, agent, reward manager or source that changes as a run goes on has `state()`, which
returns what JSON can hold, and `restore(state)`, which may be a coroutine. Checkpoints then carry it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict

    from rlcore.config import Config, ModelConfig, OptimConfig
    from rlcore.episodes import Episode, Generation, Group, Prompt, Request, Score, ToolResult
    from rlcore.model import Model
    from rlcore.objective import Objective, Scored, Tokens
    from rlcore.policy import Policy
    from rlcore.roles import EngineRole
    from rlcore.storage import Folder
    from rlcore.tensor_files import StoredTensor
    from rlcore.weights import View

Bucket = dict[str, "torch.Tensor"]  # tensors by their names in the model's files
Metrics = dict[str, float]
Namespace = dict[str, Any]


def supports(component: object, ability: str) -> bool:
    return ability in getattr(component, "supports", ())


def needs(component: object) -> set[str]:
    return set(getattr(component, "needs", ()))


def carried_weights(engine: Engine) -> dict[str, StoredTensor]:
    """The tensors of the model's files that the engine does not use, and that a saved model keeps."""
    return getattr(engine, "carried_weights", dict)()


def gives_episodes(source: object) -> bool:
    """From its data, with no sampler behind them."""
    return supports(source, "demonstrations") or supports(source, "preferences")


class Loss(Protocol):
    """May need "entropy" (with its gradient), "groups" (whole, in one call), and any column that an advantage can.

    It needs "rewards" if its advantages must follow them, and "fresh_samples" if it has no ratio to correct for
    older ones. One that is right under only one aggregation needs that, by its name.
    """

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        """One value per trained token. The core aggregates them."""


class Advantage(Protocol):
    """May need "groups" (two episodes a prompt or more), "greedy" (one more, as a baseline), and the columns
    "old_logprobs", "sampler_logprobs", "ref_logprobs", "teacher_logprobs" and "values".

    "values" starts a critic, which learns the "returns" that the advantage must then give. One that ignores
    rewards supports "no_rewards".
    """

    def __call__(self, scored: Scored) -> torch.Tensor | dict[str, torch.Tensor]:
        """One value per episode. A dict has one per trained token: "advantages", and extras for the loss."""


class Agent(Protocol):
    """Supports "lifecycle" if it has `prepare(config, model)`, called before the data is read, and `async close()`.

    With "framing", its `frame(row, messages, tools)` returns the messages and tool schemas that a row's prompt is
    rendered from, or raises ValueError. With "turn_rewards", its episodes need no reward.function. With
    "prompt_only", it reads no column of a row, so a context or choices that are not in the prompt are refused.
    """

    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode:
        """Many calls run at once, on one event loop. An exception fails that episode, which is then left out."""


class Tool(Protocol):
    """One function or several that a model can call. The `kwargs` are from a row's `tools_kwargs`."""

    async def schemas(self) -> list[dict[str, Any]]:
        """In OpenAI's form. Asked once, on an event loop that ends before the first episode."""

    async def create(self, **kwargs: Any) -> Any:
        """An episode's state, before its first call."""

    async def execute(self, state: Any, name: str, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        """The model is told of an exception, and goes on."""

    async def release(self, state: Any, **kwargs: Any) -> float | None:
        """However the episode ends. May return a last reward."""

    async def close(self) -> None:
        """Frees what episodes have shared."""


class RewardManager(Protocol):
    """Supports "batches" if it has `async score_batch(groups)`: from a batch's scored groups, their final scores.

    One that needs "reward_model" has `async start(role)`, and may call that EngineRole from `score_batch`.
    """

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        """Raises UsageError if the prompts cannot be scored. No model has loaded yet."""

    async def score(self, group: Group) -> list[Score]:
        """A score for each episode. Many calls run at once, beside generation."""

    async def close(self) -> None: ...


class Sampler(Protocol):
    def start(self, prompts: Sequence[Prompt], seed: int) -> None: ...

    def draw(self, count: int) -> list[int]:
        """The indices of the next `count` prompts."""

    def observe(self, groups: Sequence[Group]) -> None:
        """Sees the scored groups of a draw. Under algorithm.max_staleness, later draws may come first."""

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None:
        """After `start`."""


Outcome = Literal["finished", "stopped", "failed"]  # "stopped" is by a signal or Ctrl-C, to go on later


class Logger(Protocol):
    """Is called in order on a thread of its own. An error or a hang in `log` or `close` is only a warning.

    With "outcome" in `supports`, its `set_outcome(outcome)` is called before `close`.
    With "inline", it is called on the run's own thread, and its errors end the run.
    """

    def start(self, config: Config, folder: Path, total_steps: int) -> None: ...

    def log(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    """May support "compile", "flex_attention", "grouped_mm", "triton" and "cuda_graphs".

    With "fused_ops", its `fused_ops()` returns an rlcore.fused_ops.FusedOps. With "backends", it has
    `prepare_backend(package)`, which comes before an engine imports that library, and `server_settings(package)`,
    which returns flags and environment variables for its servers. With "diagnosis", `missing()` returns a sentence
    for each thing that this machine lacks.
    """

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

    @property
    def peak_flops(self) -> float | None:
        """A second, in that dtype, if known."""

    def activate(self) -> torch.device:
        """Makes this the calling thread's device. The variable LOCAL_RANK says which of the visible ones."""

    def profile(self, file: Path) -> AbstractContextManager[Any]:
        """Writes a trace of what this process does meanwhile."""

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
    seed: int = 0
    beside_rollout: bool = False  # one will start on this device too
    supervised: bool = False  # it imitates demonstrations, so auxiliary losses and router biases may train too
    value_head: bool = False  # in place of the output layer
    routing_replay: bool = False  # micro-batches will name their experts


@dataclass(frozen=True)
class EngineLayout:
    """What the core must know of a started engine to plan its micro-batches."""

    max_tokens_per_micro_batch: int  # the engine's estimate, for "auto"
    shares_prefixes: bool = False  # a prefix then counts once in a micro-batch
    data_parallel_size: int = 1
    data_parallel_rank: int = 0


@dataclass(frozen=True)
class EngineState:
    """The tensors that an engine trains with, not copies. Sharded ones are DTensors, and no name tells the layout."""

    model: dict[str, torch.Tensor]  # master weights and buffers; with LoRA, only the adapters
    optimizer: dict[str, torch.Tensor]
    views: dict[str, dict[str, View]]  # for each of the model's, the tensors of its files that lie in it
    copies: dict[str, str] = field(default_factory=dict)  # a tied tensor's second name in the files, and its first


class Engine(Protocol):
    """Holds a model on one worker. Every worker of a role gets the same calls in the same order.

    Several workers are torch's default process group.

    Micro-batches have the layout of rlcore.batches, and may be empty. An engine supports "kept_ids" if
    it renormalises over them, and "entropy" if that output has a gradient. With "lora", it has
    `forward_without_adapters` too, and its weights are the adapters alone, named as in peft's files.

    With "values", it can have a value head: `score.weight` [1, hidden] and `score.bias` [1], which are zeros
    where the model's files lack them. Its only output is then "values", from the state before each trained token.

    With "media", it takes the models that rlcore.vision.takes_media, and micro-batches with their images and videos.

    With "estimates", it has two methods for `rlcore check`, which start nothing. `estimate(job)` returns an
    rlcore.memory.Estimate, or raises UsageError if its parallel sizes do not fit the job. `layouts(workers)` yields
    changes to its options that save memory, the fastest first.

    With "trial", `try_model(setup)` runs the model's code without its weights, for `rlcore check`. It returns a
    sentence on how the engine will run the model, or raises the UsageError that `start` would.

    With "routing_replay", it sends tokens to the "experts" that a micro-batch names, weighted by its own router.
    Its `forward_with_experts` returns, for each micro-batch, what `forward` does and the "experts" that it chose.

    One whose state only certain checkpoint formats can hold names them in `checkpoint_formats`, the default
    first. If `hf` is among them, it has `load_weights(tensors)`, which takes StoredTensors by their names in files.
    It may have `carried_weights()`: StoredTensors of the model's files that it does not use, and a saved model keeps.
    """

    def start(self, setup: EngineSetup) -> EngineLayout: ...

    def forward(self, micro_batches: Sequence[TensorDict]) -> list[TensorDict]:
        """For each micro-batch, the "logprobs" and "entropy" of its trained tokens, in order, on the CPU."""

    def forward_backward(self, micro_batches: Sequence[TensorDict], objective: Objective) -> list[Metrics]:
        """Adds up the gradients of `objective(micro_batch, outputs)`, and returns the totals of each call."""

    def step(self, lr: float) -> float:
        """Applies and clears the gradient. Returns its norm, and changes no weight unless that is finite."""

    def weights(self, bucket_bytes: float) -> Iterator[Bucket]:
        """Whole tensors in the compute dtype, tied ones once. A bucket is valid until the next step."""

    def gradients(self, bucket_bytes: float) -> Iterator[Bucket]:
        """The gradient so far, unclipped, named as the weights are."""

    def state(self) -> EngineState: ...

    def state_changed(self) -> None:
        """A checkpoint has been read into the state's tensors."""

    def close(self) -> None:
        """Also called after a failed `start`."""


@dataclass(frozen=True)
class Place:
    """Where a worker is."""

    host: str = "127.0.0.1"  # loopback, unless the run spans machines
    device: str = "0"  # as the device's visible-devices variable names it
    port: int = 0  # reserved there for a rendezvous, if the replica has several workers


@dataclass(frozen=True)
class RolloutSetup:
    model: Model
    device: Device
    dtype: torch.dtype
    # The policy's engine, where it is in this process and never trains while the rollout generates.
    engine: Engine | None = None
    sleeps: bool = True  # it shares its devices with training
    synced: bool = False  # it gets weights before its first request, and after each sleep
    kept_ids: bool = False  # requests will ask for them
    experts: bool = False  # likewise
    replica: int = 0
    places: tuple[Place, ...] = (Place(),)  # of the replica's workers
    rank: int = 0  # of this one among them
    is_restart: bool = False
    folder: Path | None = None  # which every machine sees, for logs and weights
    traces: Path | None = None  # likewise, if some steps are profiled
    overlaps: bool = False  # it generates while its devices train, and so never sleeps


class Rollout(Protocol):
    """Tokens in, tokens out. Supports "kept_ids" and "experts" if it can return them, and "lora" if it takes adapters.

    With "media", it takes requests with images, and with "video" also those. If only for some model types, it lists
    them in `image_types`. With "top_p_of_all", its top-p is a share
    of all probability, and not of what top-k has left.

    One that is "embedded" samples in the worker's process, on an unsharded engine's own weights where it can.

    One that runs in servers of its own subclasses rlcore.servers.ServerRollout, and is then restarted if it fails.
    One that sizes itself by free memory may have `state` and `restore`, so that a resumed run gets the same size.
    """

    async def start(self, setup: RolloutSetup) -> None: ...

    async def generate(self, request: Request) -> Generation:
        """Many calls run at once. The same request and weights give the same tokens."""

    async def update_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Takes every weight, and drops what was cached under the old ones. No request is running.

        The next bucket can take long to come, so do not wait for it on the event loop.
        """

    async def pause(self) -> None:
        """Ends running requests as "abort", with their output so far. New ones wait for `resume`."""

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """Frees what memory it can, for training on the same device. No request is running."""

    async def wake(self) -> None: ...

    async def close(self) -> None:
        """Also called after a failed `start`."""


class CheckpointFormat(Protocol):
    """Writes and reads "model", and "optimizer" if it supports that. The core commits and verifies the files."""

    def save(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> Callable[[], None]:
        """Called on every worker. What it returns completes the files on another thread, while training goes on."""

    def load(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> None:
        """Called on every worker, of any layout. UsageError names a tensor that is missing or does not fit."""

    def weights(self, folder: Folder) -> dict[str, StoredTensor]:
        """By their Hugging Face names, with no engine and no process group."""


class Workers(Protocol):
    """A pool of processes. Each has a namespace in which objects stay between calls.

    Its "on_exit" is an AsyncExitStack, which unwinds when the launcher closes.
    """

    @property
    def size(self) -> int: ...

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function(namespace, *args)` there.

        A coroutine function runs on the worker's event loop. Others run in turn on its one compute thread.
        """

    async def hold(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """The same, but may return a stand-in for the result, to pass as an argument to any pool's `call`."""


class Launcher(Protocol):
    async def start(self, device: Device, sizes: Mapping[str, int | None]) -> dict[str, Workers]:
        """A pool for each name, with a device for each worker. None leaves the size to the launcher."""

    async def close(self) -> None:
        """Also called after a failed `start`."""


@dataclass(frozen=True)
class Extent:
    """How long a run is."""

    steps: int
    rows: int  # an epoch
    rows_per_step: int
    data: str = ""  # describes the rows, so that a resumed run notices other ones
    answers: str = ""  # a digest of what rewards read from them, likewise
    code: Mapping[str, str] = field(default_factory=dict, hash=False)  # a digest of each reward function's source

    def is_due(self, step: int, frequency: int | str) -> bool:
        if isinstance(frequency, str):  # after each epoch
            return step * self.rows_per_step // self.rows > (step - 1) * self.rows_per_step // self.rows
        return frequency > 0 and step % frequency == 0


class Source(Protocol):
    """Gives the loop its groups. It needs "rollout" to get workers for one.

    It supports "demonstrations" if its episodes are to be imitated, and "preferences" if they are given in ranked
    groups. Both are validated by their loss. It supports "off_policy" if other weights may have sampled them, and
    "greedy" if it can give groups that episode. With "metrics", it has `metrics()`, of its work since the last call.

    With "staleness", it heeds algorithm.max_staleness, and `validate` may then run beside the next step. With "files",
    `files()` returns a function that gives, later and on another thread, more of its present state as {name: bytes}.
    `restore` then gets those after the state, if there are any. With "rows", `rlcore check` can ask it, for "train"
    and "val", for its `rows(split)`, as Prompts or Groups, and for how many it has `dropped(split)`.

    One that gives its episodes may support "sampled_validation". If the run has a reward, it then gets the need
    "rollout", and its `sample_validation(step)` returns scored groups, beside those of `validate`.
    """

    def prepare(self, config: Config, model: Model, training: bool) -> Extent:
        """Reads and checks the data before any model loads."""

    async def start(self, policy: EngineRole | None, workers: Mapping[str, Workers]) -> None:
        """`workers` are by role. `policy` is None where a rollout only validates."""

    async def next_batch(self, step: int) -> list[Group]:
        """Is cancelled when the run is told to stop."""

    async def publish(self, version: int) -> None:
        """The policy has new weights. Also called before the first batch."""

    async def validate(self, step: int) -> list[Group]:
        """Scored groups, or none where there is no validation data."""

    async def close(self) -> None:
        """Called after `prepare`, whether or not `start` was."""
