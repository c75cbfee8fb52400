"""In place of SGLang's compiled kernels: every name can be imported, and few can be called."""

import numpy as np
import torch

from sgl_kernel.operators import OPERATORS


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return refuse


def noise(seeds, positions, columns):
    """The sampler's randomness, from a seed and a position. Another hash than the kernel's, so other tokens."""
    generators = (np.random.default_rng(pair) for pair in zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(np.stack([each.integers(2**32, size=len(columns), dtype=np.uint32) for each in generators]))


torch.library.define("sgl_kernel::murmur_hash32_cpu", "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
torch.library.impl("sgl_kernel::murmur_hash32_cpu", "CPU", noise)

# SGLang looks these up as it imports Qwen3.5, and calls what it finds.
for name, kernel in OPERATORS.items():
    setattr(torch.ops.sgl_kernel, f"fused_{name}_cpu", kernel)

# Likewise for Gemma 4, whose weights are loaded but never run. Without them, it would use transformers' class.
for name in (
    "gemma_qkv_rmsnorm",
    "gemma_rmsnorm_residual_scalar",
    "gemma_dual_rmsnorm_residual_scalar",
    "gemma4_fused_routing",
    "gemma_routing_post_topk",
):
    setattr(torch.ops.sgl_kernel, f"{name}_cpu", __getattr__(name))
