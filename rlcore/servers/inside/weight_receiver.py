"""Receives the weights that rlcore.servers.transports sends. It runs inside a server, and imports only torch.

A message is JSON. It describes one buffer of bytes, which holds whole tensors and pieces of larger ones:

pieces  [name, dtype, shape, first byte in the tensor, bytes, first byte in the buffer] for each
bytes   the number of bytes that are used
last    whether the update ends here
shared  for each rank of the server, where the buffer is; absent if it is broadcast

A message with "join" only makes the server's ranks members of the group in which buffers are broadcast.
"""

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

JOIN_TIMEOUT = timedelta(minutes=2)  # Every member is running by then, so only a dead one takes long.


class Receiver:
    """Reassembles tensors on one rank of a server, from buffers in shared memory or from broadcasts."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank = rank
        self._device = device
        self._group: Any = None
        self._mapped: dict[str, Tensor] = {}
        self._partial = self._buffer = torch.empty(0)

    def receive(self, message: dict[str, Any]) -> list[tuple[str, Tensor]]:
        """Return the tensors that this message completes. The caller may keep them, as some loaders do."""
        if join := message.get("join"):
            store = dist.TCPStore(join["host"], join["port"], timeout=JOIN_TIMEOUT)
            self._group = connect(store, join["first_rank"] + self._rank, join, self._device)
            return []
        buffer = self._own_buffer(message["bytes"])
        if "shared" in message:
            buffer.copy_(self._map(message["shared"][self._rank])[: len(buffer)])
        elif len(buffer):
            self._group.broadcast(buffer, 0).wait()
        tensors = []
        for name, dtype_name, shape, start, size, position in message["pieces"]:
            dtype = getattr(torch, dtype_name)
            data = buffer[position : position + size]
            if size < (total := math.prod(shape) * dtype.itemsize):
                self._partial = self._partial if start else buffer.new_empty(total)
                self._partial[start : start + size] = data
                if start + size < total:
                    continue
                data = self._partial
                self._partial = torch.empty(0)
            tensors.append((name, data.view(dtype).view(shape)))
        if self._device.type != "cpu":
            torch.accelerator.synchronize()  # The sender refills its buffer as soon as it gets the answer.
        if message["last"]:
            self._mapped = {}
            self._buffer = torch.empty(0)
        return tensors

    def _own_buffer(self, size: int) -> Tensor:
        """Return a buffer, reusing the last one unless a loader still holds it, since fresh CPU memory is slow."""
        if len(self._buffer) < size or torch._C._storage_Use_Count(self._buffer.untyped_storage()._cdata) > 2:
            self._buffer = torch.empty(0)
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._buffer[:size]

    def _map(self, place: dict[str, Any]) -> Tensor:
        if place["id"] not in self._mapped:
            if "file" in place:
                buffer = torch.from_file(place["file"], shared=True, size=place["bytes"], dtype=torch.uint8)
            else:
                handle = [bytes.fromhex(part) if isinstance(part, str) else part for part in place["handle"]]
                storage = getattr(torch.UntypedStorage, f"_new_shared_{self._device.type}")(self._device.index, *handle)
                buffer = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            self._mapped[place["id"]] = buffer
        return self._mapped[place["id"]]


def connect(store: Any, rank: int, invitation: dict[str, Any], device: torch.device) -> Any:
    """Join a process group that torch does not register, since its members belong to different default groups."""
    backend = invitation["backend"]
    timeout = timedelta(seconds=invitation["timeout_s"])
    torch_own = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL"}.get(backend)
    if torch_own:
        group = getattr(dist, torch_own)(store, rank, invitation["size"], JOIN_TIMEOUT)
    elif (plugin := dist.Backend._plugins[backend.upper()]).extended_api:  # HCCL is registered in this way.
        options: Any = torch._C._distributed_c10d._DistributedBackendOptions()
        options.store = store
        options.group_rank = rank
        options.group_size = invitation["size"]
        options.timeout = JOIN_TIMEOUT
        options.group_id = f"weights_{invitation['port']}"
        group = plugin.creator_fn(options, None)
    else:
        group = plugin.creator_fn(store, rank, invitation["size"], JOIN_TIMEOUT)
    group.broadcast(torch.zeros(1, device=device), 0).wait()  # NCCL connects, and blocks, on its first use.
    group._set_default_timeout(timeout)
    return group
