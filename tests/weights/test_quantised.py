"""Quantised files give the weights that transformers and bitsandbytes dequantise them to, or are refused."""

import json

import bitsandbytes
import pytest
import scenarios
import torch
from peft import PeftModel
from quantised import compare_under_lora, quantised_model, rewrite, to_fp8
from runs import as_arguments
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import rlcore
from rlcore import UsageError
from rlcore.checkpoints.exporting import export
from rlcore.cli import main
from rlcore.testing import tiny_model
from rlcore.testing.oracle import Oracle, assert_tensors_agree
from rlcore.weights import read_weights
from rlcore_fsdp.engine import FsdpEngine

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
UP = "model.layers.0.mlp.up_proj.weight"
EXPERTS = "model.layers.0.mlp.experts.down_proj"


def whole(tensors):
    return {name: tensor.copy_to(torch.empty(tensor.shape, dtype=tensor.dtype)) for name, tensor in tensors.items()}


def read_back(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    (tensor,) = read_weights(str(folder)).values()
    return tensor


def assert_any_rows_equal(stored, expected):
    assert (stored.shape, stored.dtype) == (expected.shape, expected.dtype)
    for start, stop in [(0, len(expected)), (0, 1), (1, 2), (len(expected) // 2, len(expected))]:
        torch.testing.assert_close(stored.rows(start, stop), expected[start:stop], atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [("fp8", "qwen3"), ("fp8", "qwen3_moe"), ("mxfp4", "gpt_oss"), ("nf4", "llama"), ("fp4", "gpt2")],
)
def test_a_model_reads_as_transformers_dequantises_it(tmp_path, kind, architecture):
    folder, oracle = quantised_model(tmp_path, kind, architecture)
    assert_tensors_agree(whole(read_weights(str(folder))), oracle.weights(), 1e-7)


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.float8_e8m0fnu])
def test_fp8_with_partial_blocks_and_any_kind_of_scale(tmp_path, stack, dtype):
    weight = (100 * torch.randn(*stack, 48, 96)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.rand(*stack, 3, 3)
    scales = (120 + 8 * scales if dtype == torch.uint8 else scales).to(dtype)
    expected = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)[..., :40, :70]
    tensors = {"a.weight": weight[..., :40, :70].contiguous(), "a.weight_scale_inv": scales}
    assert_any_rows_equal(read_back(tmp_path, tensors | {"a.input_scale": torch.ones(())}, FP8), expected)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "block", "storage"),
    [((301, 67), torch.float32, 64, torch.uint8), ((300, 134), torch.bfloat16, 128, torch.bfloat16)],
)
def test_4bit_rows_that_begin_inside_a_byte_or_a_block(tmp_path, kind, nested, shape, dtype, block, storage):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    options = {"blocksize": block, "compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
    packed, state = bitsandbytes.functional.quantize_4bit(weight, **options)
    tensors = {"a.weight": packed} | {f"a.weight.{key}": part for key, part in state.as_dict(packed=True).items()}
    stored = read_back(tmp_path, tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True})
    with torch.compiler.set_stance("force_eager"):  # For odd shapes, bitsandbytes would compile a kernel.
        assert_any_rows_equal(stored, bitsandbytes.functional.dequantize_4bit(packed, state))


@pytest.mark.parametrize(
    ("kind", "architecture"), [("fp8", "qwen3"), ("fp8", "qwen3_moe"), ("mxfp4", "gpt_oss"), ("nf4", "llama")]
)
def test_logprobs_and_lora_gradients(tmp_path, kind, architecture):
    compare_under_lora(FsdpEngine(), *quantised_model(tmp_path, kind, architecture))


def test_pickled_files_are_dequantised_too(tmp_path):
    folder, oracle = quantised_model(tmp_path, "fp4", "llama")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_tensors_agree(whole(read_weights(str(folder))), oracle.weights(), 1e-7)


def test_grpo_with_a_reference_saves_a_full_precision_model(tmp_path):
    folder, oracle = quantised_model(tmp_path, "mxfp4", "gpt_oss")
    changes = {"model.path": str(folder), "algorithm.kl_coef": 0.1, "optim.lr": 0, "trainer.total_steps": 1}
    saved = rlcore.run("grpo", scenarios.grpo(tmp_path) | changes).model_path
    assert "quantization_config" not in (saved / "config.json").read_text()
    assert_tensors_agree(load_file(saved / "model.safetensors"), oracle.weights(), 0)
    assert_tensors_agree(Oracle(saved).weights(), oracle.weights(), 0)


