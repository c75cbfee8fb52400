"""All that a run knows of its model without loading a weight."""

import copy
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from rlcore.adapters import lora_config
from rlcore.config import ModelConfig
from rlcore.errors import UsageError
from rlcore.storage import Folder
from rlcore.tensor_files import WEIGHT_FILES, fingerprint, model_folder, read_model
from rlcore.vision import Vision, auto_class, takes_media

log = logging.getLogger("rlcore")

_UNSTATED_CONTEXT = 32768  # for architectures without a limit of their own


@dataclass
class Model:
    settings: ModelConfig
    config: Any  # transformers'
    tokenizer: Any
    generation_config: Any = None
    value_head: bool = False  # in place of its output layer

    @classmethod
    def open(cls, settings: ModelConfig) -> "Model":
        path, trust = settings.path, settings.trust_remote_code
        if not Path(path).is_dir() and (path.startswith((".", "/")) or path.count("/") > 1):
            raise UsageError(f"model.path: there is no folder {path}. Give a model's folder or hub name.")
        if Path(path, "adapter_config.json").exists() and not Path(path, "config.json").exists():
            raise UsageError(
                f"model.path: {path} is an adapter. Make it a model with `rlcore export {path} OUT --merge`."
            )
        try:
            config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
            model = cls(settings, config, AutoTokenizer.from_pretrained(path, trust_remote_code=trust))
        except Exception as error:
            remedy = (
                "It needs its own code: read that, then set model.trust_remote_code=true."
                if "trust_remote_code" in str(error)
                else "Give a Hugging Face folder with a config and a tokenizer, or a hub name you can reach."
            )
            raise UsageError(f"model.path: {path} cannot be opened. {remedy}\n{error}") from error
        if len(model.tokenizer) <= len(model.tokenizer.all_special_ids):
            raise UsageError(f"model.path: {path} holds no tokenizer. Save the model's tokenizer there.")
        if takes_media(config):
            model.tokenizer.chat_template = model.vision.processor.chat_template or model.tokenizer.chat_template
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(path)
        return model

    @property
    def context_length(self) -> int:
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return self.settings.max_length or (stated if stated and stated > 0 else _UNSTATED_CONTEXT)

    @property
    def end_token_ids(self) -> set[int]:
        holders = (self.tokenizer, self.generation_config, self.config.get_text_config())
        stated = [getattr(holder, "eos_token_id", None) for holder in holders]
        return {i for ids in stated for i in (ids if isinstance(ids, list) else [ids]) if i is not None}

    @cached_property
    def vision(self) -> Vision:
        return Vision(self.settings, self.config)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of its parameters in memory, tied ones once."""
        return {name: parameter.shape for name, parameter in self._shell().named_parameters()}

    @cached_property
    def parameters(self) -> tuple[int, int]:
        """How many it has, and how many train."""
        total = sum(shape.numel() for shape in self.shapes.values())
        if rank := self.settings.lora_rank:
            endings = tuple(f".{target}.weight" for target in self.adapter_config.target_modules)
            adapted = [shape for name, shape in self.shapes.items() if f".{name}".endswith(endings)]
            return total, rank * sum(map(sum, adapted))
        frozen = [
            s for name, s in self.shapes.items() if self.settings.freeze_vision and re.search("vis|connector", name)
        ]
        return total, total - sum(shape.numel() for shape in frozen)

    @cached_property
    def base_fingerprint(self) -> str:
        """Of the weights under an adapter. Empty without one, and for files that only transformers can read."""
        if self.settings.lora_rank:
            with suppress(Exception):
                return fingerprint(read_model(Folder(model_folder(self.settings.path, *WEIGHT_FILES))))
        return ""

    @cached_property
    def adapter_config(self) -> Any:
        """peft's."""
        return lora_config(self.settings, self._shell())

    @cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors in its files that the model is known to use, tied ones once."""
        try:
            files, shell = read_model(Folder(model_folder(self.settings.path, *WEIGHT_FILES))), self._shell()
            used, modules = shell.state_dict().keys() - shell.all_tied_weights_keys, dict(shell.named_modules())
            if takes_media(self.config):  # whose files may have older names
                state = {name: tensor for name, tensor in shell.state_dict().items() if name in used}
                used |= revert_weight_conversion(shell, state).keys()
            experts = {name for name in files if ".experts." in name and name.partition(".experts.")[0] in modules}
            return {name: tensor.shape for name, tensor in files.items() if name in used or name in experts}
        except Exception as error:
            log.warning("A sync is not checked for missing tensors, since the model's files are unusual: %s", error)
            return {}

    def save_metadata(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes every file of a model folder but the weights."""
        self.config.dtype = dtype
        if takes_media(self.config):
            self.vision.processor.chat_template = self.tokenizer.chat_template
            self.vision.processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.save_config(folder)

    def save_config(self, folder: Path) -> None:
        if self.settings.lora_rank:
            self.adapter_config.save_pretrained(folder)
            return
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)  # an engine trains, and so saves, what it has dequantised
        if self.value_head:
            config.num_labels, (name, *_) = 1, config.architectures or [""]
            config.architectures = [re.sub(r"For[A-Z]\w*$|LMHeadModel$", "ForTokenClassification", name)]
        config.save_pretrained(folder)
        if self.generation_config is not None and not self.value_head:
            # Its save_pretrained refuses combinations that many published models have.
            self.generation_config.to_json_file(folder / "generation_config.json")
        if self.settings.trust_remote_code:
            for code in model_folder(self.settings.path, "*.py").glob("*.py"):
                shutil.copyfile(code, folder / code.name)

    def _shell(self) -> Any:
        with torch.device("meta"):
            return auto_class(self.config).from_config(self.config, trust_remote_code=self.settings.trust_remote_code)
