from dataclasses import dataclass

import pytest
import scenarios
import torch
from peft import PeftModel
from runs import lines, run_all, weights
from transformers import AutoModelForCausalLM

import rlcore
from rlcore.cli import main
from rlcore.data.episode_files import read_episodes
from rlcore.testing.base import trajectories_of
from rlcore.testing.oracle import Oracle

LORA = {"model.lora_rank": 4, "optim.lr": 1e-2}
IDS = torch.arange(2, 40)[None]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "deepseek_v3"])
def test_adapter_alone_is_saved_and_its_merge_equals_pefts_model(tmp_path, architecture):
    settings = scenarios.grpo(tmp_path, architecture) | LORA | {"algorithm.kl_coef": 0.1, "trainer.save_freq": 4}
    result = rlcore.run("grpo", settings)
    assert all(line["logprob_gap/max"] < 1e-4 for line in result.metrics)
    assert result.metrics[0]["kl"] == 0 < 1e-4 < result.metrics[-1]["kl"]
    assert all(".lora_" in name for name in weights(result.model_path))
    assert all(".lora_" in name for name in weights(tmp_path / "run/checkpoints/step_4/policy"))

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--verify", str(result.model_path)]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    base, merged = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("base", "merged"))
    before = base(IDS).logits
    after = PeftModel.from_pretrained(base, tmp_path / "adapter")(IDS).logits
    assert (after - before).abs().max() > 0.1
    torch.testing.assert_close(merged(IDS).logits, after, atol=1e-4, rtol=0)


def test_reference_is_the_base_without_a_second_model(tmp_path):
    stored = scenarios.grpo(tmp_path) | LORA | {"trainer.save_episodes": True, "trainer.total_steps": 3}
    trained = rlcore.run("grpo", stored)
    seen = []
    replay = {"source": "replay", "source.path": trained.output_dir, "trainer.output_dir": tmp_path / "replay"}
    rlcore.run("grpo", stored | replay | {"loss": Referring(seen.append)})
    groups = read_episodes(trained.output_dir / "episodes/step_3.parquet", 3)
    expected, _ = Oracle(tmp_path / "base").score(trajectories_of(groups))
    torch.testing.assert_close(seen[-1].ref_logprobs, expected, atol=1e-4, rtol=0)
    assert (seen[-1].logprobs - expected).abs().max() > 0.1


@dataclass
class Referring:
    keep: object
    needs = frozenset({"ref_logprobs"})

    def __call__(self, tokens):
        self.keep(tokens)
        return -tokens.advantages * tokens.logprobs


def test_replicas_with_weights_of_their_own_sample_with_the_adapter(tmp_path):
    run_all(tmp_path, [("grpo", scenarios.grpo(tmp_path) | LORA | {"algorithm.kl_coef": 0.1})], ranks=2)
    metrics = lines(tmp_path / "run/metrics.jsonl")
    assert max(line["logprob_gap/max"] for line in metrics) < 1e-4 < metrics[-1]["kl"]


def test_supervised_lora_in_bf16_learns_and_names_a_wrong_target(tmp_path):
    settings = scenarios.sft(tmp_path) | LORA | {"model.dtype": "bfloat16", "trainer.total_steps": 10}
    with pytest.raises(rlcore.UsageError, match="Did you mean q_proj"):
        rlcore.run("sft", settings | {"model.lora_targets": ["q_prj"]})
    first, *_, last = rlcore.run("sft", settings).metrics
    assert last["loss"] < first["loss"] - 0.5
