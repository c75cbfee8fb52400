"""A tiny random model of any causal or image-text type in transformers, shrunk from the type's default config."""

import copy
import dataclasses
import re

import torch
import transformers
from tiny_sizes import ARGUMENTS, CLASSES, NEEDS_MORE_THAN_TEXT, OVERRIDES, SIZES, TOWER_SIZES, VOCABULARY
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as SEQ2SEQ

from rlcore.model.tiny import byte_tokenizer

MAX_PARAMETERS = 30_000_000
DEPTHS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "layers", "depth", "num_blocks")
TOWER = re.compile("vision|visual|audio|vq|qformer|perceiver|protein|sam_|high_res")
SPECIAL_ID = re.compile(r"_token_(id|index)$|^(im|image|slice|point|center|seg)_\w+_id$|^newline_id$")


class NotBuilt(Exception):
    """The message is a short reason."""


def model_types():
    return sorted(CAUSAL.keys() | IMAGE_TEXT.keys())


def write_tiny(model_type, folder):
    """Writes a folder that transformers reloads and, if the model takes text alone, runs."""
    try:
        config = _tiny_config(model_type)
        model_class = _released_class(model_type)
        with torch.device("meta"):
            count = model_class._from_config(_tiny_config(model_type)).num_parameters()
        if count > MAX_PARAMETERS:
            raise NotBuilt(f"it keeps {count:,} parameters")
        _random_model(model_class, config).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        _try_forward(load(folder), model_type)
    except NotBuilt:
        raise
    except ImportError as error:
        raise NotBuilt("it needs timm, which is not installed" if "timm" in str(error) else one_line(error)) from error
    except Exception as error:
        raise NotBuilt(one_line(error)) from error


def load(folder, like=None):
    """Loads `folder` with the class that the config in `like` names, or else its own config."""
    model_class = getattr(transformers, AutoConfig.from_pretrained(like or folder).architectures[0])
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    for kind in ("missing_keys", "unexpected_keys"):
        assert not report[kind], f"transformers loads {folder.name} with {kind}, such as {min(report[kind])}"
    return model.eval()


@torch.no_grad()
def logits_of(model, token_ids):
    ids = torch.as_tensor(token_ids, dtype=torch.long)[None]
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float()


def one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:240]


def _released_class(model_type):
    """The whole model's, although many types also have a causal class for their decoder alone."""
    return getattr(transformers, (CAUSAL | SEQ2SEQ | IMAGE_TEXT | CLASSES)[model_type])


def _tiny_config(model_type):
    overrides = OVERRIDES.get(model_type, {})
    default = AutoConfig.for_model(model_type, **copy.deepcopy(ARGUMENTS.get(model_type, {})))
    return type(default)(**_shrunk(default, overrides))


def _shrunk(config, overrides, is_tower=False):
    """Returns the arguments for a small config of the same class. Derived attributes are left to the class."""
    stored = vars(config)
    stored = stored | {alias: stored[name] for alias, name in config.attribute_map.items() if name in stored}
    settings = {field.name: stored[field.name] for field in dataclasses.fields(config) if field.name in stored}
    sizes = SIZES | TOWER_SIZES if is_tower else SIZES
    settings |= _fewer_layers(settings, is_tower)
    spare_ids = iter(range(VOCABULARY - 1, 257, -1))  # beyond the tokenizer's, so that no prompt holds one
    for key, value in settings.items():
        if value is None and key in config.sub_configs and key in overrides:
            value = config.sub_configs[key]()
        if isinstance(value, PreTrainedConfig):
            inner = _shrunk(value, overrides.get(key, {}), is_tower or bool(TOWER.search(key)))
            settings[key] = type(value)(**inner)
        elif value is None or isinstance(value, bool):
            continue
        elif key in sizes and isinstance(value, list | tuple) and isinstance(sizes[key], int):
            settings[key] = [sizes[key]] * len(value)
        elif key in sizes:
            settings[key] = sizes[key] if value or key.endswith("_id") else value  # a size of 0 turns a feature off
        elif SPECIAL_ID.search(key):
            settings[key] = next(spare_ids)
    if "is_decoder" in settings and not is_tower and not settings.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    if settings.get("kv_lora_rank") and "num_key_value_heads" in settings:  # latent attention has no groups
        settings["num_key_value_heads"] = sizes["num_attention_heads"]
    if rope := settings.get("rope_parameters"):
        settings["rope_parameters"] = rope | overrides.get("rope", {})
    own = {key: value for key, value in overrides.items() if key != "rope"}
    return settings | {key: value for key, value in own.items() if not isinstance(settings.get(key), PreTrainedConfig)}


def _fewer_layers(settings, is_tower):
    """Keeps the first layer of each kind, by the lists that have an item for each layer, and at least two layers."""
    key = next((key for key in DEPTHS if isinstance(settings.get(key), int)), None)
    if key is None:
        return {}
    depth = settings[key]
    lists = {name: value for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth}
    lists = {name: value for name, value in lists.items() if re.search("layer|type|pattern|_list|intermediate", name)}
    kinds = [str([value[layer] for name, value in lists.items() if name not in SIZES]) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) == 1 and not is_tower:
        kept *= 2
    return {key: len(kept)} | {name: [value[layer] for layer in kept] for name, value in lists.items()}


@torch.no_grad()
def _random_model(model_class, config):
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.08)  # large enough for a wrong mask or position to show
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim <= 1:  # norms, biases and gates start out all alike
            tensor += 0.05 * torch.randn_like(tensor)
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise NotBuilt(f"{name} is not finite")
    return model


def _try_forward(model, model_type):
    if model_type in NEEDS_MORE_THAN_TEXT or model.config.is_encoder_decoder:
        return
    if not logits_of(model, range(2, 39)).isfinite().all():
        raise NotBuilt("its logits are not finite")