def test_an_adapter_merges_into_its_quantised_base_and_no_other(tmp_path):
    folder, oracle = quantised_model(tmp_path, "nf4", "llama")
    changes = {"model.path": str(folder), "model.lora_rank": 4, "trainer.total_steps": 2}
    adapter = rlcore.run("sft", scenarios.sft(tmp_path) | changes).model_path
    merged = export(adapter, tmp_path / "merged", merge=True)
    oracle.model = PeftModel.from_pretrained(oracle.model, adapter).merge_and_unload()
    assert "quantization_config" not in (merged / "config.json").read_text()
    assert_tensors_agree(load_file(merged / "model.safetensors"), oracle.weights(), 1e-6)
    with pytest.raises(UsageError, match="other weights"):
        export(adapter, tmp_path / "wrong", merge=True, base=str(tmp_path / "plain"))


def test_only_what_the_files_keep_wide_is_saved_wide(tmp_path):
    def as_released(tensors):
        to_fp8(tensors)
        narrow = [name for name in tensors if "embed" in name or "layernorm" in name]
        tensors |= {name: tensors[name].bfloat16() for name in narrow}

    settings = scenarios.sft(tmp_path, intermediate_size=512) | {"model.dtype": "bfloat16", "trainer.total_steps": 1}
    folder = rewrite(tmp_path / "base", as_released, quantization_config=FP8)
    for saved in (export(folder, tmp_path / "copy"), rlcore.run("sft", settings).model_path):
        tensors = load_file(saved / "model.safetensors")
        assert [name for name in tensors if tensors[name].dtype != torch.bfloat16] == ["model.norm.weight"]
        assert "quantization_config" not in (saved / "config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "per-tensor FP8"),
        (FP8 | {"expert_dtype": "fp4"}, "FP8 with FP4 experts"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, "bitsandbytes 8-bit"),
    ],
)
def test_other_formats_are_named(tmp_path, settings, name):
    with pytest.raises(UsageError, match=f"is quantised as {name}, which rlcore cannot load. Use the model's full"):
        read_back(tmp_path, {"a.weight": torch.ones(2)}, settings)


@pytest.mark.parametrize(
    ("kind", "architecture", "parts"),
    [
        ("fp8", "llama", [UP, f"{UP}_scale_inv"]),
        ("mxfp4", "gpt_oss", [f"{EXPERTS}_blocks", f"{EXPERTS}_scales"]),
        ("nf4", "llama", [UP, f"{UP}.absmax", f"{UP}.nested_absmax", f"{UP}.quant_state.bitsandbytes__nf4"]),
    ],
)
def test_missing_or_misshapen_parts_are_refused(tmp_path, kind, architecture, parts):
    folder, _ = quantised_model(tmp_path, kind, architecture)
    intact = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for part in parts:
        without = {name: tensor for name, tensor in intact.items() if name != part}
        for tensors in (without, without | {part: intact[part][: len(intact[part]) // 2]}):
            save_file(tensors, folder / "model.safetensors")
            with pytest.raises(UsageError, match=r"is quantised as .*, but model\.layers\.0\.mlp.* Fetch it again"):
                read_weights(str(folder))
    save_file(intact, folder / "model.safetensors")
    with pytest.raises(UsageError, match="has no quantization_config"):
        read_weights(str(rewrite(folder, quantization_config=None)))


def test_check_and_run_refuse_alike_for_any_role(tmp_path, capsys):
    words = [*as_arguments(scenarios.grpo(tmp_path)), "algorithm.kl_coef=0.1"]
    awq = rewrite(tiny_model(tmp_path / "awq"), quantization_config={"quant_method": "awq"})
    damaged = rewrite(tiny_model(tmp_path / "damaged"), to_fp8, quantization_config=FP8)
    rewrite(damaged, lambda tensors: tensors.pop(f"{UP}_scale_inv"))
    for key, folder, cause in [("reference.path", awq, "as AWQ"), ("model.path", damaged, "_scale_inv is missing")]:
        errors = set()
        for command in ("check", "run"):
            assert main([command, "grpo", *words, f"{key}={folder}"]) == 2
            errors.add(capsys.readouterr().err.partition("error: ")[2])
        (error,) = errors
        assert error.startswith(key) and cause in error


@pytest.mark.parametrize(("recipe", "rank"), [("grpo", 0), ("grpo", 4), ("sft", 0)])
def test_a_server_that_follows_the_trainer_is_refused(tmp_path, recipe, rank):
    settings = getattr(scenarios, recipe)(tmp_path) | {"rollout": "vllm", "model.lora_rank": rank}
    if recipe == "sft":  # It samples only to validate.
        (tmp_path / "val.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "2"}))
        settings |= {"reward.function": "exact", "data.val_files": str(tmp_path / "val.jsonl")}
    rewrite(tmp_path / "base", to_fp8, quantization_config=FP8)
    with pytest.raises(UsageError, match="a server would not hold the trainer's weights"):
        rlcore.run(recipe, settings)
