"""AdamW with torchao's block-wise 8-bit moments (Dettmers et al., 2022, "8-bit Optimizers")."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from rlcore.config import OptimConfig
from rlcore.contracts import Shard, Weight
from rlcore.optimizers.adamw import AdamW, StateShapes

_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each has a sign
_LARGEST_BLOCK = 256
_SMALLEST_BLOCK = 32
_CHUNK = 2**24  # A step works on about this many values at a time, since it makes several fp32 copies of them.


@dataclass
class AdamW8bit(AdamW):
    """The layers' matrices have 8-bit moments, which take 2 bytes for each parameter. It needs torchao.

    Embeddings keep fp32 moments, since those of rare tokens would be rounded away beside those of common ones.
    """

    def __post_init__(self) -> None:
        if not find_spec("torchao"):
            raise ValueError("adamw_8bit needs torchao. Install it, or rlcore's extra `8bit`.")

    def state_of(self, weight: Weight) -> StateShapes:
        """Return a code for each value and a scale for each block. No block spans rows, so it can be resharded."""
        block = _block_size(weight)
        if not block:
            return super().state_of(weight)
        codes = {f"{name}_codes": (weight.shape, torch.uint8) for name in _MOMENTS}
        blocks = (*weight.shape[:-1], weight.shape[-1] // block)
        return {
            "step": ((), torch.float32),
            **codes,
            **{f"{name}_scales": (blocks, torch.float32) for name in _MOMENTS},
        }

    def update(self, shards: Sequence[Shard], settings: OptimConfig, lr: float) -> None:
        """Step in fp32, and round the moments again afterwards."""
        from torchao.optim.adam import single_param_adam

        super().update([shard for shard in shards if not _block_size(shard.weight)], settings, lr)
        for shard in shards:
            if not _block_size(shard.weight):
                continue
            shard.state["step"] += 1
            count = max(_CHUNK // math.prod(shard.weight.shape[1:]), 1)
            for start in range(0, len(shard.master), count):
                rows = slice(start, start + count)
                single_param_adam(
                    shard.master[rows],
                    shard.gradient[rows],
                    shard.state["step"],
                    *(_quantised(shard, name, rows) for name in _MOMENTS),
                    None,
                    lr,
                    *settings.betas,
                    settings.weight_decay,
                    settings.eps,
                    IS_ADAMW=True,
                    BF16_STOCHASTIC_ROUND=False,
                )


def _block_size(weight: Weight) -> int:
    """Return 0 for a weight whose moments stay in fp32."""
    block = math.gcd(weight.shape[-1], _LARGEST_BLOCK) if weight.is_hidden_matrix else 0
    return block if block >= _SMALLEST_BLOCK else 0


def _quantised(shard: Shard, name: str, rows: slice) -> Any:
    """Return torchao's tensor type over the state's own memory."""
    from torchao.optim import subclass_8bit

    is_signed = _MOMENTS[name]
    values = subclass_8bit.get_qmap_signed() if is_signed else subclass_8bit.get_qmap_unsigned()
    codes = shard.state[f"{name}_codes"][rows]
    scales = shard.state[f"{name}_scales"][rows].view(-1)
    return subclass_8bit.OptimState8bit(codes, scales, scales.new_tensor(values), is_signed, torch.float32)
