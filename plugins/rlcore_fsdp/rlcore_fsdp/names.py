"""Maps a model's tensors to their names in its files, which differ where transformers fuses them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rlcore import RunError
from rlcore.contracts import Bucket
from rlcore.weights import View


class ValueHead(nn.Linear):
    """A value head replaces the output layer in memory, and is named `score` in files."""


def head_name(model: Any) -> str:
    """Return the module name of the model's output layer."""
    return next(name for name, module in model.named_modules() if module is model.get_output_embeddings())


@dataclass
class FileNames:
    """Names the tensors that are synced and saved: the adapters, or else parameters and buffers, tied ones once."""

    views: dict[str, dict[str, View]]  # Each tensor of the files is a view into a tensor in memory.

    def tensors(self, model: Any) -> dict[str, Tensor]:
        """Return those tensors by their names in memory."""
        state = model.state_dict(keep_vars=True)
        return {name: state[name] for name in self.views}

    def keeps_dtype(self, name: str) -> bool:
        """Return whether a tensor is synced and saved without a cast to the compute dtype."""
        return any(view.keeps_dtype for view in self.views[name].values())

    def in_files(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Split tensors in memory into the tensors of the files, and yield those by name."""
        for name, tensor in tensors:
            whole = tensor.detach().contiguous()
            yield from ((file_name, view.into(whole)) for file_name, view in self.views[name].items())

    def refill(self, model: Any, buckets: Iterable[Bucket]) -> None:
        """Overwrite every tensor in place, and raise RunError if the update has too many or too few."""
        waiting = dict(self.in_files(self.tensors(model).items()))
        for bucket in buckets:
            for name, tensor in bucket.items():
                if name not in waiting or waiting[name].shape != tensor.shape:
                    raise RunError(f"The rollout has no place for the weight {name} of shape {tuple(tensor.shape)}.")
                waiting.pop(name).copy_(tensor)
        if waiting:
            raise RunError(f"An update left out {len(waiting)} of the rollout's weights, first {next(iter(waiting))}.")
