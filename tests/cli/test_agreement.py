"""`check` and `run` refuse the same things in the same words, keys without an effect among them."""

import json

import pytest
import scenarios
from runs import as_arguments
from transformers import T5Config

from rlcore.cli import main
from rlcore.testing import tiny_model


@pytest.fixture
def refusal(tmp_path, capsys):
    def refusal(recipe, *words):
        settings = as_arguments(getattr(scenarios, recipe)(tmp_path))
        errors = []
        for command in ("check", "run"):
            assert main([command, recipe, *settings, *words]) == 2
            errors.append(capsys.readouterr().err.partition("error: ")[2])
        assert errors[0] == errors[1]
        return errors[0]

    return refusal


@pytest.mark.parametrize(
    ("recipe", "word", "remedy"),
    [
        ("sft", "rollout.n=4", "samples nothing"),
        ("sft", "agent=single_turn rollout.max_new_tokens=9", "set reward.function"),
        ("sft", "reward.function=exact", "Set data.val_files"),
        ("sft", "model.lora_targets=[q_proj]", "Set a rank"),
        ("sft", "data.chat_template_kwargs.enable_thinking=false", "no such variable"),
        ("grpo", "algorithm.kl_in=reward", "kl_coef is 0"),
        ("grpo", "algorithm.kl_coef=0.1 algorithm.kl_estimator=k1", "kl_in=reward"),
        ("grpo", "critic.optim.lr=1e-5", "uses a critic"),
        ("grpo", "trainer.keep_best=true", "Set data.val_files"),
        ("grpo", "trainer.max_restarts=2", "launcher=ray"),
        ("grpo", "correction.cap=3", "correction.importance"),
    ],
)
def test_key_without_an_effect_is_refused(refusal, recipe, word, remedy):
    error = refusal(recipe, *word.split())
    assert "has no effect" in error and remedy in error


def test_settings_of_a_feature_that_is_turned_off_on_purpose_may_stay(tmp_path):
    words = ["model.lora_alpha=8", "model.lora_rank=0", "algorithm.kl_in=reward", "algorithm.kl_coef=0"]
    assert main(["check", "grpo", *as_arguments(scenarios.grpo(tmp_path)), *words]) == 0


def test_model_that_cannot_be_trained(refusal, tmp_path):
    folder = tiny_model(tmp_path / "other")
    config = json.loads((folder / "config.json").read_text())
    quantised = config | {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    (folder / "config.json").write_text(json.dumps(quantised))
    assert "is quantised" in refusal("sft", f"model.path={folder}")
    T5Config().save_pretrained(folder)
    assert "encoder-decoder" in refusal("sft", f"model.path={folder}")
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 7}))
    assert "model.path" in refusal("sft", f"model.path={folder}")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    assert "model.path" in refusal("sft", f"model.path={folder}")
    (folder / "model.safetensors").unlink()
    assert "holds no weights" in refusal("sft", f"model.path={folder}")
