"""Reading Hugging Face folders, and what is refused."""

import gc
import weakref
from contextlib import closing
from pathlib import Path

import pytest
import scenarios
import torch
import torch.distributed as dist
from megatron_cases import EP, PP, TP, joined, rewrite, started, stored, with_predictors
from megatron_ranks import on_ranks, run_on_ranks
from quantised import compare_under_lora, quantised_model
from runs import lines

import rlcore
from rlcore import UsageError
from rlcore.batches import collate, rows_of
from rlcore.builtin.devices import Cpu
from rlcore.checkpoints.exporting import export
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import EngineSetup
from rlcore.testing import tiny_model
from rlcore.testing.base import ragged_groups, trajectories_of
from rlcore.testing.oracle import Oracle, assert_tensors_agree
from rlcore.weights.storage import Folder
from rlcore_megatron.engine import MegatronEngine

pytestmark = pytest.mark.backend

NORM, UP = "model.layers.1.input_layernorm.weight", "model.layers.0.mlp.up_proj.weight"


def refused(folder, words, layout=None, **setup):
    with pytest.raises(UsageError, match=words), started(folder, layout, **setup):
        pass
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks {NORM}"),
        (
            lambda tensors: tensors.update({"model.layers.2.mlp.up_proj.weight": torch.ones(2)}),
            "no place, first model.layers.2",
        ),
        (lambda tensors: tensors.update({UP: torch.ones(95, 64)}), rf"{UP} of shape \(95, 64\)"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}), "is quantised"),
    ],
)
def test_missing_unmapped_or_misshapen_tensor_is_named(tmp_path, change, words):
    change(tensors := stored(tiny_model(tmp_path)))
    refused(rewrite(tmp_path, tensors), words)


