"""Carries an engine's weights to servers. inside/weight_receiver.py describes the messages.

Every worker of the engine runs a sender in step with the others, since gathering a tensor takes them all.
"""

import itertools
import math
import os
import secrets
import shutil
import socket
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.contracts import Bucket, Device
from rlcore.errors import RunError
from rlcore.model import Model
from rlcore.runtime.collectives import LOOPBACK, collectives_on_loopback
from rlcore.runtime.concurrency import settle
from rlcore.servers.inside.weight_receiver import JOIN_TIMEOUT, connect
from rlcore.weights import in_buckets
from rlcore.weights.storage import Folder
from rlcore.weights.tensor_files import write_model

Transport = Literal["ipc", "collective", "files"]
Message = dict[str, Any]
Sender = Generator[Message, None, None]
Tensors = Iterable[tuple[str, Tensor]]

_ALIGNMENT = 256


def flatten(buckets: Iterable[Bucket]) -> Iterator[tuple[str, Tensor]]:
    """Holds on to no tensor while the next is gathered."""
    return itertools.chain.from_iterable(map(dict.items, buckets))


def checked(tensors: Tensors, model: Model) -> Iterator[tuple[str, Tensor]]:
    """A wrong shape would kill a server, and a missing tensor would leave it with an old one."""
    waiting = {} if model.settings.lora_rank else dict(model.weight_shapes)
    for name, tensor in tensors:
        if (shape := waiting.pop(name, tensor.shape)) != tensor.shape:
            raise RunError(f"An update has {name} of shape {tuple(tensor.shape)}, and the model's files {shape}.")
        yield name, tensor
        del tensor
    if waiting:
        raise RunError(f"An update left out {len(waiting)} of the rollout's weights, first {next(iter(waiting))}.")


async def pump(
    stage: Callable[[], Awaitable[list[Message]]], deliver: Callable[[list[Message]], Awaitable[Any]]
) -> None:
    """The senders gather into one buffer while the receivers read the other. `stage` gives a message a sender."""
    messages = await stage()
    while not messages[0]["last"]:
        _, messages = await settle([deliver(messages), stage()])
    await deliver(messages)


def through_memory(tensors: Tensors, bucket_bytes: int, device: Device, sends: bool) -> Sender:
    """To a process on the same device. The buffers last until the generator is closed."""
    own, size = device.activate(), _half(bucket_bytes)
    with ExitStack() as stack:
        shared = [_shared_buffer(size, own, stack) for _ in range(2 if sends else 0)]
        for index, message in enumerate(_staged(tensors, size, [buffer for buffer, _ in shared])):
            device.synchronize()
            yield message | {"shared": [shared[index % 2][1] if sends else None]}


def by_broadcast(tensors: Tensors, bucket_bytes: int, device: Device, group: Any) -> Sender:
    """`group` is None on all senders but one."""
    size, works = _half(bucket_bytes), []
    buffers = [torch.empty(size, dtype=torch.uint8, device=device.activate()) for _ in range(2 if group else 0)]
    for index, message in enumerate(_staged(tensors, size, buffers)):
        if group and message["bytes"]:
            works.append(group.broadcast(buffers[index % 2][: message["bytes"]], 0))
        yield message
        while len(works) > 1:  # its receivers have answered, and its buffer is the next to be filled
            works.pop(0).wait()


def through_files(tensors: Tensors, bucket_bytes: int, model: Model | None, folder: Path) -> Sender:
    """As a Hugging Face folder inside `folder`. `model` is None on all senders but one."""
    # A new name each time, or else a network file system could show a server the old files.
    target = Folder(folder / secrets.token_hex(4)) if model else None
    write_model(target, in_buckets(tensors, math.inf if model and model.settings.lora_rank else bucket_bytes))
    if model and target:
        model.save_config(Path(target.path))
    yield {"folder": target and target.path, "last": True}


def remove_files(folder: Path, but: str | None = None) -> None:
    """A server may read its adapter again, so the newest stays."""
    for each in folder.glob("*"):
        if str(each) != but:
            shutil.rmtree(each, ignore_errors=True)


class Broadcaster:
    """The sender's end of a group with every rank of some servers."""

    def __init__(self, host: str, size: int, device: Device, timeout_s: float) -> None:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, self._device = listener.getsockname()[1], device
        self._store = dist.TCPStore(host, port, None, True, JOIN_TIMEOUT, False, master_listen_fd=listener.detach())
        backend = device.collective_backend
        self.invitation: Message = {
            "host": host,
            "port": port,
            "size": size,
            "backend": backend,
            "timeout_s": timeout_s,
        }
        self.group: Any = None

    def connect(self) -> None:
        """Returns once the servers have joined."""
        with collectives_on_loopback() if self.invitation["host"] == LOOPBACK else nullcontext():
            self.group = connect(self._store, 0, self.invitation, self._device.activate())

    def close(self) -> None:
        group, self.group = self.group, None
        if group and self._device.collective_backend != "gloo":
            group.abort()  # a shutdown would wait for servers that may be gone


def _half(bucket_bytes: int) -> int:
    return max(bucket_bytes // 2 // _ALIGNMENT, 1) * _ALIGNMENT


def _staged(tensors: Tensors, size: int, buffers: list[Tensor]) -> Iterator[Message]:
    """Fills the two buffers in turn. Without buffers, it only keeps step."""
    turn, used, pieces = 0, 0, list[Any]()
    for name, tensor in tensors:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8) if buffers else None
        described, start, total = [name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)], 0, tensor.nbytes
        while True:
            if used == size or (used + total > size >= total):  # only a tensor that no buffer holds is cut
                yield {"pieces": pieces, "bytes": used, "last": False}
                turn, used, pieces = 1 - turn, 0, []
            count = min(total - start, size - used)
            if data is not None:
                buffers[turn][used : used + count].copy_(data[start : start + count])
            pieces.append([*described, start, count, used])
            used, start = used + -(-count // _ALIGNMENT) * _ALIGNMENT, start + count
            if start == total:
                break
        del tensor, data  # before the next one is gathered
    yield {"pieces": pieces, "bytes": used, "last": True}


def _shared_buffer(size: int, device: torch.device, stack: ExitStack) -> tuple[Tensor, Message]:
    place: Message = {"id": secrets.token_hex(8), "bytes": size}
    if device.type == "cpu":  # a file without a name, which no crash can leave behind
        stack.callback(os.close, descriptor := os.memfd_create("rlcore-weights"))
        file = f"/proc/{os.getpid()}/fd/{descriptor}"
        return torch.from_file(file, shared=True, size=size, dtype=torch.uint8), place | {"file": file}
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    _, *handle = getattr(buffer.untyped_storage(), f"_share_{device.type}_")()
    return buffer, place | {"handle": [part.hex() if isinstance(part, bytes) else part for part in handle]}
