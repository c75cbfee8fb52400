"""A model's tensors under the names they have in its files, which differ where transformers fuses them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from rlcore import RunError, adapters
from rlcore.contracts import Bucket
from rlcore.weights import View


class ValueHead(nn.Linear):
    """Takes the output layer's place in memory, and is `score` in files."""


def head_name(model: Any) -> str:
    return next(name for name, module in model.named_modules() if module is model.get_output_embeddings())


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """What is synced and saved, by its names in memory: the adapters, or else parameters and buffers.

    Tied ones come once, under the source's name.
    """
    state = model.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
        first.setdefault(id(state[name]), name)
    stored = {name: tensor for name, tensor in state.items() if first[id(tensor)] == name}
    return {name: tensor for name, tensor in stored.items() if adapters.is_adapter(name)} or stored


class FileNames:
    """Each tensor of the files as a view into a tensor in memory, through which it is read or written."""

    def __init__(self, model: Any, kept_wide: Collection[str] = ()) -> None:
        stored = stored_tensors(model)
        blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in stored.items()}
        self.views: dict[str, dict[str, View]] = {}
        for name, found in _in_files(model, blanks).items():
            if isinstance(model.get_output_embeddings(), ValueHead) and name.startswith(f"{head_name(model)}."):
                found = {f"score.{name.rpartition('.')[2]}": blanks[name]}
            wide = name in kept_wide or not isinstance(stored[name], nn.Parameter)
            self.views[name] = {
                key: View(tuple(v.shape), v.stride(), int(v.storage_offset()), wide) for key, v in found.items()
            }

    def in_files(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            whole = tensor.detach().contiguous()
            yield from ((file_name, view.into(whole)) for file_name, view in self.views[name].items())

    def refill(self, model: Any, buckets: Iterable[Bucket]) -> None:
        """Overwrites every tensor in place."""
        waiting = dict(self.in_files(stored_tensors(model).items()))
        for bucket in buckets:
            for name, tensor in bucket.items():
                if name not in waiting or waiting[name].shape != tensor.shape:
                    raise RunError(f"The rollout has no place for the weight {name} of shape {tuple(tensor.shape)}.")
                waiting.pop(name).copy_(tensor)
        if waiting:
            raise RunError(f"An update left out {len(waiting)} of the rollout's weights, first {next(iter(waiting))}.")


def _in_files(model: Any, blanks: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    if all(map(adapters.is_adapter, blanks)):
        return {name: {adapters.file_name(name): blank} for name, blank in blanks.items()}
    with _ViewsStayViews():
        converted = revert_weight_conversion(model, dict(blanks))
    found: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for file_name, view in converted.items():
        found[id(view if view._base is None else view._base)][file_name] = view
    if all(sum(view.numel() for view in found[id(blank)].values()) == blank.numel() for blank in blanks.values()):
        return {name: found[id(blank)] for name, blank in blanks.items()}
    # Some conversion is no view. transformers also loads the names that it has in memory.
    return {name: {name: blank} for name, blank in blanks.items()}


class _ViewsStayViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})
