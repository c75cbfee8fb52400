"""A saved model has the tensors, names and side files of the one that went in. Adapters load and merge."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
from families import FAMILIES
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import rlcore
from rlcore.checkpoints.exporting import export
from rlcore.testing import tiny_model
from rlcore.testing.vision import tiny_vision_model

ROWS = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(4)]
IDS = torch.arange(2, 40)[None]


def train(model, folder, recipe="sft", **more):
    settings = {"model.path": model, "data.train_files": ROWS, "data.train_batch_size": 2, "optim.lr": 0.01}
    settings |= {"trainer.total_steps": 2, "trainer.save_freq": 2, "trainer.output_dir": folder}
    return rlcore.run(recipe, settings | {key.replace("__", "."): value for key, value in more.items()})


def tensors(folder):
    return {name: t.clone() for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def rewrite(folder, change):
    save_file(changed := change(tensors(folder)), folder / "model.safetensors", {"format": "pt"})
    return changed


def as_named(folder):
    """The class that its config names, with every weight found."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def saved_forms(run):
    return [run / "model", export(run / "checkpoints/step_2", run.parent / "exported")]


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_multimodal_model_that_trains_on_text_keeps_its_towers_and_side_files(tmp_path, architecture):
    base = tiny_vision_model(tmp_path / "base", architecture)
    (base / "LICENSE").write_text("Use it well.")
    (base / "rows.jsonl").write_text("private")
    train(base, tmp_path / "run")
    before = tensors(base)
    for saved in saved_forms(tmp_path / "run"):
        assert {file.name for file in saved.iterdir()} == {file.name for file in base.iterdir()} - {"rows.jsonl"}
        assert (saved / "processor_config.json").read_bytes() == (base / "processor_config.json").read_bytes()
        after = tensors(saved)
        assert after.keys() == before.keys()
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        assert changed
        assert all("language_model" in name or "lm_head" in name for name in changed)


def test_text_needs_no_processor_and_another_family_trains_only_on_text(tmp_path):
    base = tiny_model(tmp_path / "base")
    text = transformers.AutoConfig.from_pretrained(base)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision | {"image_size": 32}, image_token_id=257)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(base)
    assert train(base, tmp_path / "run").metrics[0]["grad_norm"] > 0
    assert tensors(tmp_path / "run/model").keys() == tensors(base).keys()
    with pytest.raises(rlcore.UsageError, match="type llava trains only on text"):
        train(base, tmp_path / "other", data__train_files=[ROWS[0] | {"images": ["cat.png"]}] * 2)


@pytest.mark.parametrize("checkpoint", ["dcp", "hf"])
def test_multi_token_layers_are_carried_and_a_tied_copy_is_trained(tmp_path, checkpoint):
    base = tiny_model(tmp_path / "base", "glm4_moe", **FAMILIES["glm4_moe"], tie_word_embeddings=True)
    extra = {"model.layers.2.eh_proj.weight": torch.randn(64, 128), "mtp.norm.weight": torch.randn(64)}
    before = rewrite(base, lambda own: own | extra | {"lm_head.weight": own["model.embed_tokens.weight"].clone()})
    options = {"checkpoint": checkpoint, "checkpoint__save_contents": ["model", "extra"]}
    train(base, tmp_path / "run", trainer__stop_after_step=1, **options)
    train(base, tmp_path / "run", **options)
    for saved in saved_forms(tmp_path / "run"):
        after = tensors(saved)
        assert after.keys() == before.keys()
        assert all(torch.equal(after[name], tensor) for name, tensor in extra.items())
        assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])
        assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])


def older_names(own):
    return {name.removeprefix("transformer."): tensor for name, tensor in own.items()} | {
        "h.0.attn.bias": torch.ones(4)
    }


def fused_experts(own):
    experts = "model.layers.{}.mlp.experts"
    for prefix in map(experts.format, range(2)):
        gate, up, down = ([own.pop(f"{prefix}.{i}.{k}_proj.weight") for i in range(4)] for k in ("gate", "up", "down"))
        own[f"{prefix}.gate_up_proj"] = torch.cat([torch.stack(gate), torch.stack(up)], 1)
        own[f"{prefix}.down_proj"] = torch.stack(down)
    return own


