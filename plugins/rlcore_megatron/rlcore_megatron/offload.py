"""Offloads tensors to CPU memory while no call needs them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def release_cached_memory(device: torch.device) -> None:
    """Give freed device memory back to the driver.

    torch's allocator would cut the next tensors out of a freed buffer's segment. While one of them lives, the buffer
    cannot return there, and the rest of the segment cannot be released to make room for it.
    """
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).empty_cache()


class Offload:
    """Frees the tensors' device storages by resizing them, so that every view is valid again when they return."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}.values()
        pinned = any(storage.device.type not in ("cpu", "meta") for storage in storages)
        self._pairs = [
            (storage, torch.empty(len(storage), dtype=torch.uint8, pin_memory=pinned).untyped_storage())
            for storage in storages
        ]
        self._leave(changed=True)

    @contextmanager
    def on_device(self, changing: bool = False) -> Iterator[None]:
        """Bring the tensors back inside this context. With `changing`, copy them to the CPU again afterwards."""
        for storage, host in self._pairs:
            storage.resize_(len(host))
            storage.copy_(host, non_blocking=True)
        try:
            yield
        finally:
            self._leave(changing)

    def readable(self, tensor: Tensor) -> Tensor:
        """Return a tensor's values between calls: a view of the CPU's copy if it is offloaded, or else itself."""
        for storage, host in self._pairs:
            if storage is tensor.untyped_storage():
                view = torch.empty(0, dtype=tensor.dtype, device="cpu")
                return view.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.detach()

    def _leave(self, changed: bool) -> None:
        for storage, host in self._pairs:
            if changed:
                host.copy_(storage)
            storage.resize_(0)
