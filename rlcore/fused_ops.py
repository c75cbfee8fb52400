"""Lists the ops that a device may supply as fused kernels. The plain functions here define what each must compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.contracts import Device, DeviceCapability, supports
from rlcore.errors import RunError


@dataclass(frozen=True)
class FusedOps:
    """Each op has the signature of its namesake below, and a gradient. None leaves that op to the engine."""

    rms_norm: Callable[..., Tensor] | None = None
    swiglu: Callable[..., Tensor] | None = None
    rotary: Callable[..., Tensor] | None = None
    packed_attention: Callable[..., Tensor] | None = None
    grouped_mm: Callable[..., Tensor] | None = None


def fused_ops_of(device: Device) -> FusedOps:
    """Return the device's fused ops, which are all None if it lacks that capability."""
    return device.fused_ops() if supports(device, DeviceCapability.FUSED_OPS) else FusedOps()  # type: ignore[attr-defined]


def checked_ops_of(device: Device, dtype: torch.dtype) -> FusedOps:
    """Return the device's fused ops for training, or raise RunError if one differs from plain torch."""
    ops = fused_ops_of(device)
    if ops == FusedOps():
        return ops
    for name, error in errors_of(ops, device.activate(), dtype).items():
        if not error <= tolerance(dtype):
            raise RunError(
                f"The device's fused {name} differs from plain torch by {error:.1e}, so gradients would be wrong. "
                "Update the device's libraries until `rlcore doctor` passes, or turn that op off in its options."
            )
    return ops


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that a fused op may have in this dtype."""
    return 1e-4 if dtype == torch.float32 else 3e-2


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide the last dimension by its root mean square, and scale it by `weight`."""
    return F.rms_norm(states, weight.shape, weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Gate `up` with the SiLU of `gate`, as Llama's MLP does."""
    return F.silu(gate) * up


def rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [batch, heads, tokens, size], pairing values that are half the size apart.

    `cos` and `sin` are [batch, 1, tokens, size].
    """
    first, second = states.chunk(2, -1)
    return states * cos + torch.cat([-second, first], -1) * sin


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, query_counts: Sequence[int], key_counts: Sequence[int]
) -> Tensor:
    """Attend causally within segments of [tokens, heads, size]. A segment's queries belong to its last keys."""
    outputs = []
    for parts in zip(queries.split([*query_counts]), *(t.split([*key_counts]) for t in (keys, values)), strict=True):
        rows, columns = len(parts[0]), len(parts[1])
        visible = torch.ones(rows, columns, dtype=torch.bool, device=queries.device).tril(columns - rows)
        q, k, v = (part.transpose(0, 1) for part in parts)
        outputs.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply [rows, in] by [groups, in, out]. A group's rows stop at its entry in `ends`, and it may have none."""
    parts = rows.tensor_split(ends.tolist()[:-1])
    return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])


def errors_of(ops: FusedOps, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Return each op's largest relative error, in its output or a gradient, against plain fp32 torch on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    angles = draw(1, 1, 48, 64).repeat(1, 1, 1, 2)
    # Each case has the arguments that get a gradient, and then the others.
    cases: dict[str, tuple[list[Tensor], list[Any]]] = {
        "rms_norm": ([draw(1, 48, 256), draw(256)], [1e-6]),
        "swiglu": ([draw(48, 256), draw(48, 256)], []),
        "rotary": ([draw(1, 4, 48, 128)], [angles.cos(), angles.sin()]),
        "packed_attention": ([draw(48, 4, 128), draw(80, 2, 128), draw(80, 2, 128)], [0.1, [32, 16], [32, 48]]),
        "grouped_mm": ([draw(48, 128), draw(3, 128, 256)], [torch.tensor([20, 20, 48])]),
    }
    errors = {}
    for name in (field.name for field in fields(ops) if getattr(ops, field.name)):
        found = _results(getattr(ops, name), *cases[name], device, dtype)
        wanted = _results(globals()[name], *cases[name], torch.device("cpu"), torch.float32)
        errors[name] = torch.stack([(f - w).norm() / w.norm() for f, w in zip(found, wanted, strict=True)]).max().item()
    return errors


@torch.enable_grad()
def _results(
    op: Any, inputs: list[Tensor], others: list[Any], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    inputs = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
    others = [x.to(device, dtype if x.is_floating_point() else None) if isinstance(x, Tensor) else x for x in others]
    output = op(*inputs, *others)
    weights = torch.arange(output.numel()).float().sin().view(output.shape).to(output)
    return [each.detach().float().cpu() for each in (output, *torch.autograd.grad(output, inputs, weights))]
