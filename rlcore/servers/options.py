"""The settings of a rollout that runs in servers, and which of them cannot work."""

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


@dataclass
class ServerOptions:
    python: str | None = None  # of the engine's environment; this one if unset
    urls: list[str] = field(default_factory=list)  # of running servers, to attach to
    key_variable: str = "RLCORE_SERVER_KEY"  # the environment variable that holds their key
    tensor_parallel_size: Count = 1  # workers that share a replica's layers
    data_parallel_size: Count = 1  # of attention, within a replica
    expert_parallel: bool = False  # spreads whole experts over a replica's devices
    memory_fraction: Fraction | None = None  # of free memory; 0.7 if it sleeps, 0.4 during training, else 0.9
    weight_transport: Transport | Literal["auto"] = "auto"  # how weights reach a server
    bucket_mib: Count = 256  # of weights on their way
    timeout_s: Positive = 1200.0  # for a server to start, or to answer anything but a request for tokens
    stall_timeout_s: Positive = 300.0  # for a busy server to make any progress
    options: dict[str, Any] = field(default_factory=dict)  # the engine's own flags

    package: ClassVar[str]
    release: ClassVar[str]  # the supported one, without its patch number
    reserved: ClassVar[Mapping[str, str]]  # flags that are not the user's to set, each with the key to use if any

    def __post_init__(self) -> None:
        self.options = {name.lstrip("-").replace("-", "_"): value for name, value in self.options.items()}
        for name in self.options.keys() & self.reserved.keys():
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
        """Refuses what cannot work, before any model loads."""
        if self.urls and not training:
            raise UsageError("The servers in rollout.urls may hold other weights than model.path. Unset that key.")
        if training and getattr(model.config, "quantization_config", None) and not config.model.lora_rank:
            raise UsageError("model.path is quantised, so a server could not take the weights. Give a bf16 copy.")
        shares_devices = config.rollout.colocate
        if self.weight_transport == "ipc" and not shares_devices:
            raise UsageError("rollout.weight_transport=ipc needs the policy's own devices. Set it to auto.")
        if self.weight_transport == "collective" and shares_devices and config.names["device"] != "cpu":
            raise UsageError("A collective cannot join a device to itself. Set rollout.weight_transport=auto.")
        if self.urls and not config.rollout.colocate:
            raise UsageError("The servers in rollout.urls need no workers. Unset rollout.colocate and rollout.workers.")
        policy = getattr(config.components.launcher, "workers", world_size())
        if not self.urls and (workers := config.rollout.workers or policy) % self.ranks:
            raise UsageError(
                f"A replica takes {self.ranks} workers, by rollout.tensor_parallel_size and data_parallel_size, and "
                f"the rollout has {workers}. Give it a multiple, with launcher=ray or under torchrun."
            )
        if not self.urls and config.names["launcher"] == "inline":  # or else this machine may lack the engine
            self.check_installation()

    @property
    def interpreter(self) -> str:
        """Links are kept, since a virtual environment's Python is one."""
        given = str(Path(self.python or sys.executable).expanduser())
        return os.path.abspath(shutil.which(given) or given)  # noqa: PTH100

    @property
    def ranks(self) -> int:
        """Of a server."""
        return self.tensor_parallel_size * self.data_parallel_size

    def transport(self, colocated: bool, adapters: bool) -> Transport:
        if adapters:  # they are small, and files are how every engine takes them
            return "files"
        if self.weight_transport == "auto":
            return "files" if self.urls else "ipc" if colocated else "collective"
        return self.weight_transport

    def check_installation(self) -> None:
        self.check_version(installed_version(self.interpreter, self.package), self.interpreter)

    def check_version(self, version: str, where: str) -> None:
        if version.split(".")[:2] != self.release.split("."):
            raise UsageError(
                f"{where} has {self.package} {version}, and only {self.release} is supported, since the routes "
                f"for weights change between releases. Install '{self.package}=={self.release}.*'."
            )

    def flags(self, settings: Mapping[str, Any]) -> list[str]:
        """A command line, on which `options` have the last word. None leaves a flag out."""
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
        return []
