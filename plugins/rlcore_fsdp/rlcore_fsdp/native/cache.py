"""Keys and values, in pages."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlcore_fsdp.transformer import Transformer

PAGE = 64  # tokens


@dataclass(eq=False)
class Span:
    """The cached tokens of a prompt, or of one sample after its prompt."""

    start: int  # the first one's position
    length: int = 0
    pages: list[int] = field(default_factory=list)
    shift: int = 0  # of the rotary positions after a prompt, since an image can take fewer positions than tokens

    def slots(self) -> np.ndarray:
        return (np.array(self.pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[: self.length]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Cache:
    """Holds memory only while it is in use. Page 0 takes the writes of rows that pad a batch."""

    def __init__(self, transformer: Transformer) -> None:
        shapes, device = transformer.attention_shapes, transformer.device
        self._shapes = [(shape.key_heads, size) for shape in shapes for size in (shape.key_size, shape.value_size)]
        self.page_bytes = PAGE * transformer.dtype.itemsize * sum(heads * size for heads, size in self._shapes)
        # Kernels find each pool by its distance from `anchor`, so a captured graph outlives the pools.
        self.anchor = torch.zeros(16, dtype=transformer.dtype, device=device)
        self.distances = torch.zeros(len(shapes), 2, dtype=torch.int64, device=device)
        self.clear()

    def clear(self) -> None:
        self.size, self.free = 0, list[int]()
        self._pools = [self.anchor.new_empty(PAGE, *shape) for shape in self._shapes]

    def pools(self, layer: int) -> list[Tensor]:
        """Keys and values, each [slots, heads, size]."""
        return self._pools[2 * layer : 2 * layer + 2]

    def grow(self, size: int) -> None:
        """To `size` pages."""
        for index, pool in enumerate(self._pools):
            self._pools[index] = pool.new_empty((size + 1) * PAGE, *pool.shape[1:])
            self._pools[index][: len(pool)] = pool
        self.free = [*range(size, self.size, -1), *self.free]
        self.size = size
        distances = [(pool.data_ptr() - self.anchor.data_ptr()) // pool.itemsize for pool in self._pools]
        self.distances.copy_(torch.tensor(distances).view(-1, 2))

    def extend(self, span: Span, tokens: int) -> None:
        span.length += tokens
        while len(span.pages) * PAGE < span.length:
            span.pages.append(self.free.pop())

    def release(self, span: Span) -> None:
        self.free += reversed(span.pages)
        span.length, span.pages = 0, []
