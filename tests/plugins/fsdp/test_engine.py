import gc
import json
import logging
import weakref
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlcore
from rlcore import testing
from rlcore.builtin.devices import Cpu
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import EngineSetup
from rlcore_fsdp.engine import FsdpEngine


class TestEngine(testing.EngineSuite):
    component = FsdpEngine()

    def test_packs(self, each_model):
        assert start(each_model).shares_prefixes


class TestRecomputing(testing.EngineSuite):
    component = FsdpEngine(activation_checkpointing=True)
    architectures = {"gemma3_text": {}}


class TestBfloat16(testing.EngineSuite):
    component = FsdpEngine()
    architectures = {"qwen3": {}}
    dtype = torch.bfloat16

    def test_updates_below_bf16s_precision_add_up(self, model):
        with self.started(model, OptimConfig()) as engine:
            norm = engine.transformer.model.model.norm.weight
            before = norm.detach().clone()
            for _ in range(40):
                norm.sum().backward()
                engine.step(5e-4)  # bf16 has steps of 4e-3 or 8e-3 near 1
            torch.testing.assert_close(norm.detach(), before - 0.02, atol=8e-3, rtol=0)

    def test_weights_are_freed_with_the_engine(self, model):
        with self.started(model, OptimConfig()) as engine:
            held = [
                weakref.ref(each) for each in (*engine.transformer.model.parameters(), *engine.state().model.values())
            ]
        gc.collect()
        gc.collect()  # a parameter's hook, with its master, goes only with the parameter
        assert not [each for each in held if each() is not None]


def start(folder, engine=None):
    return (engine or FsdpEngine()).start(EngineSetup(ModelConfig(str(folder)), Cpu(), torch.float32, OptimConfig()))


def test_missing_weight_is_named(tmp_path):
    file = testing.tiny_model(tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items() if name != "model.norm.weight"}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(rlcore.UsageError, match=r"model\.norm\.weight"):
        start(tmp_path)


def test_model_is_packed_though_its_trial_starts_with_a_token_of_zeros(tmp_path):
    file = testing.tiny_model(tmp_path, vocab_size=16) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.embed_tokens.weight"][14] = 0
    save_file(weights, file, {"format": "pt"})
    assert start(tmp_path).shares_prefixes


def test_probe_finds_a_recurrence_that_the_config_does_not_declare(tmp_path, caplog, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x + 1e-6 * x.cumsum(1)))
    with caplog.at_level(logging.WARNING):
        assert not start(testing.tiny_model(tmp_path)).shares_prefixes
    assert "padded path" in caplog.text
    assert "mixes neighbouring tokens" in caplog.text


def test_rotary_embedding_that_depends_on_length_is_not_packed(tmp_path):
    file = testing.tiny_model(tmp_path) / "config.json"
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_parameters": rope}))
    assert not start(tmp_path).shares_prefixes


class TestOffloaded(testing.EngineSuite):
    """Through FSDP, in a group of one."""

    component = FsdpEngine(param_offload=True)
    architectures = {"deepseek_v3": {}, "gpt2": {}}


def test_router_stays_in_fp32_when_sharded(tmp_path):
    folder, streams = testing.tiny_model(tmp_path, "deepseek_v3"), []
    for engine in (FsdpEngine(), FsdpEngine(param_offload=True)):
        with closing(engine):
            engine.start(EngineSetup(ModelConfig(str(folder)), Cpu(), torch.bfloat16, OptimConfig()))
            streams.append(next(engine.weights(2**30)))
    torch.testing.assert_close(*streams, atol=0, rtol=0)


def test_files_in_an_older_layout_load_too(tmp_path):
    """GPT-2's own leave the first part of each name out."""
    file = testing.tiny_model(tmp_path, "gpt2") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name.removeprefix("transformer."): t for name, t in weights.items()}, file, {"format": "pt"})
    start(tmp_path, engine := FsdpEngine())
    found = {f"transformer.{name.removeprefix('transformer.')}": t for name, t in next(engine.weights(2**30)).items()}
    torch.testing.assert_close(found, weights, atol=0, rtol=0)


@pytest.mark.parametrize("shards", [1, 2])
def test_value_head_is_read_from_torchs_own_files_too(tmp_path, shards):
    """As many reward models are stored, from which a critic may start."""
    file = testing.tiny_model(tmp_path) / "model.safetensors"
    head = {"score.weight": torch.arange(64.0)[None], "score.bias": torch.ones(1)}
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()} | head
    file.unlink()
    names = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-0000{n}-of-00002.bin" for n in "12"]
    places = {name: names[index % shards] for index, name in enumerate(weights)}
    for each in names:
        torch.save({name: tensor for name, tensor in weights.items() if places[name] == each}, tmp_path / each)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    with closing(FsdpEngine()) as engine:
        engine.start(EngineSetup(ModelConfig(str(tmp_path)), Cpu(), torch.float32, OptimConfig(), value_head=True))
        found = next(engine.weights(2**30))
    torch.testing.assert_close({name: found[name] for name in head}, head, atol=0, rtol=0)
