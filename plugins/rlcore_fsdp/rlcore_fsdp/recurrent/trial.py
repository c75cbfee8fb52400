"""Compares the Triton kernels with plain torch on the device and at the shape that they are to train.

Some releases of Triton miscompile kernels of this kind, and only for some shapes and GPUs.
"""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from rlcore.errors import RunError
from rlcore_fsdp.packing import Tree, pack
from rlcore_fsdp.recurrent.plain import PlainRecurrence
from rlcore_fsdp.recurrent.triton_ops import TritonRecurrence

log = logging.getLogger("rlcore.fsdp")

Inputs = Sequence[Tensor | None]

# Each branch of the trial's tree has a shared prefix length, a number of added tokens, and their id.
_BRANCHES = [(70, 3, 1), (70, 66, 2), (71, 5, 1), (0, 1, 1), (0, 100, 2)]


@functools.cache
def scan_is_right(
    device: torch.device,
    dtype: torch.dtype,
    key_heads: int,
    heads: int,
    key_size: int,
    value_size: int,
    has_betas: bool,
) -> bool:
    """Return whether the Triton scan matches plain torch at this shape, in its output and its gradients."""
    tree = _tree()
    random = functools.partial(_random, torch.Generator().manual_seed(0), device, len(tree))
    # Keys that point the same way make the delta rule's corrections large.
    queries, keys = (F.normalize(random(key_heads, key_size) + 0.3, dim=2).to(dtype) for _ in range(2))
    values = random(heads, value_size).to(dtype)
    # Every head has slow decays, so that states matter in the next chunks, and then fast ones.
    rates = torch.full((len(tree), 1), 0.005, device=device)
    rates[-30:] = 1.0
    rates[-20] = 50.0
    log_decays = -rates * random(heads).abs()
    betas = random(heads).sigmoid() if has_betas else None
    d_out = random(heads, value_size).to(dtype)
    # A miscompiled kernel may have a race that shows only on a full GPU. So it runs many copies, which must be equal.
    copies = 1 if device.type == "cpu" else max(256 // heads, 2)
    return _agrees("scan", tree, [queries, keys, values, log_decays, betas], d_out, copies)


@functools.cache
def convolution_is_right(device: torch.device, dtype: torch.dtype, channels: int, width: int) -> bool:
    """Return whether the Triton convolution matches plain torch at this shape, in its output and its gradients."""
    tree = _tree()
    random = functools.partial(_random, torch.Generator().manual_seed(0), device)
    inputs, d_out = (random(len(tree), channels).to(dtype) for _ in range(2))
    return _agrees("convolve", tree, [inputs, random(channels, width).to(dtype)], d_out)


def _tree() -> Tree:
    """Return a tree with three roots, full and partial chunks, a fork of three, and another fork one token later."""
    stem = np.zeros(140, np.int64)
    branches = [np.append(stem[:shared], np.full(size, token)) for shared, size, token in _BRANCHES]
    return pack([stem, *branches])[0]


def _random(generator: torch.Generator, device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu").to(device)


def _results(kind: type, operation: str, tree: Tree, inputs: Inputs, d_out: Tensor, copies: int) -> list[Tensor]:
    """Return the output and the gradients for copies of the tree in one row. The first dimension is the copy."""
    ends = tree.ends + len(tree) * np.arange(copies)[:, None]
    recurrence = kind(Tree(np.tile(tree.ids, copies), np.tile(tree.positions, copies), ends.ravel()), d_out.device)
    leaves = [None if each is None else torch.cat([each] * copies).requires_grad_() for each in inputs]
    out = getattr(recurrence, operation)(*leaves)
    d_out = torch.cat([d_out] * copies).to(out.dtype)
    gradients = torch.autograd.grad(out, [each for each in leaves if each is not None], d_out)
    return [each.unflatten(0, (copies, -1)) for each in (out.detach(), *gradients)]


def _agrees(operation: str, tree: Tree, inputs: Inputs, d_out: Tensor, copies: int = 1) -> bool:
    tolerance = max(3 * torch.finfo(d_out.dtype).eps, 1e-4)
    in_fp32 = [None if each is None else each.float() for each in inputs]
    with torch.inference_mode(False), torch.enable_grad():
        expected = _results(PlainRecurrence, operation, tree, in_fp32, d_out, 1)
        try:
            found = _results(TritonRecurrence, operation, tree, inputs, d_out, copies)
            return all(
                (own == own[:1]).all() and _error(own[:1], plain) <= tolerance
                for own, plain in zip(found, expected, strict=True)
            )
        except torch.OutOfMemoryError:  # This says nothing about the kernel.
            raise
        except Exception as error:  # Triton's compiler, its assembler and the driver each raise their own kinds
            _require_working(d_out.device)
            log.warning("The Triton kernels for `%s` do not run at this model's shape: %s", operation, error)
            return False


def _require_working(device: torch.device) -> None:
    """Raise RunError if the GPU is unusable, as it is after a kernel's illegal memory access."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        raise RunError(
            f"A kernel for recurrent layers crashed the GPU in its trial. Triton {triton.__version__} seems to "
            "miscompile it at this model's shape. Install another release of torch, with the Triton that it brings."
        ) from error


def _error(found: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any 16 neighbouring values, so that a small wrong block stands out."""
    errors, sizes = (_block_norms(each) for each in (found.float() - expected, expected))
    return (errors / (sizes + sizes.mean())).max().item()


def _block_norms(tensor: Tensor) -> Tensor:
    return F.pad(tensor.flatten(), (0, -tensor.numel() % 16)).view(-1, 16).norm(dim=1)
