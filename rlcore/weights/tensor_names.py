"""Finds where a transformers model's tensors lie in its files.

transformers renames and fuses tensors as it loads them, and skips those that it has no layer for. A saved model has
to undo all of that, so that whatever loaded the original loads it too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from rlcore.weights.tensor_files import StoredTensor
from rlcore.weights.views import View


@dataclass
class FileLayout:
    """Every tensor of the files is in one of `views`, `copies` and `carried`."""

    # For each name in memory, the files' tensors that lie in it.
    views: dict[str, dict[str, View]] = field(default_factory=dict)
    # It maps a tied tensor's second name in the files to its first.
    copies: dict[str, str] = field(default_factory=dict)
    carried: dict[str, StoredTensor] = field(default_factory=dict)  # The model has no place for these tensors.
    absent: list[str] = field(default_factory=list)  # These names in memory have no views in the files.

    @classmethod
    def of(cls, model: Any, files: Mapping[str, StoredTensor]) -> "FileLayout":
        """Match a model's tensors with those of its files, by name and shape. `model` may be on the meta device."""
        state = model.state_dict(keep_vars=True)
        blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
        reverted = _reverted(model, blanks)
        canonical = _canonical_names(model)
        stored = {canonical(name): name for name in files}

        def find(name: str) -> dict[str, View]:
            """Look for a tensor in the form in which transformers saves it, and then in its form in memory."""
            for parts in (reverted.get(name), {name: blanks[name]}):
                found = {stored.get(canonical(part), ""): view for part, view in (parts or {}).items()}
                if found and all(file in files and files[file].shape == view.shape for file, view in found.items()):
                    return {file: View.of(view) for file, view in found.items()}
            return {}

        layout = cls()
        for names in tied_names(model):
            first, *others = [views for views in map(find, names) if views] or [{}]
            if first:
                layout.views[names[0]] = first
            else:
                layout.absent.append(names[0])
            for other in others:
                layout.copies |= {copy: name for copy, name in zip(other, first, strict=True) if copy != name}
        used = {file for views in layout.views.values() for file in views} | layout.copies.keys()
        layout.carried = {name: tensor for name, tensor in files.items() if name not in used}
        return layout


def tied_names(model: Any) -> list[list[str]]:
    """Return all names in memory of each of the model's tensors, with that of a tied tensor's source first."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return [sorted(own, key=lambda name: name in model.all_tied_weights_keys) for own in names.values()]


def text_name(name: str) -> str:
    """Return the name that a multimodal model's language tensor has in the text-only model."""
    return re.sub(r"\b(language|text)_model\.", "", name)


def _canonical_names(model: Any) -> Callable[[str], str]:
    """Return a function that gives one name for all the spellings that transformers accepts."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    state = model.state_dict()
    prefix = f"{model.base_model_prefix}."

    def canonical(name: str) -> str:
        if name not in state:
            name = rename_source_key(name, renamings, [])[0]
        if name in state:
            return name
        spellings = (prefix + name, name.removeprefix(prefix))
        return next((each for each in spellings if each in state), spellings[1])

    return canonical


def _reverted(model: Any, blanks: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return each tensor's parts as transformers would save them, if those are views that cover it."""
    with _ViewsStayViews():
        converted = revert_weight_conversion(model, dict(blanks))
    parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, view in converted.items():
        parts[id(view if view._base is None else view._base)][name] = view
    return {
        name: parts[id(blank)]
        for name, blank in blanks.items()
        if sum(view.numel() for view in parts[id(blank)].values()) == blank.numel()
    }


class _ViewsStayViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})
