"""The stream of weights, by their Hugging Face names, that feeds both weight sync and export."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rlcore.errors import UsageError
from rlcore.storage import Folder
from rlcore.tensor_files import WEIGHT_FILES, StoredTensor, model_folder, read_model

BUCKET_BYTES = 2**29
_PICKLED = "pytorch_model*.bin"
Sized = TypeVar("Sized", Tensor, StoredTensor)


class View(NamedTuple):
    """Where a tensor of a model's files lies in a contiguous tensor in memory, which may fuse several."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    keeps_dtype: bool = False  # the architecture needs it unrounded

    def into(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride, whole.storage_offset() + self.offset)

    def into_stored(self, whole: StoredTensor) -> StoredTensor:
        width = math.prod(whole.shape[1:])
        _, *rest = self.shape or (1,)
        step, *steps = self.stride or (1,)
        reach = sum((size - 1) * stride for size, stride in zip(rest, steps, strict=True))

        def rows(start: int, stop: int) -> Tensor:
            first, last = self.offset + start * step, self.offset + (stop - 1) * step + reach
            around = whole.rows(first // width, last // width + 1).contiguous()
            return View((stop - start, *rest), (step, *steps), first % width).into(around)

        return StoredTensor(self.shape, whole.dtype, rows, self.keeps_dtype)


def assemble(whole: Tensor, views: Mapping[str, View], files: Mapping[str, StoredTensor]) -> Tensor:
    """Fills a tensor in memory from the files."""
    for name, view in views.items():
        files[name].copy_to(view.into(whole))
    return whole


def require_tensors(
    folder: Folder | str, stored: Mapping[str, Sequence[int]], needed: Mapping[str, Sequence[int]]
) -> None:
    """By name and shape."""
    wrong = [f"lacks {name}" for name in needed if name not in stored]
    wrong += [f"has {name}, which the model has not" for name in stored if name not in needed]
    for name in needed.keys() & stored.keys():
        if tuple(stored[name]) != tuple(needed[name]):
            wrong.append(f"has {name} of shape {tuple(stored[name])}, not {tuple(needed[name])}")
    if wrong:
        more = f", and {len(wrong) - 4} more" if len(wrong) > 4 else ""
        raise UsageError(f"{folder} {'; '.join(wrong[:4])}{more}. Give the model.path that it was trained from.")


def read_value_head(path: str, config: Any) -> dict[str, StoredTensor]:
    """A model's own, or else zeros. `config` is transformers'."""
    try:
        files = read_model(Folder(model_folder(path, *WEIGHT_FILES)))
    except (OSError, UsageError):
        files = _pickled_head(path)
    head = {}
    for name, shape in {"score.weight": (1, config.get_text_config().hidden_size), "score.bias": (1,)}.items():
        head[name] = files.get(name) or StoredTensor.of(torch.zeros(shape))
        if head[name].shape != shape:
            raise UsageError(f"{path} has {name} of shape {head[name].shape}, not {shape}. Give a model of one label.")
    return head


def in_buckets(tensors: Iterable[tuple[str, Sized]], bucket_bytes: float) -> Iterator[dict[str, Sized]]:
    """Buckets of at most `bucket_bytes`, but for a larger tensor, which comes alone."""
    bucket: dict[str, Sized] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def _pickled_head(path: str) -> dict[str, StoredTensor]:
    """From torch's own files, which transformers loads too. It runs no code that they hold."""
    from transformers.modeling_utils import load_state_dict

    head: dict[str, StoredTensor] = {}
    with suppress(Exception):  # the engine reports a model without weights, or with damaged ones
        for file in model_folder(path, _PICKLED).glob(_PICKLED):
            tensors = load_state_dict(file, weights_only=True).items()
            head |= {name: StoredTensor.of(tensor.clone()) for name, tensor in tensors if name.startswith("score.")}
    return head
