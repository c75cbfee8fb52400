"""Computes causal attention within each sequence of a pack, on heads of shape [tokens, heads, size]."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlcore.batches import to_device
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.delta_rule import Sequences
from rlcore_megatron.packing import Pack


class Layout:
    """Holds the RoPE angles and the sequence bounds of a pack, computed once for all layers."""

    def __init__(self, pack: Pack, frequencies: tuple[Tensor, float]) -> None:
        blueprint = pack.blueprint
        device = pack.device
        self.pack = pack
        angles = to_device(pack.positions, device)[:, None, None] * frequencies[0]
        self._cos, self._sin = (torch.stack([angles.cos(), angles.sin()]) * frequencies[1]).to(blueprint.setup.dtype)
        self._rotate = _compiled_rotate() if blueprint.compiled else _rotate
        self._interleaved = getattr(blueprint.files.config, "rope_interleave", False)
        # These are the lengths of runs of queries, and of the keys that each run sees up to its own end.
        self.queries = self.keys = pack.sizes
        self.seen: Tensor | None = None  # The indices of those keys among the all-gathered ones.
        if (ranks := blueprint.groups.cp.size()) > 1 and not blueprint.uses_te:
            rank = blueprint.groups.cp.rank()
            chunk = pack.sizes // (2 * ranks)
            self.queries = chunk.repeat(2)
            self.keys = np.outer(chunk, [rank + 1, 2 * ranks - rank]).ravel()
            starts = (pack.sizes.cumsum() - pack.sizes).repeat(2) - (self.keys.cumsum() - self.keys)
            gathered = pack.ranks.argsort(kind="stable").argsort()
            self.seen = to_device(gathered[starts.repeat(self.keys) + np.arange(self.keys.sum())], device)
        runs = (self.queries, self.keys)
        self.bounds = [to_device(np.append(0, sizes.cumsum()).astype(np.int32), device) for sizes in runs]
        self.longest = [int(sizes.max()) for sizes in runs]

    @functools.cached_property
    def sequences(self) -> Sequences:
        """The row's sequences, as recurrent layers need them."""
        return Sequences(self.pack.sizes, self.pack.device)

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE at the positions of this rank's tokens."""
        return self._rotate(heads, self._cos, self._sin, self._interleaved)


def rotary_frequencies(blueprint: Blueprint) -> tuple[Tensor, float]:
    """Return RoPE's frequencies and the factor on its cosines and sines. transformers computes scaled kinds."""
    model = blueprint.files.config
    size = blueprint.config.kv_channels
    if (kind := model.rope_parameters["rope_type"]) != "default":
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](model)
        return frequencies.to(blueprint.device), factor
    size = getattr(blueprint.config, "qk_pos_emb_head_dim", size)
    size = int(size * model.rope_parameters.get("partial_rotary_factor", 1))
    return (1 / model.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size)).to(blueprint.device), 1.0


class TorchAttention(nn.Module):
    """Attends without Transformer Engine. Under context parallelism, it all-gathers the keys and values."""

    def __init__(self, blueprint: Blueprint, layer: int, scale: float, sizes: tuple[int, int]) -> None:
        super().__init__()
        self._scale = scale
        self._sizes = sizes
        self._group = blueprint.groups.cp
        self._flash = blueprint.device.type == "cuda" and blueprint.setup.dtype == torch.bfloat16
        self._fused = blueprint.fused.packed_attention

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> Tensor:
        """Use the device's fused op, or FlashAttention for bf16 on CUDA, or else SDPA on each sequence."""
        if layout.seen is not None:
            both = gather_from_sequence_parallel_region(torch.cat([keys, values], 2), group=self._group)
            keys, values = both.index_select(0, layout.seen).split(self._sizes, 2)
        if self._fused:
            return self._fused(queries, keys, values, self._scale, layout.queries.tolist(), layout.keys.tolist())
        if not self._flash:
            runs = (queries.split(layout.queries.tolist()), *(t.split(layout.keys.tolist()) for t in (keys, values)))
            return torch.cat([self._attend(*run) for run in zip(*runs, strict=True)])
        size = -(-max(self._sizes) // 8) * 8  # This kernel takes one head size, and zeros change no product.
        heads = [t if t.shape[2] == size else F.pad(t, (0, size - t.shape[2])) for t in (queries, keys, values)]
        flash = torch.ops.aten._flash_attention_forward
        return flash(*heads, *layout.bounds, *layout.longest, 0.0, True, False, scale=self._scale)[0][
            ..., : self._sizes[1]
        ]

    def _attend(self, *heads: Tensor) -> Tensor:
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in heads)
        keys, values = (tensor.repeat_interleave(queries.shape[1] // keys.shape[1], 1) for tensor in (keys, values))
        rows = queries.shape[2]
        columns = keys.shape[2]
        mask = None if rows == columns else queries.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=self._scale)
        return mixed[0].transpose(0, 1)


class TeAttention(nn.Module):
    """Transformer Engine is told both head sizes, and so chooses among the kernels that take them."""

    def __init__(self, blueprint: Blueprint, layer: int, scale: float, sizes: tuple[int, int]) -> None:
        super().__init__()
        settings = {"softmax_scale": scale, "k_channels": sizes[0], "v_channels": sizes[1], "cp_comm_type": "p2p"}
        self.kernel = te.TEDotProductAttention(blueprint.config, layer + 1, AttnMaskType.causal, "self", **settings)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> Tensor:
        """Attend in Transformer Engine's packed `thd` format, with ring attention under context parallelism."""
        bounds = layout.bounds[0]
        longest = layout.longest[0]
        packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=longest, max_seqlen_kv=longest)
        heads = (tensor.contiguous() for tensor in (queries, keys, values))
        return self.kernel(*heads, None, AttnMaskType.causal, packed_seq_params=packed)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    size = 2 * cos.shape[2]
    rest: list[Tensor] = []
    if size < heads.shape[2]:  # Partial RoPE leaves the end of each head as it is.
        heads, *rest = heads.split([size, heads.shape[2] - size], 2)
    first, second = heads.unflatten(2, (-1, 2)).unbind(3) if interleaved else heads.chunk(2, 2)
    return torch.cat([(first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin), *rest], 2)


@functools.cache
def _compiled_rotate() -> Callable[..., Any]:
    return torch.compile(_rotate, dynamic=True)