@pytest.mark.parametrize(
    ("architecture", "settings", "layout", "words"),
    [
        ("gpt2", {}, {}, "no table for gpt2"),
        ("llama", {"hidden_act": "gelu"}, {}, "the activation gelu"),
        ("llama", {"attention_bias": True}, {}, "no place"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, {}, "sliding windows"),
        ("llama", {}, {TP: 2}, "must divide the number of workers, which is 1"),
        ("llama", {}, {"layers_per_stage": [3]}, "2 layers cannot fill"),
        ("llama", {}, {"fp8": "hybrid"}, "need transformer-engine"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, architecture, settings, layout, words):
    refused(tiny_model(tmp_path, architecture, **settings), words, layout)


@pytest.mark.parametrize(
    ("layout", "words"), [({TP: 4}, "model's 2 key-value heads"), ({EP: 2}, "needs a model with experts")]
)
def test_layout_that_does_not_fit_the_model_is_refused(tmp_path, layout, words):
    def attempt(folder):
        with pytest.raises(UsageError) as error, started(folder, layout):
            pass
        return str(error.value)

    assert all(words in message for message in on_ranks(4, attempt, tiny_model(tmp_path)))


def test_block_fp8_is_dequantised_and_unused_layers_are_carried(tmp_path):
    plain, narrow = stored(with_predictors(tmp_path)), {}
    for name in [name for name in plain if "_proj" in name and "eh_proj" not in name]:
        narrow[name] = torch.empty(plain[name].shape, dtype=torch.float8_e4m3fn)
        scales = narrow[f"{name}_scale_inv"] = torch.empty(-(-len(plain[name]) // 20), -(-plain[name].shape[1] // 24))
        for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            block = slice(20 * row, 20 * row + 20), slice(24 * column, 24 * column + 24)
            scales[row, column] = plain[name][block].abs().max() / 448
            narrow[name][block] = plain[name][block] / scales[row, column]
            plain[name][block] = narrow[name][block].float() * scales[row, column]
    rewrite(tmp_path, plain | narrow, quantization_config={"quant_method": "fp8", "weight_block_size": [20, 24]})

    def load():
        with started(tmp_path, {TP: 2, EP: 2}) as engine:
            carried = {name: t.copy_to(torch.empty(t.shape)) for name, t in engine.carried_weights().items()}
            return joined(engine.weights(2**16)), carried

    for weights, carried in on_ranks(4, load):
        assert carried.keys() == {name for name in plain if name.startswith("model.layers.2.")}
        assert_tensors_agree(weights | carried, plain, 0)

    settings = {"model.path": str(tmp_path), "engine": "megatron", "optim.lr": 0, "trainer.total_steps": 1}
    (final,) = on_ranks(1, lambda: rlcore.run("sft", scenarios.sft(tmp_path / "sft") | settings).model_path)
    assert_tensors_agree(stored(final), plain, 0)
    assert "quantization_config" not in (final / "config.json").read_text()


@pytest.mark.parametrize(("kind", "architecture"), [("fp8", "qwen3_moe"), ("nf4", "llama")])
def test_logprobs_and_lora_gradients_on_a_quantised_base(tmp_path, kind, architecture):
    compare_under_lora(MegatronEngine(), *quantised_model(tmp_path, kind, architecture))


def test_a_rank_reads_and_holds_only_its_share(tmp_path):
    model = tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=4, num_experts=16, moe_intermediate_size=128)
    whole = sum(tensor.numel() for tensor in stored(model).values())

    def measure():
        sizes, read = [], Folder.read
        Folder.read = lambda *args: (data := read(*args), sizes.append(len(data)))[0]
        with started(model, {PP: 2, EP: 2}) as engine:
            return sum(sizes) / 4, sum(master.numel() for master in engine.state().model.values())

    read, held = zip(*on_ranks(4, measure), strict=True)
    assert sum(held) == whole
    assert max(read) < 0.28 * whole


def test_roles_share_the_groups_and_the_last_frees_everything(tmp_path):
    model, batch = tiny_model(tmp_path, "deepseek_v3"), collate(rows_of(ragged_groups()))
    reduces_in_bf16 = torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    with started(model) as policy:
        with started(model, {"param_offload": True}, optim=None) as reference:
            expected = reference.forward([batch])[0]["logprobs"]
            assert {each.tensor.untyped_storage().nbytes() for each in reference.held.base if each.tensor.ndim > 1} == {
                0
            }
            with pytest.raises(UsageError, match=r"same engine\.\*_parallel_size"), started(model, {TP: 2}):
                pass
        assert torch.equal(policy.forward([batch])[0]["logprobs"], expected)
        assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        weights = [weakref.ref(each.tensor) for each in policy.held.base]
    gc.collect()
    assert [weight() for weight in weights] == [None] * len(weights)
    assert not dist.is_initialized()
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction == reduces_in_bf16


def offer_table(entry_point, folder, monkeypatch):
    (package := folder / "my_table-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: my-table\nVersion: 1")
    (package / "entry_points.txt").write_text(f"[rlcore_megatron.architectures]\n{entry_point}")
    monkeypatch.syspath_prepend(folder)


def test_a_third_party_adds_an_architecture_as_the_docs_show(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/megatron.md").read_text()
    (tmp_path / "my_table.py").write_text(page.partition("```python")[2].partition("```")[0])
    offer_table("mistral = my_table:MINE", tmp_path, monkeypatch)
    model = tiny_model(tmp_path / "model", "mistral", intermediate_size=96, num_key_value_heads=2, sliding_window=None)
    expected, tensors = Oracle(model).score(trajectories_of(groups := ragged_groups()))[0], stored(model)
    for old, new in {"gate": "w1", "down": "w2", "up": "w3"}.items():
        tensors = {name.replace(f"mlp.{old}_proj", f"feed_forward.{new}"): tensor for name, tensor in tensors.items()}
    with started(rewrite(model, tensors), optim=None) as engine:
        assert (engine.forward([collate(rows_of(groups))])[0]["logprobs"] - expected).abs().max() < 1e-4
        assert_tensors_agree(joined(engine.weights(2**20)), tensors, 0)


def test_model_with_its_own_code_gets_adapters(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    offer_table("mine = rlcore_megatron.architectures:LLAMA", tmp_path, monkeypatch)
    with started(model := tiny_model(tmp_path / "model"), lora_rank=2) as engine:
        expected = joined(engine.weights(2**20))
    (model / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'mine'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    rewrite(model, model_type="mine", auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"})
    with closing(MegatronEngine()) as engine:
        settings = ModelConfig(str(model), trust_remote_code=True, lora_rank=2)
        engine.start(EngineSetup(settings, Cpu(), torch.float32, OptimConfig()))
        assert_tensors_agree(joined(engine.weights(2**20)), expected, 0)


def test_tied_tensors_that_differ_are_untied_as_in_transformers(tmp_path):
    files, groups = stored(tiny_model(tmp_path)), ragged_groups()
    rewrite(tmp_path, files | {"lm_head.weight": files["model.embed_tokens.weight"].flip(0)})

    def score():
        with started(tmp_path, {}) as engine:
            return engine.forward([collate(rows_of(groups))])[0]["logprobs"]

    expected = Oracle(tmp_path).score(trajectories_of(groups))[0]
    torch.testing.assert_close(on_ranks(1, score)[0], expected, atol=1e-4, rtol=0)


def test_saved_model_keeps_a_tied_tensors_second_name_and_old_rotary_frequencies(tmp_path):
    settings = scenarios.sft(tmp_path) | {"engine": "megatron", "trainer.total_steps": 1, "trainer.save_freq": 1}
    files, frequencies = stored(base := Path(settings["model.path"])), "model.layers.0.self_attn.rotary_emb.inv_freq"
    files |= {"lm_head.weight": files["model.embed_tokens.weight"].clone(), frequencies: torch.rand(8)}
    rewrite(base, files)
    on_ranks(1, lambda: rlcore.run("sft", settings).metrics)
    for saved in map(stored, [tmp_path / "run/model", export(tmp_path / "run/checkpoints/step_1", tmp_path / "out")]):
        assert saved.keys() == files.keys()
        assert torch.equal(saved[frequencies], files[frequencies])
        assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])
        assert not torch.equal(saved["lm_head.weight"], files["lm_head.weight"])


def test_trained_multi_token_layers_are_never_replaced_by_the_bases(tmp_path):
    settings = scenarios.sft(tmp_path) | {"model.path": str(with_predictors(tmp_path / "model")), "engine": "megatron"}
    settings |= {"trainer.total_steps": 1, "trainer.save_freq": 1}
    onward = {"trainer.resume_mode": str(tmp_path / "run"), "checkpoint.load_contents": ["model"]}

    def train():
        rlcore.run("sft", settings | {"engine.mtp_loss_scaling_factor": 0.3})
        with pytest.raises(UsageError, match="has trained multi-token layers"):
            rlcore.run("sft", settings | onward | {"trainer.output_dir": str(tmp_path / "next")})
        for stop in (1, None):  # while those that were only carried are no obstacle
            again = {
                "trainer.output_dir": str(tmp_path / "plain"),
                "trainer.total_steps": 2,
                "trainer.stop_after_step": stop,
            }
            rlcore.run("sft", settings | again)

    on_ranks(1, train)


def test_dense_teacher_and_critic_run_beside_a_policy_with_parallel_experts(tmp_path):
    dense = str(tiny_model(tmp_path / "dense"))
    settings = scenarios.grpo(tmp_path, "qwen3_moe") | {"teacher.path": dense, "critic.path": dense, "advantage": "gae"}
    settings |= {"loss.advantage_weight": 1, "trainer.total_steps": 2, "optim.eps": 1e-3}
    spread = {"engine": "megatron", f"engine.{EP}": 2, "trainer.output_dir": str(tmp_path / "spread")}
    run_on_ranks(2, ("distill", settings | spread))
    for found, expected in zip(
        lines(tmp_path / "spread/metrics.jsonl"), rlcore.run("distill", settings).metrics, strict=True
    ):
        for name in ("teacher_kl", "grad_norm", "critic/grad_norm"):
            assert found[name] == pytest.approx(expected[name], rel=1e-4)
