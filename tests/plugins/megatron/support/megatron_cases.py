"""Tiny models and layouts, and engines that a test drives itself."""

import json
import re
from contextlib import closing, contextmanager

import torch
from safetensors.torch import load_file, save_file

from rlcore.batches import collate, rows_of
from rlcore.builtin.devices import Cpu
from rlcore.builtin.losses import CrossEntropy
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import EngineSetup
from rlcore.objective import Objective
from rlcore.testing import tiny_model
from rlcore.testing.base import ragged_groups, trajectories_of
from rlcore.testing.oracle import Oracle, assert_tensors_agree
from rlcore.testing.vision import tiny_vision_model
from rlcore_megatron.engine import MegatronEngine

TP, PP, VPP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"
CP, EP, ETP = "context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"
_SCALED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA_3 = {"rope_type": "llama3", **_SCALED, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", **_SCALED}
MODELS = {  # an architecture, and its settings
    "llama": ("llama", {"rope_parameters": LLAMA_3}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"pad_token_id": 18}),  # which is the "1" in every prompt
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [2]}),
    "deepseek_v3": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}}),
    # No low rank for the queries. Its top-k tells a group's best two experts from its best top-k / groups.
    "moonlight": (
        "deepseek_v3",
        {"q_lora_rank": None, "n_shared_experts": 2, "num_experts_per_tok": 3, "rms_norm_eps": 1e-3},
    ),
}


def options(layout):
    return {"engine": "megatron"} | {f"engine.{key}": value for key, value in layout.items()}


@contextmanager
def started(folder, layout=None, optim=OptimConfig(), device=Cpu(), dtype=torch.float32, lora_rank=0, **setup):  # noqa: B008
    with closing(MegatronEngine(**layout or {})) as engine:
        engine.layout = engine.start(
            EngineSetup(ModelConfig(str(folder), lora_rank=lora_rank), device, dtype, optim, **setup)
        )
        yield engine


def joined(buckets):
    return {name: tensor.cpu().clone() for bucket in buckets for name, tensor in bucket.items()}


def compare_replayed_in_bf16(folder, device):
    """Rounding sends some tokens to other experts, so the suite must allow errors that could hide a wrong term."""
    oracle, rows = Oracle(folder), rows_of(groups := ragged_groups())
    for row in rows:
        row.experts, row.weight = oracle.experts(row.ids).short().numpy(), 1.0
    (-oracle.score(trajectories_of(groups))[0].sum()).backward()
    with started(folder, device=device, dtype=torch.bfloat16, routing_replay=True) as engine:
        engine.forward_backward([collate(rows[:5]), collate(rows[5:])], Objective(CrossEntropy()))
        assert_tensors_agree(joined(engine.gradients(2**20)), oracle.gradients(), 0.04)


def stored(folder):
    return {name: tensor.clone() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(folder, tensors=None, **config):
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def with_predictors(folder, layers=2, depth=1, architecture="deepseek_v3"):
    """A DeepSeek-V3 or GLM-4.5 whose files have multi-token layers, laid out as the published model's are."""
    settings = TEXT_MODELS.get(architecture, {})
    tensors = stored(tiny_model(folder, architecture, num_hidden_layers=layers + depth, **settings))
    draw = torch.Generator().manual_seed(0)
    for prefix in (f"model.layers.{layer}." for layer in range(layers, layers + depth)):
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{prefix}{norm}.weight"] = 1 + 0.1 * torch.randn(64, generator=draw)
        tensors[f"{prefix}eh_proj.weight"] = 0.1 * torch.randn(64, 128, generator=draw)
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    rewrite(folder, tensors, num_hidden_layers=layers, num_nextn_predict_layers=depth)
    return rewrite(
        folder, **({"num_mtp_layers": depth} if "num_mtp_layers" in (folder / "config.json").read_text() else {})
    )


_HYBRID = {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
_ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
TEXT_MODELS = {
    "qwen3_5_text": _HYBRID | {"intermediate_size": 96, "tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID | _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 48},
    "glm4_moe": {
        **_ROUTED,
        "intermediate_size": 96,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "n_routed_experts": 8,
        "n_group": 2,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 2.5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
}


def fused(tensors):
    """With each layer's experts stacked in two tensors, as Qwen3.5's mixtures are released."""
    single = {name for name in tensors if re.search(r"\.experts\.\d", name)}
    result = {name: tensor for name, tensor in tensors.items() if name not in single}
    for prefix in {name.partition(".experts.")[0] + ".experts." for name in single}:
        count = sum(name.startswith(prefix) for name in single) // 3
        gate, up, down = (
            torch.stack([tensors[f"{prefix}{expert}.{part}_proj.weight"] for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        result |= {f"{prefix}gate_up_proj": torch.cat([gate, up], 1), f"{prefix}down_proj": down}
    return result


def as_released(folder, architecture, seed=0):
    """Qwen3.5's multimodal types have a vision tower, `mtp.*` and fused experts. The others have none."""
    if architecture in TEXT_MODELS:
        tensors = stored(tiny_model(folder, architecture, seed, **TEXT_MODELS[architecture]))
    else:
        tensors = fused(stored(tiny_vision_model(folder, architecture, seed)))
        tensors["mtp.fc.weight"] = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
        rewrite(folder, tie_word_embeddings=architecture == "qwen3_5")
        if architecture == "qwen3_5":
            del tensors["lm_head.weight"]
    for name in tensors:
        if name.endswith("A_log"):  # States that fade slowly show what crosses a chunk or leaks between sequences.
            tensors[name] = torch.linspace(-5, -1, len(tensors[name]))
    return rewrite(folder, tensors)
