"""Today's families in each engine's own model classes. No forward pass runs, since a CPU lacks their kernels."""

import json
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from engines import ATTENTION_AND_MLP, ENGINES, OPTIONS, python_of
from families import FAMILIES
from safetensors.torch import load_file, save_file

from rlcore.builtin.devices import Cpu
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import EngineSetup, RolloutSetup
from rlcore.model import Model
from rlcore.runtime.collectives import loopback_settings
from rlcore.servers.inside import weight_receiver
from rlcore.servers.process import environment_for
from rlcore.servers.transports import flatten
from rlcore.testing import tiny_model
from rlcore.testing.vision import tiny_vision_model
from rlcore_fsdp.engine import FsdpEngine

pytestmark = pytest.mark.backend

MULTIMODAL = ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3"]
# What the engines need of each family's config beside our usual settings.
TEXT = {
    "qwen3_next": {"head_dim": 32, "moe_intermediate_size": 64},
    "nemotron_h": {"head_dim": 32, "moe_intermediate_size": 64},
    "lfm2": {"conv_dim": 64, "block_dim": 64},
    "gpt_oss": {"head_dim": 32},
    "gemma4_text": {"head_dim": 32},
    "glm4_moe": {"head_dim": 32, "moe_intermediate_size": 64},
}
# With model.lora_targets. On a CPU, vLLM builds no model that has both experts and adapters.
ADAPTED = {
    "vllm": {family: [] for family in ("gemma3", "mistral3", "nemotron_h", "lfm2", "gemma4_text")},
    "sglang": {
        **{family: [] for family in ("gemma3", "gpt_oss", "glm4_moe")},
        "qwen3_5_moe": ATTENTION_AND_MLP,
        "qwen3_next": ["o_proj"],
        "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"],
        "lfm2": ["q_proj", "k_proj", "v_proj"],
        "gemma4_text": ["o_proj", "gate_proj", "up_proj", "down_proj"],
    },
}
# SGLang has these and the files do not: keys of layers that share another's, and a part of a tower that gets no images.
UNUSED = {"gemma4_text": r"layers\.[23]\.self_attn\.(qkv_proj|k_norm)", "gemma4": r"vision_tower.*layer_scalar"}


def write_model(folder, family, engine):
    if family in TEXT:
        settings = FAMILIES[family] | TEXT[family]
        if (engine, family) == ("vllm", "nemotron_h"):  # it refuses experts without a gate on a CPU
            settings["layers_block_type"] = ["linear_attention", "mlp", "full_attention", "mlp"]
        return tiny_model(folder, family, **settings)
    file = tiny_vision_model(folder, family) / "model.safetensors"
    if family == "gemma3":  # as it is released, which is the only layout that the engines load
        tensors = load_file(file).items()
        released = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in tensors}
        save_file(released, file, {"format": "pt"})
    return folder


def stream_of(model):
    with closing(FsdpEngine()) as policy:
        policy.start(EngineSetup(model.settings, Cpu(), torch.float32, OptimConfig()))
        return {name: tensor.clone() for name, tensor in flatten(policy.weights(2**20))}


def job(engine, model, folder, synced, streams=(), adapter=None):
    """A start with the plugin's own flags, and what follows it."""
    options = OPTIONS[engine]
    if engine == "sglang" and model.config.model_type.startswith(("gemma4", "gpt_oss")):
        options = options | {"attention_backend": "triton"}  # it refuses ours for them
    rollout = ENGINES[engine](options=options)
    rollout.setup = RolloutSetup(model, Cpu(), torch.float32, synced=synced)
    folder.mkdir()
    words, environment = rollout.command(8000, "key", folder)
    start = {"class": model.config.architectures[0], "words": words[2:], "environment": environment}
    return start | {"streams": streams, "adapter": adapter, "result": folder / "held.pt"}


@pytest.fixture(scope="module")
def root(engine, tmp_path_factory):
    """For each family, what the engine's model holds after a start from files, after two syncs, and with an adapter."""
    root, jobs = tmp_path_factory.mktemp(engine), []
    for family in [*MULTIMODAL, *TEXT]:
        folder = root / family
        model = Model.open(ModelConfig(path := str(write_model(folder / "model", family, engine))))
        stream, streams = stream_of(model), [folder / "earlier.pt", folder / "stream.pt"]
        torch.save({name: tensor + 1 for name, tensor in stream.items()}, streams[0])
        torch.save(stream, streams[1])
        jobs += [job(engine, model, folder / "cold", False), job(engine, model, folder / "synced", True, streams)]
        if family in ADAPTED[engine]:
            model = Model.open(ModelConfig(path, lora_rank=8, lora_alpha=8, lora_targets=ADAPTED[engine][family]))
            model.save_config(folder / "adapter")
            factors = {name: torch.randn_like(tensor) for name, tensor in stream_of(model).items()}
            save_file(factors, folder / "adapter/adapter_model.safetensors")
            jobs.append(job(engine, model, folder / "adapted", True, adapter=folder / "adapter"))
    (root / "jobs.json").write_text(json.dumps(jobs, default=str))
    python, script = python_of(engine), Path(__file__).with_name("loaders") / f"in_{engine}.py"
    environment = environment_for(python) | jobs[0]["environment"] | loopback_settings()
    environment["PYTHONPATH"] = f"{ENGINES[engine].inside}:{Path(weight_receiver.__file__).parent}"
    answer = subprocess.run([python, script, root / "jobs.json"], capture_output=True, text=True, env=environment)
    assert answer.returncode == 0, answer.stderr
    return root


def held(folder):
    tensors = torch.load(folder / "held.pt")
    assert isinstance(tensors, dict), tensors
    return tensors


def missing(sent, tensors):
    """By value, since the engines rename, fuse and transpose. They keep A_log as A, and SGLang keeps sinks in bf16."""
    values = torch.cat([tensor.flatten() for tensor in tensors.values()]).unique()

    def is_held(tensor):
        places = torch.searchsorted(values, tensor.contiguous()).clamp(max=len(values) - 1)
        return values[places].equal(tensor)

    return [name for name, t in sent.items() if not any(map(is_held, (t, -t.exp(), t.bfloat16().float())))]


@pytest.mark.parametrize("family", [*MULTIMODAL, *TEXT])
def test_sync_in_single_tensors_gives_the_model_that_the_files_give(engine, root, family):
    cold, synced = held(root / family / "cold"), held(root / family / "synced")
    assert missing(torch.load(root / family / "stream.pt"), synced) == []
    assert cold.keys() == synced.keys()
    unused = UNUSED.get(family) if engine == "sglang" else None
    compared = [name for name in cold if not (unused and re.search(unused, name))]
    assert [name for name in compared if not cold[name].equal(synced[name])] == []


def test_every_factor_of_an_adapter_reaches_a_layer(engine, root):
    for family in ADAPTED[engine]:
        factors = load_file(root / family / "adapter/adapter_model.safetensors")
        assert factors
        assert missing(factors, held(root / family / "adapted")) == [], family
