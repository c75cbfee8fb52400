"""Describes a model's output layer, and computes its logits."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.runtime.products import matmul, uses_onednn

_CPU_BLOCK = 2**20  # On a CPU, `add_product` computes this many output elements at a time.


@dataclass(frozen=True)
class Head:
    """A head is a model's output layer: softcap * tanh(scale * (hidden @ weight.T + bias) / softcap).

    Where the ranks of a `group` each hold a part of the vocabulary, they pass the same hidden states and get the
    same results. Each then has its own share of the hidden states' gradient, which the caller adds up.
    """

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    group: dist.ProcessGroup | None = None
    first_id: int = 0  # The first token id of this rank's part of the vocabulary.
    # A LoRA adapter adds adapter_scale * hidden @ down.T @ up.T to the linear layer's output.
    down: Tensor | None = None  # [rank, hidden]
    up: Tensor | None = None  # [vocabulary, rank]
    adapter_scale: float = 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the full logits of these hidden states, in fp32."""
        return self.shape(raw_logits(hidden, self.weight, self.bias, self.narrowed(hidden), self.up))

    def narrowed(self, hidden: Tensor) -> Tensor | None:
        """Return the input of the adapter's second matrix, or None if there is no adapter."""
        return None if self.down is None else self.adapter_scale * (hidden @ self.down.T)

    def shape(self, raw: Tensor) -> Tensor:
        """Apply the scale and the soft cap to the linear layer's output."""
        return shaped(raw, self.scale, self.softcap)


def shaped(raw: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Apply a scale and a soft cap to raw logits."""
    scaled = raw if scale == 1 else raw * scale
    return softcap * (scaled / softcap).tanh() if softcap else scaled


def raw_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, narrow: Tensor | None, up: Tensor | None) -> Tensor:
    """Return the raw logits in fp32."""
    # Rounded to bf16, a logit near 20 is off by up to 0.06. CUDA can keep the product's fp32 sums.
    raw = torch.mm(hidden, weight.T, out_dtype=torch.float32) if _widens(weight) else matmul(hidden, weight.T).float()
    if narrow is not None and up is not None:
        add_product(raw, narrow, up.T)
    return raw if bias is None else raw + bias


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matrix product to an fp32 total."""
    if _widens(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif left.dtype == total.dtype and not uses_onednn(left, right):
        total.addmm_(left, right)
    else:  # This path needs a temporary. On a CPU, one as large as the output layer causes many page faults.
        rows = max(_CPU_BLOCK // total.shape[1], 1) if total.is_cpu else len(total)
        for part, own in zip(total.split(rows), left.split(rows), strict=True):
            part += matmul(own, right)


def _widens(tensor: Tensor) -> bool:
    return tensor.device.type == "cuda" and tensor.dtype != torch.float32
