"""A layer of experts as two grouped products, in a form that compiles into one graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Op = Callable[..., Tensor]


def routed(product: Op, swiglu: Op, module: Any, states: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Rows are only permuted, so that no gradient is added up in an order that varies."""
    places, ends = _sorted_places(experts.flatten(), len(module.down_proj))
    order = torch.empty_like(places).index_copy(0, places, torch.arange(len(places), device=places.device))
    rows = states[:, None].expand(*experts.shape, -1).flatten(0, 1)
    rows = torch.empty_like(rows).index_copy(0, places, rows)
    rows = product(swiglu(*product(rows, module.gate_up_proj.mT, ends).chunk(2, 1)), module.down_proj.mT, ends)
    by_token = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, experts.shape)
    return (by_token * weights[..., None]).sum(1).to(states.dtype)


def _sorted_places(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Where a stable sort puts each, and where each expert's rows end. Counting is faster for so few kinds."""
    so_far = (experts == torch.arange(count, device=experts.device)[:, None]).cumsum(1, dtype=torch.int32)
    ends = so_far[:, -1].cumsum(0)
    return (ends - so_far[:, -1])[experts] + so_far.gather(0, experts[None])[0] - 1, ends


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(rows, matrices, ends.int())
