"""In place of SGLang's compiled kernels: every name can be imported, and none can be called."""

import numpy as np
import torch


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

# Qwen-VL's processor imports models that look these up, and that no test runs.
for name in ("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate", "qkvzba_split_reshape_cat_contiguous"):
    torch.library.define(f"sgl_kernel::fused_{name}_cpu", "(Tensor values) -> Tensor")