def mostly_bfloat16(own):
    return {name: tensor if "A_log" in name else tensor.bfloat16() for name, tensor in own.items()}


@pytest.mark.parametrize(
    ("architecture", "change", "more"),
    [
        ("gpt2", older_names, {}),
        ("qwen3_moe", fused_experts, {}),
        ("qwen3_5_text", mostly_bfloat16, {"model__dtype": "bfloat16"}),
        ("qwen3_5_text", mostly_bfloat16, {"model__dtype": "bfloat16", "engine__param_offload": True}),
    ],
)
def test_files_come_back_as_they_were_at_a_rate_of_zero(tmp_path, architecture, change, more):
    before = rewrite(base := tiny_model(tmp_path / "base", architecture, **FAMILIES.get(architecture, {})), change)
    train(base, tmp_path / "run", optim__lr=0, **more)
    for saved in saved_forms(tmp_path / "run"):
        torch.testing.assert_close(tensors(saved), before, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3", "gemma4", "nemotron_h", "gpt_oss"])
def test_adapter_loads_with_peft_onto_the_named_class_and_merges(tmp_path, architecture):
    if architecture in FAMILIES:
        base = tiny_model(tmp_path / "base", architecture, **FAMILIES[architecture])
    else:
        base = tiny_vision_model(tmp_path / "base", architecture)
    validation = {"data__val_files": ROWS[:1], "data__val_overlap": "keep", "trainer__test_freq": 2}
    result = train(base, tmp_path / "run", model__lora_rank=4, **validation)
    adapted = PeftModel.from_pretrained(as_named(base), tmp_path / "run/model")
    assert (logits(adapted) - logits(as_named(base))).abs().max() > 0.1
    automatic = AutoPeftModel if architecture == "qwen3_5" else AutoPeftModelForCausalLM
    assert torch.equal(logits(automatic.from_pretrained(tmp_path / "run/model")), logits(adapted))

    merged = export(tmp_path / "run", tmp_path / "merged", merge=True)
    assert tensors(merged).keys() == tensors(base).keys()
    assert {file.name for file in merged.iterdir()} == {file.name for file in base.iterdir()}
    torch.testing.assert_close(logits(as_named(merged)), logits(adapted), atol=1e-4, rtol=1e-4)
    again = train(merged, tmp_path / "again", optim__lr=0, **validation)  # so these are the trained logits too
    assert again.metrics[-1]["val/loss"] == pytest.approx(result.metrics[-1]["val/loss"], 1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])  # tied and untied
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head", "v_proj"], "use_rslora": True, "bias": "all"},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_merge_of_pefts_own_adapter_has_pefts_logits(tmp_path, architecture, settings):
    adapted = get_peft_model(as_named(tiny_model(tmp_path / "base", architecture)), LoraConfig(r=4, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = export(tmp_path / "adapter", tmp_path / "merged", merge=True)
    torch.testing.assert_close(logits(as_named(merged)), logits(adapted), atol=1e-4, rtol=1e-4)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Runs of format version 1 that took multimodal models for models of text, at step 1 of 3."""
    with tarfile.open(Path(__file__).with_name("version_1_multimodal.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("run", ["qwen3_5_full", "qwen3_5_lora", "gemma3_lora"])
def test_checkpoint_of_a_text_tower_goes_on_and_is_then_saved_whole(released, run):
    base, merging = (
        Path(run.rpartition("_")[0]),
        {"merge": True, "base": run.rpartition("_")[0]} if "lora" in run else {},
    )
    assert tensors(export(run, "before", **merging)).keys() <= tensors(base).keys()
    found = [[line["loss"], line["grad_norm"]] for line in rlcore.run(f"{run}/config.yaml").metrics]
    expected = json.loads(Path("expected.json").read_text())[run]
    assert found == [pytest.approx(line, 1e-3) for line in expected]
    assert tensors(export(run, "after", **merging)).keys() == tensors(base).keys()


def test_model_that_was_saved_without_its_vision_tower_trains_on_text(released):
    assert train("qwen3_5_saved", "run").metrics[0]["grad_norm"] > 0
    assert tensors("run/model").keys() == tensors("qwen3_5_saved").keys() < tensors("qwen3_5").keys()
