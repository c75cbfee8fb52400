"""Tiny quantised models, each with what transformers and bitsandbytes dequantise it to."""

import json
from contextlib import closing

import torch
from families import FAMILIES
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from rlcore.batches import collate, rows_of
from rlcore.builtin.devices import Cpu
from rlcore.builtin.losses import CrossEntropy
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import EngineSetup
from rlcore.objective import Objective
from rlcore.testing import tiny_model
from rlcore.testing.base import ragged_groups, trajectories_of
from rlcore.testing.oracle import Oracle, assert_tensors_agree

BLOCK = (16, 32)


def rewrite(folder, change=None, **config):
    if change:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def to_fp8(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[name].unflatten(1, (-1, BLOCK[1])).unflatten(0, (-1, BLOCK[0]))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()


def to_mxfp4(tensors):
    """Any bytes are valid MXFP4, and random ones have every code in both halves."""
    draw = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), **draw)
        tensors[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), **draw)


def quantised_model(folder, kind, architecture):
    """Write a quantised folder, and return it with an Oracle that holds transformers' dequantised model."""
    plain = tiny_model(folder / "plain", architecture, **FAMILIES.get(architecture, {}))
    oracle = Oracle(plain)
    folder = tiny_model(folder / kind, architecture, **FAMILIES.get(architecture, {}))

    def load(path, **options):
        return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager", **options)

    if kind == "fp8":
        rewrite(folder, to_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
        model = load(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    elif kind == "mxfp4":
        rewrite(folder, to_mxfp4, quantization_config={"quant_method": "mxfp4"})
        model = load(folder, quantization_config=Mxfp4Config(dequantize=True))
    else:
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
        model = load(plain, quantization_config=settings, device_map="cpu")
        model.save_pretrained(folder)
        model = model.dequantize(torch.float32)
    state = model.state_dict()
    if architecture == "gpt2":  # Its Conv1D layers have become linear ones.
        state = {name: tensor.T if ".c_" in name and tensor.ndim == 2 else tensor for name, tensor in state.items()}
    oracle.model.load_state_dict(state)
    return folder, oracle


def joined(buckets):
    return {name: tensor.clone() for bucket in buckets for name, tensor in bucket.items()}


def compare_under_lora(engine, folder, oracle):
    """After a step that makes both factors non-zero, log-probabilities and gradients must be the oracle's."""
    rows = rows_of(groups := ragged_groups())
    for row in rows:
        row.weight = 1.0
    with closing(engine):
        settings = ModelConfig(str(folder), lora_rank=4, lora_alpha=8)
        engine.start(EngineSetup(settings, Cpu(), torch.float32, OptimConfig()))
        engine.forward_backward([collate(rows)], Objective(CrossEntropy()))
        engine.step(0.01)
        adapter = joined(engine.weights(2**20))
        (output,) = engine.forward([collate(rows)])
        engine.forward_backward([collate(rows)], Objective(CrossEntropy()))
        gradients = joined(engine.gradients(2**20))
    oracle.merge(adapter, 2.0)
    logprobs = oracle.score(trajectories_of(groups))[0]
    (-logprobs.sum()).backward()
    expected = {}
    for down in [name for name in adapter if ".lora_A." in name]:
        up = down.replace(".lora_A.", ".lora_B.")
        whole = oracle.model.get_parameter(down.removeprefix("base_model.model.").replace(".lora_A.", ".")).grad
        expected |= {down: 2.0 * adapter[up].T @ whole, up: 2.0 * whole @ adapter[down].T}
    torch.testing.assert_close(output["logprobs"], logprobs.detach(), atol=1e-4, rtol=0)
    assert_tensors_agree(gradients, expected, 1e-4)
