"""Merges a LoRA adapter, from rlcore or from peft, into its base model's weights."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig

from rlcore.errors import UsageError
from rlcore.model.vision import auto_class
from rlcore.weights import View
from rlcore.weights.adapters import PREFIX
from rlcore.weights.tensor_files import StoredTensor, are_equal
from rlcore.weights.tensor_names import FileLayout, text_name, tied_names

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)


@dataclass
class _Change:
    """This is what an adapter does to one tensor, in the shape that the model has in memory."""

    replacement: StoredTensor | None = None  # from modules_to_save, or a trained bias
    update: StoredTensor | None = None  # the product of an adapter's factors

    def applied(self, stored: StoredTensor, view: View) -> StoredTensor:
        """Return one of the tensor's parts in the model's files, with the change applied."""
        start = view.into_stored(self.replacement) if self.replacement else stored
        if not self.update:
            return replace(start, keeps_dtype=stored.keeps_dtype)
        update = view.into_stored(self.update)
        return StoredTensor(stored.shape, torch.float32, lambda *span: start.rows(*span).float() + update.rows(*span))


def merged(
    base: Mapping[str, StoredTensor], config: bytes, adapter: Mapping[str, StoredTensor], settings: Mapping[str, Any]
) -> tuple[dict[str, StoredTensor], bytes]:
    """Return the tensors and the config.json of the merged model. `settings` is the adapter's config."""
    if settings.get("peft_type", "LORA") != "LORA" or any(settings.get(option) for option in _UNSUPPORTED):
        raise UsageError("The adapter is no plain LoRA, as rlcore's own are. Merge it with peft.")
    shapes, views, ties = _describe(base, config)
    # An adapter that was trained on a multimodal model's text class, or on older code, has other names.
    spellings = {file: name for name, own in views.items() for file in own if len(own) == 1}
    spellings |= {text_name(name): name for name in shapes} | {name: name for name in shapes}
    changes = {}
    for given, change in _changes(adapter, settings).items():
        name = spellings.get(given) or spellings.get(given.partition(".")[2])
        if not name or any(part and part.shape != shapes[name] for part in vars(change).values()):
            raise UsageError(
                f"The base has no weight of the adapter's shape for {given}. Give the right one with --base."
            )
        changes[name] = change

    tensors = dict(base)
    for name, change in changes.items():
        for file, view in views.get(name, {}).items():
            tensors[file] = change.applied(base[file], view)
    for source, *others in (names for names in ties if changes.keys() & names):
        # peft changes only the layer that it names, so the two are tied no longer.
        if len(others) > 1 or "head" not in others[0]:
            raise UsageError(f"The adapter changes {source}, which several layers share. It cannot be merged.")
        ((file, view),) = views[source].items()
        for name in others:
            own = changes.get(name, _Change()).applied(base[file], view)
            is_equal = are_equal(own, tensors[file])
            if not is_equal or name in views:
                tensors[next(iter(views.get(name, [name])))] = own
            config = config if is_equal else _untied(config)
    return tensors, config


def _changes(adapter: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> dict[str, _Change]:
    scale = settings["lora_alpha"] / settings["r"] ** (0.5 if settings.get("use_rslora") else 1)
    changes: dict[str, _Change] = defaultdict(_Change)
    for key, tensor in adapter.items():
        name = key.removeprefix(PREFIX)
        if factor := _FACTOR.fullmatch(name):
            up = adapter[f"{PREFIX}{factor[1]}.lora_{factor[2] or ''}B{factor[3] or ''}"]
            is_transposed = bool(factor[2] or settings.get("fan_in_fan_out"))
            changes[f"{factor[1]}.weight"].update = _product(tensor, up, scale, is_transposed)
        elif ".lora_" not in name:
            changes[name.replace(".base_layer.", ".")].replacement = tensor
    return changes


def _product(down: StoredTensor, up: StoredTensor, scale: float, is_transposed: bool) -> StoredTensor:
    def rows(start: int, stop: int) -> Tensor:
        a, b = (factor.rows(0, factor.shape[0]).float() for factor in (down, up))
        left, right = (a.T, b.T) if is_transposed else (b, a)
        return scale * left[start:stop] @ right

    shape = (down.shape[1], up.shape[0]) if is_transposed else (up.shape[0], down.shape[1])
    return StoredTensor(shape, torch.float32, rows)


def _describe(
    base: Mapping[str, StoredTensor], config: bytes
) -> tuple[dict[str, tuple[int, ...]], dict[str, dict[str, View]], list[list[str]]]:
    """Return each tensor's shape, its parts in the files, and the groups of tied names, all by names in memory."""
    if json.loads(config).get("model_type") not in CONFIG_MAPPING:  # its own code is not run, and renames nothing
        views = {name: {name: View.of(torch.empty(tensor.shape, device="meta"))} for name, tensor in base.items()}
        return {name: tensor.shape for name, tensor in base.items()}, views, []
    with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
        Path(folder, "config.json").write_bytes(config)
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        shell = auto_class(settings).from_config(settings, trust_remote_code=False)
    layout = FileLayout.of(shell, base)
    views = layout.views
    ties = []
    for source, *others in (names for names in tied_names(shell) if len(names) > 1 and names[0] in views):
        ((file, view),) = views[source].items()
        copies = [copy for copy, original in layout.copies.items() if original == file]
        views |= {name: {copy: view} for name, copy in zip(others, copies, strict=False)}
        if all(are_equal(base[copy], base[file]) for copy in copies):  # otherwise transformers unties them
            ties.append([source, *others])
    known = views.keys() | {name for names in ties for name in names}
    return {name: tuple(tensor.shape) for name, tensor in shell.state_dict().items() if name in known}, views, ties


def _untied(config: bytes) -> bytes:
    settings = json.loads(config)
    for part in (settings, settings.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    return json.dumps(settings, indent=2).encode()
