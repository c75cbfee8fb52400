"""Builds a transformers model without its weights, and reads those a tensor at a time."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, GenerationConfig

from rlcore import UsageError
from rlcore.adapters import initial_factor, is_adapter
from rlcore.config import ModelConfig
from rlcore.storage import Folder
from rlcore.tensor_files import WEIGHT_FILES, StoredTensor, are_equal, model_folder, read_model
from rlcore.vision import auto_class
from rlcore.weights import assemble, read_value_head
from rlcore_fsdp import lora
from rlcore_fsdp.names import FileNames, ValueHead, head_name, stored_tensors
from rlcore_fsdp.towers import check_family, vision_tower

log = logging.getLogger("rlcore.fsdp")


class Loader:
    """Until `fill` gives them their own, all parameters are views into one random tensor: enough to run on."""

    def __init__(
        self, settings: ModelConfig, device: torch.device, dtype: torch.dtype, seed: int = 0, value_head: bool = False
    ) -> None:
        model, names, self._files = _open(settings, value_head)
        self.settings, self.model, self._device, self._seed, self._views = settings, model, device, seed, names.views
        model.generation_config = GenerationConfig()  # its penalties and cut-offs would skew the samples
        kept = [re.compile(pattern.replace("*", ".*")) for pattern in model._keep_in_fp32_modules_strict or ()]
        self.kept_wide = {name for name, _ in model.named_parameters() if any(p.search(name) for p in kept)}
        self._stand_in(dtype)
        for name, buffer in stored_tensors(model).items():
            if not isinstance(buffer, nn.Parameter):
                assemble(buffer, self._views[name], self._files)
        model.to(device)
        if settings.lora_rank:
            lora.add_adapters(model, settings)
        if settings.freeze_vision:
            vision_tower(model).requires_grad_(False)
        model.eval()  # dropout would make the trainer differ from the sampler
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._names |= {tensor: name for name, tensor in stored_tensors(model).items() if not settings.lora_rank}

    def fill(self, parameter: Tensor, dtype: torch.dtype | None = None) -> None:
        name = self._names.pop(parameter)
        whole = torch.empty(parameter.shape, dtype=dtype or parameter.dtype, device=self._device)
        if is_adapter(name):
            parameter.data = whole.copy_(initial_factor(name, parameter.shape, self._seed))
        else:
            parameter.data = assemble(whole, self._views[lora.base_name(name)], self._files)

    def _stand_in(self, dtype: torch.dtype) -> None:
        size = max(parameter.numel() for parameter in self.model.parameters())
        noise = 0.02 * torch.randn(min(size, 2**20 + 7), generator=torch.Generator().manual_seed(0))
        noise = noise.to(self._device, dtype).repeat(-(-size // len(noise)))
        for name, parameter in self.model.named_parameters():
            values = noise[: parameter.numel()].view(parameter.shape)
            values = values + 1 if parameter.ndim < 2 and "bias" not in name else values
            torch.utils.swap_tensors(parameter, nn.Parameter(values.float() if name in self.kept_wide else values))


def _open(settings: ModelConfig, value_head: bool) -> tuple[Any, FileNames, Mapping[str, StoredTensor]]:
    """A model with its buffers on the CPU, its tensors' names in files, and the tensors by those."""
    trust = {"trust_remote_code": settings.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(settings.path, **trust)
        if getattr(config, "quantization_config", None):
            raise UsageError(f"model.path: {settings.path} is quantised and cannot be trained. Use its full weights.")
        check_family(config)
        head = read_value_head(settings.path, config) if value_head else {}
        with suppress(Exception):  # whatever stands in the way, from_pretrained deals with it or names it
            files = read_model(Folder(model_folder(settings.path, *WEIGHT_FILES))) | head
            with register_module_parameter_registration_hook(_on_meta):
                model = _with_head(auto_class(config).from_config(config, dtype=torch.float32, **trust), head)
            if _are_its_own(files, model, names := FileNames(model)):
                return model, names, files
        model, report = auto_class(config).from_pretrained(
            settings.path, dtype=torch.float32, output_loading_info=True, **trust
        )
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"model.path: {settings.path} does not load as a causal language model. Check that its weights "
            f"are there, whole, and match its config.\n{type(error).__name__}: {error}"
        ) from error
    model = _with_head(model, head)
    if missing := sorted(set(report["missing_keys"]) - {f"{head_name(model)}.weight" for _ in head}):
        raise UsageError(
            f"model.path: {settings.path} lacks {len(missing)} of its weights, first {missing[0]}. "
            "They would be random, so fetch or save the model again."
        )
    if torch.distributed.is_initialized():
        log.warning("%s is not stored as transformers saves it today, so each worker loads it whole.", settings.path)
    names = FileNames(model)
    loaded = names.in_files(stored_tensors(model).items())
    return model, names, {name: StoredTensor.of(tensor) for name, tensor in loaded} | head


def _with_head(model: Any, head: Mapping[str, StoredTensor]) -> Any:
    if head:
        model.set_output_embeddings(ValueHead(head["score.weight"].shape[1], 1))
        model.all_tied_weights_keys = {}
    return model


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _are_its_own(files: Mapping[str, StoredTensor], model: Any, names: FileNames) -> bool:
    views = [pair for views in names.views.values() for pair in views.items()]
    # Where tied tensors are stored apart and differ, from_pretrained unties them.
    twins = [(files[copy], files[source]) for copy, source in model.all_tied_weights_keys.items() if copy in files]
    return all(name in files and files[name].shape == view.shape for name, view in views) and all(
        are_equal(*pair) for pair in twins
    )
