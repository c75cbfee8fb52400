"""Defines the options of a rollout that runs in servers, and refuses combinations that cannot work."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from rlcore.config import Config, Count, Fraction, Positive
from rlcore.errors import UsageError
from rlcore.launchers.torchrun import world_size
from rlcore.model import Model
from rlcore.servers.process import installed_version
from rlcore.servers.transports import Transport


def default_memory_fraction(sleeps: bool, overlaps: bool) -> float:
    """Return the fraction of free memory for a server that sleeps during training, runs beside it, or is alone."""
    if sleeps:
        return 0.7
    return 0.4 if overlaps else 0.9


def require_full_precision(model: Model) -> None:
    """Raise UsageError if a server that is to follow the trainer would start from quantised files.

    It could not take full-precision updates. Under LoRA it would keep its own base, which it may quantise anew.
    """
    if model.quantisation:
        raise UsageError(
            f"model.path is quantised as {model.quantisation}, so a server would not hold the trainer's weights. "
            "Give a bf16 copy, which `rlcore export FOLDER OUT` writes from the model's folder, or set rollout=native."
        )


@dataclass
class ServerOptions:
    """Holds the options that all server rollouts share, and turns settings into command-line flags."""

    # The Python interpreter of the environment that has the server. If unset, it is the one that runs rlcore.
    python: str | None = None
    # The URLs of running servers to attach to. If empty, rlcore starts its own.
    urls: list[str] = field(default_factory=list)
    key_variable: str = "RLCORE_SERVER_KEY"  # The environment variable that holds the API key of the servers in `urls`.
    tensor_parallel_size: Count = 1  # The degree of tensor parallelism within a replica.
    data_parallel_size: Count = 1  # The degree of data parallelism for attention within a replica.
    expert_parallel: bool = False  # Divide whole experts between a replica's devices (expert parallelism).
    # The fraction of free device memory that a server may take. If unset, it is 0.7 for a server that sleeps during
    # training, 0.4 for one that shares its device with a running trainer, and otherwise 0.9.
    memory_fraction: Fraction | None = None
    # How weights reach a server: through shared memory (`ipc`), by broadcast (`collective`), or as `files`. `auto`
    # chooses by where the server runs.
    weight_transport: Transport | Literal["auto"] = "auto"
    # The size, in MiB, of the buckets in which weights are sent. If unset, it is 1/32 of the model, from 256 to 2,048.
    bucket_mib: Count | None = None
    # The seconds that a server may take to start, or to answer any request other than generation.
    timeout_s: Positive = 1200.0
    # The seconds that a busy server may go without progress before it counts as failed.
    stall_timeout_s: Positive = 300.0
    # Further command-line flags for the server, by their own names.
    options: dict[str, Any] = field(default_factory=dict)

    package: ClassVar[str]
    release: ClassVar[str]  # This is the supported release, without its patch number.
    # Users may not set these flags. Each maps to the key to set instead, if there is one.
    reserved: ClassVar[Mapping[str, str]]

    def __post_init__(self) -> None:
        self.options = {name.lstrip("-").replace("-", "_"): value for name, value in self.options.items()}
        if taken := sorted(self.options.keys() & self.reserved.keys()):
            name = taken[0]
            remedy = f"Set {self.reserved[name]}." if self.reserved[name] else "Remove it."
            raise ValueError(f"options.{name} is set by rlcore. {remedy}")
        for url in map(urlsplit, self.urls):
            if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.path.strip("/"):
                raise ValueError("each of urls must be like http://host:8000, with no path, user or password.")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls names a server twice. Remove one.")
        if self.urls and (self.options or self.python or self.weight_transport not in ("auto", "files")):
            raise ValueError("the servers in urls are running already. Unset options, python and weight_transport.")

    def prepare(self, config: Config, model: Model, training: bool) -> None:
        """Raise UsageError for settings that cannot work, before any model loads."""
        if self.urls and not training:
            raise UsageError("The servers in rollout.urls may hold other weights than model.path. Unset that key.")
        if training:
            require_full_precision(model)
        shares_devices = config.rollout.colocate
        if self.weight_transport == "ipc" and not shares_devices:
            raise UsageError("rollout.weight_transport=ipc needs the policy's own devices. Set it to auto.")
        if self.weight_transport == "collective" and shares_devices and config.names["device"] != "cpu":
            raise UsageError(
                "NCCL weight sync needs separate GPUs for the trainer and the rollout. "
                "Set rollout.weight_transport=auto."
            )
        if self.urls and not config.rollout.colocate:
            raise UsageError("The servers in rollout.urls need no workers. Unset rollout.colocate and rollout.workers.")
        policy = getattr(config.components.launcher, "workers", world_size())
        if not self.urls and (workers := config.rollout.workers or policy) % self.ranks:
            raise UsageError(
                f"A replica takes {self.ranks} workers, by rollout.tensor_parallel_size and data_parallel_size, and "
                f"the rollout has {workers}. Give it a multiple, with launcher=ray or under torchrun."
            )
        # Under another launcher, only the workers' machines need the package.
        if not self.urls and config.names["launcher"] == "inline":
            self.check_installation()

    @property
    def interpreter(self) -> str:
        """The absolute path of the server's Python. Symlinks are kept, since a virtual environment's Python is one."""
        given = str(Path(self.python or sys.executable).expanduser())
        return os.path.abspath(shutil.which(given) or given)  # noqa: PTH100

    @property
    def ranks(self) -> int:
        """The number of devices that one server uses."""
        return self.tensor_parallel_size * self.data_parallel_size

    def transport(self, colocated: bool, adapters: bool) -> Transport:
        """Return how weights reach the servers, with "auto" resolved."""
        if adapters:  # Adapters are small, and every server takes them as files.
            return "files"
        if self.weight_transport == "auto":
            return "files" if self.urls else "ipc" if colocated else "collective"
        return self.weight_transport

    def bucket_bytes(self, model: Model, itemsize: int) -> int:
        """Return the size of a bucket. Each half of one costs a round trip, so a large model gets large buckets."""
        return 2**20 * (self.bucket_mib or min(max(model.parameters[0] * itemsize // 32 // 2**20, 256), 2048))

    def check_installation(self) -> None:
        """Raise UsageError unless the server's Python has the supported release of its package."""
        self.check_version(installed_version(self.interpreter, self.package), self.interpreter)

    def check_version(self, version: str, where: str) -> None:
        """Raise UsageError unless `version` is the supported minor release."""
        if version.split(".")[:2] != self.release.split("."):
            raise UsageError(
                f"{where} has {self.package} {version}, and only {self.release} is supported, since the routes "
                f"for weights change between releases. Install '{self.package}=={self.release}.*'."
            )

    def flags(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the settings as command-line flags. `options` override them, and None leaves a flag out."""
        words = []
        for name, value in {**settings, **self.options}.items():
            flag = name.replace("_", "-")
            if value is False:
                words += self.negated(flag)
            elif value is not None:
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += [f"--{flag}", *(json.dumps(each) if isinstance(each, dict) else str(each) for each in values)]
        return words

    def negated(self, flag: str) -> list[str]:
        """Return the arguments that turn a boolean flag off. By default, it is only left out."""
        return []
