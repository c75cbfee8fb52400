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
from contextlib import ExitStack, contextmanager, nullcontext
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
    """Iterate over the buckets' named tensors, keeping none alive while the next is gathered."""
    return itertools.chain.from_iterable(map(dict.items, buckets))


def checked(tensors: Tensors, model: Model) -> Iterator[tuple[str, Tensor]]:
    """Pass the tensors on, and raise RunError for a wrong shape or a missing one.

    A wrong shape would kill a server, and a missing tensor would leave it with an old one.
    """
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
    """Fill one buffer while the receivers read the other, until the last message.

    `stage` returns one message from each sender.
    """
    messages = await stage()
    while not messages[0]["last"]:
        _, messages = await settle([deliver(messages), stage()])
    await deliver(messages)


def through_memory(tensors: Tensors, bucket_bytes: int, device: Device, sends: bool) -> Sender:
    """Send through shared memory (CUDA IPC on a GPU) to a process on the same device.

    The buffers last until the generator is closed.
    """
    own = device.activate()
    size = _half(bucket_bytes)
    with ExitStack() as stack:
        shared = [_shared_buffer(size, own, stack) for _ in range(2 if sends else 0)]
        for index, message in enumerate(_staged(tensors, size, [buffer for buffer, _ in shared])):
            device.synchronize()
            yield message | {"shared": [shared[index % 2][1] if sends else None]}


def by_broadcast(tensors: Tensors, bucket_bytes: int, device: Device, group: Any) -> Sender:
    """Send by broadcast, as with NCCL. `group` is None on all senders but one."""
    size = _half(bucket_bytes)
    works = []
    buffers = [torch.empty(size, dtype=torch.uint8, device=device.activate()) for _ in range(2 if group else 0)]
    for index, message in enumerate(_staged(tensors, size, buffers)):
        if group and message["bytes"]:
            works.append(group.broadcast(buffers[index % 2][: message["bytes"]], 0))
        yield message
        while len(works) > 1:  # Its receivers have answered, and its buffer is the next to be filled.
            works.pop(0).wait()


def through_files(tensors: Tensors, bucket_bytes: int, model: Model | None, folder: Path) -> Sender:
    """Send by writing a Hugging Face folder inside `folder`. `model` is None on all senders but one."""
    # A new name each time, or else a network file system could show a server the old files.
    target = Folder(folder / secrets.token_hex(4)) if model else None
    write_model(target, in_buckets(tensors, math.inf if model and model.settings.lora_rank else bucket_bytes))
    if model and target:
        model.save_config(Path(target.path))
    yield {"folder": target and target.path, "last": True}


def remove_files(folder: Path, but: str | None = None) -> None:
    """Remove the folders of earlier updates. `but` stays, since a server may read its adapter again."""
    for each in folder.glob("*"):
        if str(each) != but:
            shutil.rmtree(each, ignore_errors=True)


class Broadcaster:
    """Holds the sender's end of a process group that includes every rank of some servers."""

    def __init__(self, host: str, size: int, device: Device, timeout_s: float) -> None:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._device = device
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
        """Create the group, and return once all the servers have joined."""
        with collectives_on_loopback() if self.invitation["host"] == LOOPBACK else nullcontext():
            self.group = connect(self._store, 0, self.invitation, self._device.activate())

    def close(self) -> None:
        """Drop the group without waiting for its other members."""
        group = self.group
        self.group = None
        if group and self._device.collective_backend != "gloo":
            group.abort()  # A shutdown would wait for servers that may be gone.


def _half(bucket_bytes: int) -> int:
    return max(bucket_bytes // 2 // _ALIGNMENT, 1) * _ALIGNMENT


def _staged(tensors: Tensors, size: int, buffers: list[Tensor]) -> Iterator[Message]:
    """Fill the two buffers in turn, and describe each. Without buffers, only keep in step with the other senders."""
    turn = 0
    used = 0
    pieces = list[Any]()
    for name, tensor in tensors:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8) if buffers else None
        described = [name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        start = 0
        total = tensor.nbytes
        while True:
            if used == size or (used + total > size >= total):  # Only a tensor that is larger than a buffer is cut.
                yield {"pieces": pieces, "bytes": used, "last": False}
                turn = 1 - turn
                used = 0
                pieces = []
            count = min(total - start, size - used)
            if data is not None:
                buffers[turn][used : used + count].copy_(data[start : start + count])
            pieces.append([*described, start, count, used])
            used = used + -(-count // _ALIGNMENT) * _ALIGNMENT
            start = start + count
            if start == total:
                break
        del tensor, data  # Free them before the next tensor is gathered.
    yield {"pieces": pieces, "bytes": used, "last": True}


def _shared_buffer(size: int, device: torch.device, stack: ExitStack) -> tuple[Tensor, Message]:
    place: Message = {"id": secrets.token_hex(8), "bytes": size}
    if device.type == "cpu":  # The file has no name, so no crash can leave it behind.
        stack.callback(os.close, descriptor := os.memfd_create("rlcore-weights"))
        file = f"/proc/{os.getpid()}/fd/{descriptor}"
        return torch.from_file(file, shared=True, size=size, dtype=torch.uint8), place | {"file": file}
    with _without_expandable_segments():
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
    _, *handle = getattr(buffer.untyped_storage(), f"_share_{device.type}_")()
    return buffer, place | {"handle": [part.hex() if isinstance(part, bytes) else part for part in handle]}


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Another process opens an expandable segment with pidfd_getfd, which an unprivileged container forbids."""
    settings = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""
    if "expandable_segments:True" not in settings.replace(" ", ""):
        yield
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
