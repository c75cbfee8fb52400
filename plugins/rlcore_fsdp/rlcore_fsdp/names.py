"""A model's tensors under the names they have in its files, which differ where transformers fuses them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from rlcore import RunError
from rlcore.contracts import Bucket


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Parameters and saved buffers by their names in memory. Tied ones come once, under the source's name."""
    state = model.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in model.all_tied_weights_keys):
        first.setdefault(id(state[name]), name)
    return {name: tensor for name, tensor in state.items() if first[id(tensor)] == name}


class FileNames:
    """Each tensor of the files as a view into a tensor in memory, through which it is read or written."""

    def __init__(self, model: Any) -> None:
        blanks = {name: torch.empty(t.shape, device="meta") for name, t in stored_tensors(model).items()}
        with _ViewsStayViews():
            converted = revert_weight_conversion(model, dict(blanks))
        owners = {id(blank): name for name, blank in blanks.items()}
        self._views: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for file_name, view in converted.items():
            self._views[owners.get(id(view if view._base is None else view._base), "")][file_name] = view
        if any(sum(v.numel() for v in self._views[name].values()) != t.numel() for name, t in blanks.items()):
            # Some conversion is no view. transformers also loads the names that it has in memory.
            self._views = {name: {name: blank} for name, blank in blanks.items()}

    def views(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            whole = tensor.detach().contiguous()
            for file_name, view in self._views[name].items():
                yield (
                    file_name,
                    whole.as_strided(view.shape, view.stride(), whole.storage_offset() + view.storage_offset()),
                )

    def refill(self, model: Any, buckets: Iterable[Bucket]) -> None:
        """Overwrites every tensor in place."""
        waiting = dict(self.views(stored_tensors(model).items()))
        for bucket in buckets:
            for name, tensor in bucket.items():
                if name not in waiting or waiting[name].shape != tensor.shape:
                    raise RunError(f"The rollout has no place for the weight {name} of shape {tuple(tensor.shape)}.")
                waiting.pop(name).copy_(tensor)
        if waiting:
            raise RunError(f"An update left out {len(waiting)} of the rollout's weights, first {next(iter(waiting))}.")


class _ViewsStayViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})
