"""Dequantises block-wise FP8, MXFP4 and bitsandbytes' 4-bit weights lazily, a slab of rows at a time.

Each format's function replaces quantised tensors and their scales by the tensors of the full-precision model.
"""

import json
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from rlcore.weights.tensor_files import StoredTensor

Tensors = dict[str, StoredTensor]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # Either holds a power of two, as its exponent plus 127.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # These are FP4's magnitudes. Its highest bit is the sign.
_MX_BLOCK = 32
_BNB_STATE = ".quant_state.bitsandbytes__"


class Malformed(Exception):
    """A part of a quantised tensor is missing, or does not fit the others."""


def block_fp8(tensors: Tensors, block: Sequence[int]) -> None:
    """Dequantise each FP8 matrix, or stack of matrices, which has one scale for each `block` of rows and columns."""
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]:
        weight = tensors[name]
        if len(weight.shape) < 2:
            raise Malformed(f"{name} is no matrix")
        grid = [-(-size // step) for size, step in zip(weight.shape[-2:], block, strict=True)]
        scales = _take(tensors, f"{name}_scale_inv", (*weight.shape[:-2], *grid), (*_FLOATS, *_EXPONENTS))
        tensors[name] = _lazy(weight.shape, torch.float32, partial(_fp8_rows, weight, scales, *block))
        for unused in ("input_scale", "activation_scale"):  # Activations are not quantised here.
            tensors.pop(f"{name.rpartition('.')[0]}.{unused}", None)
        tensors.pop(f"{name}_activation_scale", None)


def _fp8_rows(weight: StoredTensor, scales: StoredTensor, height: int, width: int, start: int, stop: int) -> Tensor:
    values = weight.rows(start, stop).float()
    if len(weight.shape) == 2:
        grid = _as_factors(scales.rows(start // height, -(-stop // height)))
        rows = torch.arange(start, stop) // height - start // height
    else:
        grid = _as_factors(scales.rows(start, stop))
        rows = torch.arange(weight.shape[-2]) // height
    return values.mul_(grid[..., rows, :].repeat_interleave(width, -1)[..., : weight.shape[-1]])


def mxfp4(tensors: Tensors) -> None:
    """Dequantise gpt-oss's experts, in which each 32 inputs have 16 bytes in `*_blocks` and one in `*_scales`."""
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        shape = tensors[f"{name}_blocks"].shape
        if len(shape) != 4:
            raise Malformed(f"{name}_blocks has the shape {shape}, which is not that of gpt-oss's experts")
        experts, outputs, groups, _ = shape
        blocks = _take(tensors, f"{name}_blocks", (experts, outputs, groups, _MX_BLOCK // 2), [torch.uint8])
        scales = _take(tensors, f"{name}_scales", (experts, outputs, groups), _EXPONENTS)
        # bf16 holds these values exactly. The full-precision model has the inputs before the outputs.
        rows = partial(_mxfp4_rows, blocks, scales)
        tensors[name] = _lazy((experts, groups * _MX_BLOCK, outputs), torch.bfloat16, rows)


def _mxfp4_rows(blocks: StoredTensor, scales: StoredTensor, start: int, stop: int) -> Tensor:
    code = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16, device="cpu")
    values = _unpacked(blocks.rows(start, stop), code, low_first=True)
    values *= _as_factors(scales.rows(start, stop)).bfloat16()[..., None]
    return values.flatten(2).mT


def bitsandbytes_4bit(tensors: Tensors, transposed: Callable[[str], bool]) -> None:
    """Dequantise nf4 and fp4 weights. `transposed` says whether a weight was transposed before it was quantised."""
    for key in [key for key in tensors if _BNB_STATE in key]:
        name = key.partition(_BNB_STATE)[0]
        try:
            weight = _bnb_weight(tensors, name, tensors.pop(key))
        except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise Malformed(f"{key} cannot be read ({error!r})") from None
        tensors[name] = _transposed(weight) if transposed(name) else weight


def _bnb_weight(tensors: Tensors, name: str, packed_state: StoredTensor) -> StoredTensor:
    state = json.loads(_whole(packed_state).numpy().tobytes())
    shape = tuple(state["shape"])
    block = state["blocksize"]
    # With bnb_4bit_quant_storage, the bytes are stored as elements of another dtype.
    itemsize = tensors[name].dtype.itemsize if name in tensors else 1
    packed = _take(tensors, name, (-(-math.prod(shape) // (2 * itemsize)), 1), (torch.uint8, torch.int8, *_FLOATS))
    code = _take(tensors, f"{name}.quant_map", (16,), _FLOATS)
    count = -(-math.prod(shape) // block)
    if "nested_blocksize" in state:
        scales = _nested_scales(tensors, name, count, state["nested_blocksize"], state["nested_offset"])
    else:
        scales = _take(tensors, f"{name}.absmax", (count,), _FLOATS)
    width = math.prod(shape[1:])

    def rows(start: int, stop: int) -> Tensor:
        # Blocks and bytes run on through the flattened tensor, so a row can begin inside either.
        first = start * width
        last = stop * width
        data = _covering(packed, 2 * itemsize, first, last).flatten().view(torch.uint8)
        values = _unpacked(data, _whole(code).float(), low_first=False)[first % (2 * itemsize) :][: last - first]
        return (values * _spread(scales, block, first, last)).view(stop - start, *shape[1:])

    return _lazy(shape, getattr(torch, state["dtype"]), rows)


def _nested_scales(tensors: Tensors, name: str, count: int, block: int, offset: float) -> StoredTensor:
    """Return the scales under double quantisation, which stores them in 8 bits, in blocks, and less their mean."""
    indices = _take(tensors, f"{name}.absmax", (count,), [torch.uint8])
    code = _take(tensors, f"{name}.nested_quant_map", (256,), _FLOATS)
    scales = _take(tensors, f"{name}.nested_absmax", (-(-count // block),), _FLOATS)

    def rows(start: int, stop: int) -> Tensor:
        return _whole(code).float()[indices.rows(start, stop).long()] * _spread(scales, block, start, stop) + offset

    return StoredTensor((count,), torch.float32, rows)


def _transposed(matrix: StoredTensor) -> StoredTensor:
    return _lazy(matrix.shape[::-1], matrix.dtype, lambda start, stop: _whole(matrix).T[start:stop])


def _take(tensors: Tensors, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype]) -> StoredTensor:
    """Remove a tensor and return it. Raise Malformed unless it has this shape and one of these dtypes."""
    if name not in tensors:
        raise Malformed(f"{name} is missing")
    tensor = tensors.pop(name)
    if tensor.shape != shape:
        raise Malformed(f"{name} has the shape {tensor.shape}, not {shape}")
    if tensor.dtype not in dtypes:
        raise Malformed(f"{name} cannot be of {tensor.dtype}")
    return tensor


def _lazy(shape: tuple[int, ...], dtype: torch.dtype, rows: Callable[[int, int], Tensor]) -> StoredTensor:
    return StoredTensor(shape, dtype, lambda *span: rows(*span).to(dtype).contiguous(), is_dequantised=True)


def _whole(tensor: StoredTensor) -> Tensor:
    return tensor.rows(0, tensor.shape[0])


def _covering(tensor: StoredTensor, size: int, first: int, last: int) -> Tensor:
    """Read the rows that cover the values from `first` up to `last`, where each row stands for `size` values."""
    return tensor.rows(first // size, -(-last // size))


def _spread(scales: StoredTensor, block: int, first: int, last: int) -> Tensor:
    """Return the scale of each value from `first` up to `last`."""
    return _covering(scales, block, first, last).float().repeat_interleave(block)[first % block :][: last - first]


def _as_factors(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _unpacked(data: Tensor, code: Tensor, low_first: bool) -> Tensor:
    """Look up both halves of each byte in a code of 16 values, which doubles the last dimension."""
    pairs = torch.cartesian_prod(code, code)  # Row b has the values of the high and the low half of the byte b.
    pairs = pairs.flip(1) if low_first else pairs
    words = pairs.view(torch.int32 if code.itemsize == 2 else torch.int64).flatten()  # Scalars are faster to gather.
    return words.index_select(0, data.flatten().int()).view(code.dtype).view(*data.shape[:-1], -1)
